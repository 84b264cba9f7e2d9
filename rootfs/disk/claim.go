package disk

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/sys/tail"
)

// A claim waits briefly, because List holds the lock for a moment, and a VMM can briefly outlive its killed shim.
const claimTimeout, claimRetryInterval = 2 * time.Second, 10 * time.Millisecond

// Claim is the exclusive right to write to a volume. It ends with Release or when the process exits.
type Claim struct {
	// Path is the disk's file.
	Path string
	lock *os.File
}

// Claim locks a volume for one writer. holder names that writer in the error that other claimants get.
func (v Volumes) Claim(ref stored.Ref, holder string) (*Claim, error) {
	claim, err := v.lock(ref, holder)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, v.missing(ref)
	} else if err != nil {
		return nil, err
	}
	if _, err := v.read(ref); err != nil {
		claim.Release()
		return nil, err
	}
	return claim, nil
}

// Release ends the claim. It can be repeated, and called on nil.
func (c *Claim) Release() {
	if c != nil {
		_ = c.lock.Close() // The lock ends whatever this returns.
	}
}

func (v Volumes) lock(ref stored.Ref, holder string) (*Claim, error) {
	if err := ref.Check(); err != nil {
		return nil, err
	}
	dir := ref.Dir(v.Dir)
	for deadline := time.Now().Add(claimTimeout); ; time.Sleep(claimRetryInterval) {
		claim, err := tryLock(dir, holder)
		if err != unix.EAGAIN {
			return claim, err
		}
		if time.Now().After(deadline) {
			return nil, fmt.Errorf("the volume %s is in use by %s, and takes one writer at a time", ref,
				cmp.Or(tail.Printable(holderOf(dir)), "a process that has its disk open"))
		}
	}
}

// tryLock returns an unwrapped EAGAIN if a later attempt may succeed.
func tryLock(dir, holder string) (_ *Claim, err error) {
	lock, err := os.OpenFile(filepath.Join(dir, holderFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	claim := &Claim{Path: filepath.Join(dir, diskFile), lock: lock}
	defer func() {
		if err != nil {
			claim.Release()
		}
	}()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return nil, err
	}
	// The volume may have been removed, and made again, since the open.
	locked, err := lock.Stat()
	if err != nil {
		return nil, err
	}
	if current, err := os.Stat(lock.Name()); err != nil || !os.SameFile(locked, current) || hasWriter(claim.Path) {
		return nil, unix.EAGAIN
	}
	// The name is only for messages, and a full disk must not prevent the removal that frees space.
	_ = lock.Truncate(0)
	_, _ = lock.WriteString(holder)
	return claim, nil
}

// hasWriter asks for a read lease, which the kernel refuses while any process has the file open for writing.
func hasWriter(path string) bool {
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer f.Close() //nolint:errcheck // It is not written.
	_, err = unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	// A child that is between fork and exec would keep the lease past the close.
	_, _ = unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
	return err == unix.EAGAIN
}

// holderOf returns the holder of the volume in dir, or "" if it is not claimed.
func holderOf(dir string) string {
	f, err := os.Open(filepath.Join(dir, holderFile))
	if err != nil {
		return ""
	}
	defer f.Close() //nolint:errcheck // It is only read.
	if unix.Flock(int(f.Fd()), unix.LOCK_SH|unix.LOCK_NB) != unix.EAGAIN {
		return ""
	}
	name, _ := io.ReadAll(f)
	return cmp.Or(string(name), "another process")
}
