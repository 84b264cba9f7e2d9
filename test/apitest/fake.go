package apitest

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
)

// Fake is an in-memory backend.Service. Set its exported fields before its first use.
type Fake struct {
	// Creating runs before each sandbox is created. Its error fails the create.
	Creating func() error
	Code     func(context.Context, backend.Code) backend.CodeResult
	Command  func(context.Context, backend.Command, func(backend.Chunk) error) (backend.CommandResult, error)
	Terminal func(backend.TerminalSpec) backend.Terminal
	// Web is the address that stands for port 80 of every sandbox.
	Web string
	// Detaining runs before each Detain.
	Detaining func(context.Context, backend.Ref)
	// Detained records the Ref of each sandbox on which Detain is called.
	Detained sync.Map
	// Listings counts the calls of ListFiles.
	Listings atomic.Int64

	mu    sync.Mutex
	boxes []*fakeBox // guarded by mu
	made  int        // guarded by mu
}

type fakeBox struct {
	backend.Sandbox
	files    map[string]backend.File
	contents map[string][]byte
	commands map[string]backend.CommandResult
}

var _ backend.Service = (*Fake)(nil)

// with sets a sandbox's status, unless status is empty, and then runs do on the sandbox.
func (f *Fake) with(ref backend.Ref, status backend.Status, do func(*fakeBox) error) (box backend.Sandbox, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	i := slices.IndexFunc(f.boxes, func(b *fakeBox) bool { return b.ID == ref.ID && b.Owner == ref.Owner })
	if i < 0 {
		return box, fmt.Errorf("container %s: %w", ref.ID, backend.ErrNotFound)
	}
	b := f.boxes[i]
	if status != "" && b.Status == backend.Expired {
		return box, backend.ErrExpired
	}
	if b.Status = cmp.Or(status, b.Status); do != nil {
		err = do(b)
	}
	return b.Sandbox, err
}

func (f *Fake) wake(ref backend.Ref, do func(*fakeBox) error) error {
	_, err := f.with(ref, backend.Running, do)
	return err
}

// Set changes a sandbox's status, as the runtime might.
func (f *Fake) Set(ref backend.Ref, status backend.Status) { _, _ = f.with(ref, status, nil) }

func (f *Fake) add(box backend.Sandbox) (backend.Sandbox, error) {
	if f.Creating != nil {
		if err := f.Creating(); err != nil {
			return box, err
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.made++
	box.ID, box.Status, box.Created, box.LastActive = fmt.Sprintf("cntr_%032x", f.made), backend.Running, time.Now(), time.Now()
	f.boxes = append(f.boxes, &fakeBox{box, map[string]backend.File{}, map[string][]byte{}, map[string]backend.CommandResult{}})
	return box, nil
}

// Create keeps the secrets' values, for a test to see.
func (f *Fake) Create(_ context.Context, spec backend.Spec) (backend.Sandbox, error) {
	return f.add(backend.Sandbox{Spec: spec})
}

// Fork copies only the spec.
func (f *Fake) Fork(_ context.Context, ref backend.Ref, name string) (backend.Sandbox, error) {
	box, err := f.with(ref, backend.Running, nil)
	if err != nil {
		return box, err
	}
	box.Name, box.Parent = cmp.Or(name, box.Name), box.ID
	return f.add(box)
}

// Get implements the Service.
func (f *Fake) Get(_ context.Context, ref backend.Ref) (backend.Sandbox, error) {
	return f.with(ref, "", nil)
}

// List implements the Service.
func (f *Fake) List(_ context.Context, owner string) (all []backend.Sandbox, _ error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, b := range f.boxes {
		if owner == b.Owner || owner == backend.AnyOwner {
			all = append(all, b.Sandbox)
		}
	}
	return all, nil
}

// Delete implements the Service.
func (f *Fake) Delete(_ context.Context, ref backend.Ref) error {
	_, err := f.with(ref, "", func(gone *fakeBox) error {
		f.boxes = slices.DeleteFunc(f.boxes, func(b *fakeBox) bool { return b == gone })
		return nil
	})
	return err
}

// Expire expires the sandboxes that are older than their ExpiresAfter.
func (f *Fake) Expire(context.Context) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, b := range f.boxes {
		if b.ExpiresAfter > 0 && time.Since(b.Created) > b.ExpiresAfter {
			b.Status = backend.Expired
		}
	}
	return nil
}

// Suspend records the Alarm. The fake has no shim, so only the server can wake the sandbox at that time.
func (f *Fake) Suspend(_ context.Context, ref backend.Ref, until time.Time) (backend.Sandbox, error) {
	return f.with(ref, backend.Suspended, func(b *fakeBox) error {
		b.Alarm = until
		return nil
	})
}

// Use wakes the sandbox, and does not block a suspend.
func (f *Fake) Use(_ context.Context, ref backend.Ref) (func(), error) {
	return func() {}, f.wake(ref, nil)
}

// Detain implements the Service.
func (f *Fake) Detain(ctx context.Context, ref backend.Ref) error {
	if f.Detaining != nil {
		f.Detaining(ctx, ref)
	}
	_, err := f.with(ref, backend.Suspended, nil)
	f.Detained.Store(ref, true)
	return err
}

// Resume implements the Service.
func (f *Fake) Resume(_ context.Context, ref backend.Ref) (backend.Sandbox, error) {
	return f.with(ref, backend.Running, func(b *fakeBox) error {
		b.Alarm = time.Time{}
		return nil
	})
}

func absolute(name string) string {
	return path.Join(backend.DataDir, strings.TrimPrefix(name, backend.DataDir))
}

// WriteFile implements the Service.
func (f *Fake) WriteFile(_ context.Context, ref backend.Ref, name string, content io.Reader) (backend.File, error) {
	data, err := io.ReadAll(content)
	if err != nil {
		return backend.File{}, fmt.Errorf("read the content: %w", err)
	}
	name = absolute(name)
	file := backend.File{ID: backend.FileID(name), Path: name, Size: int64(len(data)), Modified: time.Now(), Source: backend.FromUser}
	return file, f.wake(ref, func(b *fakeBox) error {
		b.files[name], b.contents[name] = file, data
		return nil
	})
}

// ReadFile implements the Service.
func (f *Fake) ReadFile(_ context.Context, ref backend.Ref, name string) (file backend.File, content io.ReadCloser, err error) {
	err = f.wake(ref, func(b *fakeBox) error {
		if file, content = b.files[absolute(name)], io.NopCloser(bytes.NewReader(b.contents[absolute(name)])); file.ID == "" {
			return fmt.Errorf("file %s: %w", name, backend.ErrNotFound)
		}
		return nil
	})
	return file, content, err
}

// StatFile implements the Service.
func (f *Fake) StatFile(ctx context.Context, ref backend.Ref, name string) (backend.File, error) {
	file, _, err := f.ReadFile(ctx, ref, name)
	return file, err
}

// ListFiles returns the files in no particular order.
func (f *Fake) ListFiles(_ context.Context, ref backend.Ref, dir string) (files []backend.File, _ bool, err error) {
	f.Listings.Add(1)
	err = f.wake(ref, func(b *fakeBox) error {
		for name, file := range b.files {
			if strings.HasPrefix(name, absolute(dir)+"/") {
				files = append(files, file)
			}
		}
		return nil
	})
	return files, false, err
}

// DeleteFile implements the Service.
func (f *Fake) DeleteFile(_ context.Context, ref backend.Ref, name string) error {
	return f.wake(ref, func(b *fakeBox) error {
		delete(b.files, absolute(name))
		return nil
	})
}

// RunCode prints the code, unless f.Code is set.
func (f *Fake) RunCode(ctx context.Context, ref backend.Ref, code backend.Code) (backend.CodeResult, error) {
	if err := f.wake(ref, nil); err != nil || f.Code == nil {
		return backend.CodeResult{Outcome: backend.Completed, Stdout: code.Source}, err
	}
	return f.Code(ctx, code), ctx.Err()
}

// Interrupt only wakes the sandbox.
func (f *Fake) Interrupt(_ context.Context, ref backend.Ref) error { return f.wake(ref, nil) }

// RunCommand prints the command, unless f.Command is set.
func (f *Fake) RunCommand(ctx context.Context, ref backend.Ref, c backend.Command, stream func(backend.Chunk) error) (backend.CommandResult, error) {
	if err := f.wake(ref, nil); err != nil || f.Command == nil {
		return backend.CommandResult{ID: "cmd_0", Outcome: backend.Completed, Stdout: describe(c)}, err
	}
	return f.Command(ctx, c, stream)
}

func describe(c backend.Command) []byte {
	return fmt.Appendf(nil, "%q in %q with %v and %q for %s", c.Argv, c.Dir, c.Env, c.Stdin, c.Timeout)
}

// StartCommand keeps one command for each sandbox, which runs until it is killed.
func (f *Fake) StartCommand(_ context.Context, ref backend.Ref, c backend.Command) (backend.CommandResult, error) {
	result := backend.CommandResult{ID: "cmd_1", Outcome: backend.InProgress, Stdout: describe(c)}
	return result, f.wake(ref, func(b *fakeBox) error {
		b.commands[result.ID] = result
		return nil
	})
}

// GetCommand implements the Service.
func (f *Fake) GetCommand(_ context.Context, ref backend.Ref, id string) (result backend.CommandResult, err error) {
	err = f.wake(ref, func(b *fakeBox) error {
		if result = b.commands[id]; result.ID == "" {
			return fmt.Errorf("command %s: %w", id, backend.ErrNotFound)
		}
		return nil
	})
	return result, err
}

// KillCommand reports the command as killed, without storing that state.
func (f *Fake) KillCommand(ctx context.Context, ref backend.Ref, id string) (backend.CommandResult, error) {
	result, err := f.GetCommand(ctx, ref, id)
	result.Outcome, result.ExitCode = backend.Killed, 137
	return result, err
}

// OpenTerminal needs f.Terminal.
func (f *Fake) OpenTerminal(_ context.Context, ref backend.Ref, spec backend.TerminalSpec) (backend.Terminal, error) {
	if err := f.wake(ref, nil); err != nil {
		return nil, err
	}
	return f.Terminal(spec), nil
}

// DialPort reaches f.Web.
func (f *Fake) DialPort(_ context.Context, ref backend.Ref, port int) (net.Conn, error) {
	if err := f.wake(ref, nil); err != nil || port != 80 || f.Web == "" {
		return nil, cmp.Or[error](err, backend.ErrUnreachable)
	}
	return net.Dial("tcp", f.Web)
}

// Close has nothing to close.
func (f *Fake) Close() error { return nil }
