package doctor

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/invoke"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/host/cgroup"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/problem"
	"github.com/agentvm/agentvm/internal/sys/tail"
	"github.com/agentvm/agentvm/internal/sys/version"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/rootfs/disk"
)

const (
	shimProgram = "containerd-shim-agentvm-v2"
	reinstall   = "run `agentvm install` from a complete release, or `make install` in a clone"

	// oldestFirecrackerMinor stands for 1.14, the first release whose balloon device reports free pages.
	oldestFirecrackerMinor = 14
)

var checks = []struct {
	name string
	run  func(context.Context, settings.Node) Result
}{
	{"host", checkHostKernel},
	{"kvm", checkKVM},
	{"vmm", checkVMM},
	{"kernel", func(_ context.Context, n settings.Node) Result { return checkGuestFile("kernel", n.Kernel) }},
	{"initramfs", func(_ context.Context, n settings.Node) Result { return checkGuestFile("initramfs", n.Initramfs) }},
	{"programs", checkPrograms},
	{"mkfs", checkMkfs},
	{"cgroups", checkCgroups},
	{"network", checkNetwork},
	{"api-network", checkAPINetwork},
	{"state", checkState},
	{"policies", checkPolicies},
	{HandlerCheck, checkHandler},
}

func checkHostKernel(context.Context, settings.Node) Result {
	var name unix.Utsname
	_ = unix.Uname(&name) // It cannot fail.
	release := "Linux " + unix.ByteSliceToString(name.Release[:])
	if unix.MountSetattr(-1, "", 0, &unix.MountAttr{}) == unix.ENOSYS {
		return fail(release+" lacks mount_setattr, which confines the file server", "use Linux 5.12 or later")
	}
	return ok(release)
}

func checkKVM(_ context.Context, node settings.Node) Result {
	switch emulate, err := vm.CheckKVM(node); {
	case err != nil:
		return failure(err, "")
	case emulate:
		return warn("there is no usable KVM, so guests are emulated, which is no security boundary",
			"turn on hardware or nested virtualization before you run code that you do not trust")
	}
	return ok("hardware virtualization is available")
}

func checkVMM(ctx context.Context, node settings.Node) Result {
	programs, err := vm.FindVMM(node)
	if err != nil {
		return failure(err, "")
	}
	var versions []string
	for _, program := range programs {
		output, err := exec.CommandContext(ctx, program, "--version").Output()
		if err != nil {
			return fail(fmt.Sprintf("%s --version failed: %v", program, err), "install it again")
		}
		first, _, _ := strings.Cut(string(output), "\n")
		versions = append(versions, tail.Printable(first))
	}
	found := strings.Join(versions, ", ")
	if node.VMM == settings.Firecracker && strings.Count(found+",", version.Firecracker+",") != len(programs) {
		fix := "run `agentvm install`, which gives agentvm its own Firecracker " + version.Firecracker + " unless the settings name another"
		var minor int
		if _, err := fmt.Sscanf(found, "Firecracker v1.%d", &minor); err == nil && minor < oldestFirecrackerMinor {
			return fail(found+", which is too old to boot a guest", fix)
		}
		return warn(found+", which agentvm is not tested with", fix)
	}
	return ok(found)
}

func checkGuestFile(setting, path string) Result {
	if err := vm.CheckGuestFile(setting, path); err != nil {
		return failure(err, "")
	}
	return ok(path)
}

func checkPrograms(context.Context, settings.Node) Result {
	for _, helper := range []string{"agentvm-fs", "agentvm-anchor", "agentvm-gateway", "agentvm-toolbox"} {
		if _, err := exec.LookPath(settings.LibFile(helper)); err != nil {
			return fail(settings.LibFile(helper)+" is missing", reinstall)
		}
	}
	path, err := exec.LookPath(shimProgram)
	if err != nil {
		return warn(shimProgram+" is not on this PATH, so containerd may not find it either", reinstall)
	}
	return ok(path)
}

func checkMkfs(context.Context, settings.Node) Result {
	path, err := disk.FindMkfs()
	if err != nil {
		return warn("mkfs.ext4 is missing, so containers get slower, shared roots, and no disk can be made", "install e2fsprogs")
	}
	return ok(path)
}

func checkCgroups(context.Context, settings.Node) Result {
	const fix = "mount the memory, cpu and pids controllers under /sys/fs/cgroup, writable by root"
	group, err := cgroup.Open(fmt.Sprintf("/agentvm-doctor-%d", os.Getpid()))
	if err != nil {
		return failure(err, fix)
	}
	defer group.Remove() //nolint:errcheck // The cgroup is empty.
	err = group.Create()
	if err == nil {
		err = group.Set(cgroup.Limits{Memory: 1 << 30, Pids: 1})
	}
	if err != nil {
		return failure(err, fix)
	}
	if _, err := os.Stat("/sys/fs/cgroup/cgroup.controllers"); err != nil {
		return ok("v1, under which Firecracker restores more slowly than under v2")
	}
	return ok("v2")
}

func checkNetwork(context.Context, settings.Node) Result {
	if err := network.Probe(func() error { return rules.Install(0) }); err != nil {
		return failure(err, "load the kernel modules tun, nf_tables, nft_ct, nft_nat, nft_limit, nft_reject_inet, nft_queue and nfnetlink_queue")
	}
	return ok("taps and nftables work in a new namespace")
}

// checkAPINetwork runs the CNI plugins that give the API's sandboxes their network. No other container needs them.
func checkAPINetwork(ctx context.Context, _ settings.Node) Result {
	plugins := []string{"ptp", "host-local", "firewall"}
	for _, name := range plugins {
		if _, err := invoke.GetVersionInfo(ctx, settings.LibFile(name), nil); err != nil {
			return warn(fmt.Sprintf("the CNI plugin %s does not run, so `agentvm serve` can give no sandbox a network: %v", name, err), reinstall)
		}
	}
	return ok(strings.Join(plugins, ", ") + " in " + filepath.Clean(settings.LibFile("")))
}

func checkPolicies(_ context.Context, node settings.Node) Result {
	library := policy.NewLibrary(node)
	for _, name := range append(slices.Collect(maps.Values(node.NamespaceCeilings)), cmp.Or(node.Ceiling, policy.Public)) {
		if _, err := library.Load(name); err != nil {
			return failure(err, "correct that policy, or the ceiling in the settings")
		}
	}
	for _, name := range library.Names() {
		if _, err := library.Load(name); err != nil {
			return warn(err.Error(), "correct it: containers that choose it will not start")
		}
	}
	return ok(strings.Join(library.Names(), ", "))
}

func checkState(_ context.Context, node settings.Node) Result {
	const comfortable = 512 << 20
	dir := node.StateDir
	var disk unix.Statfs_t
	for unix.Statfs(dir, &disk) != nil && dir != "/" {
		dir = filepath.Dir(dir)
	}
	free := int64(disk.Bavail) * disk.Bsize
	detail := fmt.Sprintf("%s has %s free", node.StateDir, settings.Size(free))
	switch full := problem.ExplainFullDisk(dir, nil); {
	case full != nil:
		return failure(full, "")
	case disk.Flags&unix.ST_RDONLY != 0:
		return fail(node.StateDir+" is on a read-only filesystem", "set state_dir to a writable one")
	case node.VMM == settings.Firecracker && disk.Flags&(unix.ST_NODEV|unix.ST_NOEXEC) != 0:
		return fail(node.StateDir+" is mounted nodev or noexec, and a jail needs devices and a program", "set state_dir to a filesystem without those options")
	case disk.Type == unix.TMPFS_MAGIC:
		return warn(node.StateDir+" is on a tmpfs: a reboot loses what is stored, and Firecracker's guests stall while it is full", "set state_dir to a disk")
	case free < comfortable:
		return warn(detail+", and each template takes about 100Mi", "free some space, or set state_dir")
	}
	return ok(detail)
}
