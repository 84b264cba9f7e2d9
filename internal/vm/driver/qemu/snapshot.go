package qemu

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"

	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/vm/driver"
)

// maxState bounds the device state that is read from QEMU. The real state is far smaller.
const maxState = 64 << 20

func (v *vm) Save(ctx context.Context, snapshot string) error {
	if err := v.save(ctx, snapshot); err != nil {
		_ = v.monitor.run(ctx, "cont", nil, nil) // The caller checks whether the guest answers.
		return err
	}
	v.process.Kill()
	return nil
}

func (v *vm) save(ctx context.Context, snapshot string) error {
	if err := v.link.Reset(ctx); err != nil {
		return err
	}
	if err := v.monitor.run(ctx, "stop", nil, nil); err != nil {
		return err
	}
	// Read all of the state before writing it, so that a full disk cannot leave QEMU in the middle of a migration.
	var state []byte
	if err := v.migrate(ctx, "migrate", func(qemu io.ReadWriter) (err error) {
		state, err = io.ReadAll(io.LimitReader(qemu, maxState))
		return err
	}); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(snapshot, driver.StateFile), state, 0o400); err != nil {
		return err
	}
	return sparse.CopyFile(ctx, filepath.Join(snapshot, driver.MemoryFile), descriptorPath(v.memory), 0o400)
}

func (v *vm) load(ctx context.Context, path string) error {
	state, err := os.Open(path)
	if err != nil {
		return err
	}
	defer state.Close() //nolint:errcheck // It is only read.
	if err := v.migrate(ctx, "migrate-incoming", func(qemu io.ReadWriter) error {
		_, _ = io.Copy(qemu, state) // QEMU may hang up before the trailer, and reports the outcome itself.
		return nil
	}); err != nil {
		return err
	}
	if err := v.config.Disks.AttachTo(ctx, v); err != nil {
		return err
	}
	return v.monitor.run(ctx, "cont", nil, nil)
}

// migrate moves the state of the devices, but not the memory, through a socket that transfer reads or writes.
func (v *vm) migrate(ctx context.Context, command string, transfer func(io.ReadWriter) error) error {
	if err := v.monitor.run(ctx, "migrate-set-capabilities", object{"capabilities": []object{
		{"capability": "x-ignore-shared", "state": true}, {"capability": "events", "state": true},
	}}, nil); err != nil {
		return err
	}
	hostEnd, peerEnd, err := socketPair()
	if err != nil {
		return err
	}
	defer hostEnd.Close() //nolint:errcheck // QEMU reports the outcome.
	defer context.AfterFunc(ctx, func() { _ = hostEnd.Close() })()
	if err := errors.Join(v.monitor.run(ctx, "getfd", object{"fdname": "state"}, peerEnd), peerEnd.Close()); err != nil {
		return err
	}
	if err := v.monitor.run(ctx, command, object{"uri": "fd:state"}, nil); err != nil {
		return err
	}
	if err := transfer(hostEnd); err != nil {
		return err
	}
	return v.monitor.awaitMigration(ctx)
}
