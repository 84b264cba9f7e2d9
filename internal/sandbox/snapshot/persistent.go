package snapshot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/atomicfile"
	"github.com/agentvm/agentvm/internal/sys/filelock"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const (
	memoryDir, withdrawnDir = "memory", "withdrawn"
	stampFile               = "disk.json"
	overrideFile            = "policy"
)

// ErrInUse refuses to suspend a sandbox while a request is using it.
var ErrInUse = control.ErrInUse.WithMessage("a command, a run of code, a transfer or a request to a port is under way: wait for it or end it, and then suspend")

// Persistent is the directory in which an API sandbox keeps the state that must outlast its shim and a reboot. The API creates
// and removes it. If it exists, the shim stores the VM's memory there at each suspend, and resumes from there.
//
// Resuming memory over a newer disk corrupts the filesystem. So the memory is withdrawn, durably, before any VM gets the disk.
// The disk's size and modification time are stored too, which detects a writer that ignores this directory.
type Persistent struct{ Dir string }

// PersistentRoot contains the directories of all such sandboxes, each named ID@NAMESPACE.
func PersistentRoot(node settings.Node) string { return filepath.Join(node.StateDir, "api") }

// PersistentOf names a container's directory, which need not exist.
func PersistentOf(node settings.Node, namespace, id string) Persistent {
	return Persistent{filepath.Join(PersistentRoot(node), id+"@"+namespace)}
}

func (p Persistent) path(names ...string) string {
	return filepath.Join(append([]string{p.Dir}, names...)...)
}

// Exists reports whether the container has such a directory.
func (p Persistent) Exists() bool { return stored.Exists(p.Dir) }

// HasMemory reports whether the container is suspended, with or without a shim.
func (p Persistent) HasMemory() bool { return stored.Exists(p.path(memoryDir)) }

// PolicyOverride is the name that `agentvm policy set` was last given, or empty. A guest can end its own VM, so the operator's
// choice must apply to the next VM too.
func (p Persistent) PolicyOverride() (string, error) {
	name, err := os.ReadFile(p.path(overrideFile))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return string(name), err
}

// KeepPolicyOverride stores the name for PolicyOverride. It does nothing if the name is empty or the directory does not exist.
func (p Persistent) KeepPolicyOverride(name string) error {
	if name == "" || !p.Exists() {
		return nil
	}
	if err := atomicfile.Write(p.path(overrideFile), strings.NewReader(name), 0o600); err != nil {
		return err
	}
	return stored.Sync(p.Dir)
}

// diskStamp is the writable disk as it was when the memory was saved.
type diskStamp struct {
	Path     string `json:"path"`
	Size     int64  `json:"size"`
	Modified int64  `json:"modified_nanos"`
}

func stampOf(disk string) (diskStamp, error) {
	info, err := os.Stat(disk)
	if err != nil {
		return diskStamp{}, err
	}
	return diskStamp{disk, info.Size(), info.ModTime().UnixNano()}, nil
}

func readStamp(dir string) (stamp diskStamp, err error) {
	content, err := os.ReadFile(filepath.Join(dir, stampFile))
	if err == nil {
		err = json.Unmarshal(content, &stamp)
	}
	return stamp, err
}

func (stamp diskStamp) matches(disk string) bool {
	now, err := stampOf(disk)
	return err == nil && now.Size == stamp.Size && now.Modified == stamp.Modified
}

// StoreMemory makes a suspended VM durable. The writable disk stays where it is. scratch is a free name on the state
// directory's filesystem.
func (p Persistent) StoreMemory(ctx context.Context, scratch string, m *Manifest, disk string) error {
	defer os.RemoveAll(scratch) //nolint:errcheck // Leftovers are removed with the sandbox.
	if err := errors.Join(stored.Sync(disk), stored.Sync(filepath.Dir(disk))); err != nil {
		return err
	}
	stamp, err := stampOf(disk)
	if err != nil {
		return err
	}
	if err := gather(ctx, scratch, m, false); err != nil {
		return err
	}
	content, _ := json.Marshal(stamp) // Its types cannot fail.
	if err := os.WriteFile(filepath.Join(scratch, stampFile), content, 0o600); err != nil {
		return err
	}
	return stored.Publish(scratch, p.path(memoryDir), true)
}

// OpenMemory returns the suspended VM, unless the disk has changed since. Place must be given the same disk.
func (p Persistent) OpenMemory(disk string) (*Saved, error) {
	const title = "the sandbox's saved memory"
	stamp, err := readStamp(p.path(memoryDir))
	if err != nil {
		return nil, fmt.Errorf("%s cannot be read: %w", title, err)
	}
	if !stamp.matches(disk) {
		return nil, fmt.Errorf("%s cannot be used: the disk has changed since it was saved", title)
	}
	return openDir(p.path(memoryDir), title, false)
}

// Withdrawal is saved memory that has been moved aside, so that no start resumes it. Its methods do nothing on nil.
type Withdrawal struct{ from Persistent }

// WithdrawMemory must be called before a VM gets the disk. It returns nil if there is no saved memory.
func (p Persistent) WithdrawMemory() (*Withdrawal, error) {
	if !p.HasMemory() {
		return nil, nil
	}
	if err := os.RemoveAll(p.path(withdrawnDir)); err != nil {
		return nil, err
	}
	if err := os.Rename(p.path(memoryDir), p.path(withdrawnDir)); err != nil {
		return nil, err
	}
	w := &Withdrawal{p}
	if err := stored.Sync(p.Dir); err != nil {
		return nil, errors.Join(err, w.Undo())
	}
	return w, nil
}

// Undo puts the memory back after a failed start, unless the disk has been written to. The VMM must have exited.
func (w *Withdrawal) Undo() error {
	if w == nil {
		return nil
	}
	p := w.from
	if stamp, err := readStamp(p.path(withdrawnDir)); err != nil || !stamp.matches(stamp.Path) {
		return w.Commit()
	}
	if err := os.Rename(p.path(withdrawnDir), p.path(memoryDir)); err != nil {
		return err
	}
	return stored.Sync(p.Dir)
}

// Commit deletes the memory, once the VM has started.
func (w *Withdrawal) Commit() error {
	if w == nil {
		return nil
	}
	return os.RemoveAll(w.from.path(withdrawnDir))
}

// Use makes requests to suspend fail until done is called. It first waits for a suspend that is under way.
func (p Persistent) Use() (done func(), err error) { return filelock.Existing(p.Dir, filelock.Shared) }

// ExcludeUse blocks Use until done is called. It fails with ErrInUse if the sandbox is still in use after timeout.
func (p Persistent) ExcludeUse(timeout time.Duration) (done func(), err error) {
	const pause = 10 * time.Millisecond
	for ; ; timeout -= pause {
		if done, err := p.Use(); err == nil { // Wait for another suspend, which must not count as a use.
			done()
		}
		switch done, err := filelock.Existing(p.Dir, filelock.IfFree); {
		case errors.Is(err, fs.ErrNotExist):
			return func() {}, nil
		case !errors.Is(err, unix.EWOULDBLOCK):
			return done, err
		case timeout <= 0:
			return nil, ErrInUse
		}
		time.Sleep(pause)
	}
}
