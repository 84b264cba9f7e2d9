package qemu

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"

	"github.com/agentvm/agentvm/internal/vmm"
)

func (v *vm) Save(ctx context.Context, snapshot string) error {
	if err := v.link.Reset(ctx); err != nil {
		return err
	}
	if err := v.monitor.run(ctx, "stop", nil, nil); err != nil {
		return err
	}
	state, err := os.OpenFile(filepath.Join(snapshot, vmm.StateFile), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o400)
	if err != nil {
		return err
	}
	err = v.migrate(ctx, "migrate", func(qemu io.ReadWriter) error {
		_, err := io.Copy(state, qemu)
		return err
	})
	if err := errors.Join(err, state.Close()); err != nil {
		return err
	}
	return saveMemory(v.memory, filepath.Join(snapshot, vmm.MemoryFile))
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
	return v.monitor.run(ctx, "cont", nil, nil)
}

// migrate moves the state of the devices, but not the memory, through a socket that transfer reads or writes.
func (v *vm) migrate(ctx context.Context, command string, transfer func(io.ReadWriter) error) error {
	if err := v.monitor.run(ctx, "migrate-set-capabilities", object{"capabilities": []object{
		{"capability": "x-ignore-shared", "state": true}, {"capability": "events", "state": true},
	}}, nil); err != nil {
		return err
	}
	near, far, err := socketPair()
	if err != nil {
		return err
	}
	defer near.Close() //nolint:errcheck // QEMU reports the outcome.
	defer context.AfterFunc(ctx, func() { _ = near.Close() })()
	if err := errors.Join(v.monitor.run(ctx, "getfd", object{"fdname": "state"}, far), far.Close()); err != nil {
		return err
	}
	if err := v.monitor.run(ctx, command, object{"uri": "fd:state"}, nil); err != nil {
		return err
	}
	if err := transfer(near); err != nil {
		return err
	}
	return v.monitor.awaitMigration(ctx)
}
