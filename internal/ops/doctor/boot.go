package doctor

import (
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentvm/agentvm/internal/sandbox/resources"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs"
	"github.com/agentvm/agentvm/rootfs/disk"
	"github.com/agentvm/agentvm/rootfs/share"
)

// boot starts a sandbox of the default size as the shim would, which also leaves its template ready.
func boot(ctx context.Context, node settings.Node) Result {
	const fix = "check that the kernel and initramfs come from this release's `make build`, and look at the host's dmesg"
	options := resources.Options{Node: node, ID: "doctor", Key: fmt.Sprint(os.Getpid()), Slots: node.Rootfs == settings.BlockRoot}
	if _, err := disk.FindMkfs(); err == nil && node.Rootfs == settings.NativeRoot {
		// Containers' layers are usually on the same filesystem. The directory itself may not exist yet.
		options.RootDisk, _ = rootfs.UnlimitedSize(filepath.Dir(node.StateDir))
	}
	s, err := resources.New(options)
	if err != nil {
		return failure(err, fix)
	}
	result, err := greet(ctx, node, s)
	if err := errors.Join(err, s.Close(func() {})); err != nil {
		return failure(err, fix)
	}
	return result
}

func greet(ctx context.Context, node settings.Node, s *resources.Set) (Result, error) {
	began := time.Now()
	files, err := s.Open()
	if err != nil {
		return Result{}, err
	}
	machine, err := s.StartVM(ctx, vm.Options{
		Step: func(string) {}, RootDisk: filepath.Join(s.Plan().Footprint.Dir, "disk"), Format: disk.Format,
	})
	if err != nil {
		return Result{}, err
	}
	attach := func(conn *net.UnixConn) error { return files.Attach(share.Files, conn) }
	if err := errors.Join(machine.ConnectFiles(ctx, wire.FilesChannel, attach), s.SetLimits(resources.Limits{})); err != nil {
		return Result{}, err
	}
	reply, err := machine.Agent.Ping(ctx, &emptypb.Empty{})
	if err != nil {
		return Result{}, err
	}
	how := "a cold boot"
	if machine.Warm {
		how = "a template"
	}
	detail := fmt.Sprintf("Linux %.64q answered in %s, from %s", reply.KernelRelease, time.Since(began).Round(time.Millisecond), how)
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", machine.PID()))
	if err == nil && (!strings.Contains(string(status), "Seccomp:\t2") || node.VMM == settings.Firecracker && builtForGlibc(machine.PID())) {
		fix := "use a QEMU that was built with seccomp"
		if node.VMM == settings.Firecracker {
			fix = "install the official release: other builds have an empty filter"
		}
		return warn(detail+", but the VMM has no seccomp filter", fix), nil
	}
	return ok(detail), err
}

// builtForGlibc tells a Firecracker whose filter allows everything, which /proc shows like any other. It has rules only for musl.
func builtForGlibc(pid int) bool {
	program, err := elf.Open(fmt.Sprintf("/proc/%d/exe", pid))
	if err != nil {
		return false
	}
	defer program.Close() //nolint:errcheck // It is only read.
	return program.Section(".note.ABI-tag") != nil
}
