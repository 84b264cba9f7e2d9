package agent

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/agentvm/agentvm/internal/wire"
)

//go:embed rehearsal.json.in
var rehearsalSpec string

// Rehearse runs a throwaway container, which fills the kernel's caches. It also builds the agent's lazy tables.
func (s *service) Rehearse(ctx context.Context, _ *empty) (*empty, error) {
	protoregistry.GlobalTypes.RangeMessages(func(kind protoreflect.MessageType) bool {
		_ = proto.Unmarshal(nil, kind.New().Interface()) // The first use builds a type's tables.
		return true
	})
	run := func(id string) error { return s.runToEnd(ctx, id) }
	err := errors.Join(growPerCPUMemory(), s.disks.Rehearse(), s.withRehearsal(ctx, "null", run))
	runtime.GC()
	time.Sleep(200 * time.Millisecond) // The kernel frees the container's resources in the background, and does not say when.
	// Report the free pages to the host now: see guest/kernel/report-now.c. Other kernels report them later.
	_ = os.WriteFile("/sys/module/page_reporting/parameters/now", []byte("1"), 0)
	return &empty{}, err
}

// growPerCPUMemory fills the kernel's first per-CPU chunk with cgroups that are never removed. Otherwise a container's cgroup may
// fill it, and each restored guest then spends 2 MiB of private memory on accounting for the next chunk.
func growPerCPUMemory() (err error) {
	for i := range 8 {
		err = errors.Join(err, os.Mkdir(fmt.Sprint(cgroupRoot, "/ballast-", i), 0o755))
	}
	return err
}

// withRehearsal creates a container from the guest's own files, calls use, and deletes the container.
func (s *service) withRehearsal(ctx context.Context, seccompJSON string, use func(id string) error) (err error) {
	const id, root = "rehearsal", "/run/rehearsal"
	loader, _ := filepath.Glob("/lib*") // The pattern is valid.
	if len(loader) == 0 {
		return errors.New("the guest has no loader")
	}
	if err := os.Mkdir(root, 0o755); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.deleteContainer(id), os.RemoveAll(root)) }()
	spec := strings.NewReplacer("LOADER", loader[0], "SECCOMP", seccompJSON).Replace(rehearsalSpec)
	if _, err := s.Create(ctx, &wire.CreateRequest{Container: id, Spec: []byte(spec)}); err != nil {
		return err
	}
	return use(id)
}

func (s *service) runToEnd(ctx context.Context, id string) error {
	if _, err := s.Start(ctx, &wire.StartRequest{Container: id}); err != nil {
		return err
	}
	exit, err := s.Wait(ctx, &wire.ProcessRef{Container: id})
	if exit.GetStatus() != 0 {
		return fmt.Errorf("its container exited with status %d", exit.GetStatus())
	}
	return err
}
