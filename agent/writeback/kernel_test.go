package writeback

import (
	"cmp"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
)

// testKernel answers as guest/kernel/changes does, for the files that a test writes through a writer.
type testKernel struct {
	inOverlay bool
	// mu is held during each write, because the guest's kernel notes a change before it reports it.
	mu      sync.Mutex
	writers map[string]int
	linked  map[string]bool
	closed  map[string]bool
	// changes holds, by file handle, a record for each file whose changes have been taken.
	changes map[string][]treesync.Range
}

func handleOf(dir int, name string) string {
	handle, _, err := unix.NameToHandleAt(dir, name, unix.AT_EMPTY_PATH)
	if err != nil {
		panic(err)
	}
	return string(handle.Bytes())
}

func newTestKernel(inOverlay bool) *testKernel {
	return &testKernel{
		inOverlay: inOverlay, writers: map[string]int{}, linked: map[string]bool{}, changes: map[string][]treesync.Range{},
		closed: map[string]bool{},
	}
}

// useOf cannot see the kernel's names. A file may have lost one if it has had several, or if overlayfs has copied it up. Only
// overlayfs and an open descriptor keep such a name.
func (k *testKernel) useOf(o *treesync.Opened) use {
	if !o.Is(unix.S_IFREG) {
		return use{}
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	handle := handleOf(o.FD, "")
	k.linked[handle] = k.linked[handle] || o.Links > 1
	_, err := unix.Fgetxattr(o.FD, "trusted.overlay.origin", nil)
	u := use{isOpen: k.writers[handle] > 0, wasClosed: k.closed[handle]}
	delete(k.closed, handle)
	u.hasStaleName = o.Links == 1 && (k.linked[handle] || err == nil) && (u.isOpen || k.inOverlay)
	return u
}

func (k *testKernel) takeChanges(fd int) (parts []treesync.Range, known bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	handle := handleOf(fd, "")
	parts, known = k.changes[handle]
	k.changes[handle] = nil
	slices.SortFunc(parts, func(a, b treesync.Range) int { return cmp.Compare(a.Start, b.Start) })
	return parts, known
}

// evict forgets every record, as the kernel does when it is short of memory.
func (k *testKernel) evict() {
	k.mu.Lock()
	defer k.mu.Unlock()
	clear(k.changes)
}

// writer is a regular file that is open for writing in the guest.
type writer struct {
	kernel *testKernel
	fd     int
	handle string
}

// openWriter opens or creates a file in the guest.
func (r *rig) openWriter(path string, flags int) (*writer, error) {
	k := r.kernel
	k.mu.Lock()
	defer k.mu.Unlock()
	w := &writer{kernel: k}
	var before unix.Stat_t
	err := at(r.guest.view, path, func(short string) (err error) {
		if unix.Lstat(short, &before) == nil && before.Mode&unix.S_IFMT != unix.S_IFREG {
			return unix.EEXIST
		}
		w.fd, err = unix.Open(short, flags|unix.O_WRONLY|unix.O_CREAT|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o644)
		return err
	})
	if err != nil {
		return nil, err
	}
	k.writers[w.identify(r.guest.upper, path)]++
	if flags&unix.O_TRUNC != 0 {
		w.note(0, before.Size)
	}
	return w, nil
}

func (w *writer) identify(upper, path string) string {
	if err := at(upper, path, func(short string) error {
		w.handle = handleOf(unix.AT_FDCWD, short)
		return nil
	}); err != nil {
		panic(err)
	}
	return w.handle
}

func (w *writer) note(start, end int64) {
	if record, known := w.kernel.changes[w.handle]; known && start < end {
		w.kernel.changes[w.handle] = append(record, treesync.Range{Start: start, End: end})
	}
}

func (w *writer) change(start, end int64, call func() error) error {
	w.kernel.mu.Lock()
	defer w.kernel.mu.Unlock()
	w.note(start, end)
	return call()
}

func (w *writer) size() int64 {
	var st unix.Stat_t
	_ = unix.Fstat(w.fd, &st) // The descriptor is open.
	return st.Size
}

func (w *writer) writeAt(data []byte, offset int64) error {
	return w.change(offset, offset+int64(len(data)), func() error {
		_, err := unix.Pwrite(w.fd, data, offset)
		return err
	})
}

func (w *writer) truncate(size int64) error {
	return w.change(size, w.size(), func() error { return unix.Ftruncate(w.fd, size) })
}

func (w *writer) punch(offset, length int64) error {
	return w.change(offset, offset+length, func() error {
		return unix.Fallocate(w.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)
	})
}

func (w *writer) close() error {
	return w.change(0, 0, func() error {
		w.kernel.writers[w.handle]--
		w.kernel.closed[w.handle] = true
		return unix.Close(w.fd)
	})
}

// link makes a hard link, and then reports the old name as the guest's kernel does.
func (r *rig) link(from, to string) error {
	r.kernel.mu.Lock()
	defer r.kernel.mu.Unlock()
	if err := atBoth(r.guest.view, from, to, unix.Link); err != nil {
		return err
	}
	return at(r.guest.upper, from, func(short string) error {
		r.kernel.linked[handleOf(unix.AT_FDCWD, short)] = true
		var st unix.Stat_t
		return cmp.Or(unix.Lstat(short, &st),
			unix.UtimesNanoAt(unix.AT_FDCWD, short, []unix.Timespec{st.Atim, st.Mtim}, unix.AT_SYMLINK_NOFOLLOW))
	})
}
