package layer

import (
	"bytes"
	"encoding/binary"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
)

const (
	nameEvents = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO
	watchMask  = nameEvents | unix.IN_MODIFY | unix.IN_CLOSE_WRITE | unix.IN_ATTRIB | unix.IN_ONLYDIR
	// clockTick is how far the time that the kernel gives a file can lag behind the clock.
	clockTick = 10 * time.Millisecond
)

// watcher notices what others change in the layers' upper directories. Server.lock guards it.
type watcher struct {
	descriptors treesync.Descriptors
	// inotify is nil, and fd is -1, if the host has no inotify instance to spare.
	inotify *os.File
	fd      int
	buf     [4 << 10]byte
	watched map[int]*dir
	// unwatched holds the directories for which the host had no watch left, each with its ctime when it was last examined.
	unwatched map[*dir]int64
	// retired holds the watches that read is to remove. Each removal queues an event, so all at once could overflow the queue.
	retired []int
	// lastRead is when the queue of events was last empty.
	lastRead time.Time
	// noticed gets a value after each event that was not the server's own.
	noticed chan struct{}
}

// ownChange is what the server has just changed. inotify does not say who has caused an event.
type ownChange struct {
	layer *layer
	paths []string
	// underAnyName is true for a change to an existing file. overlayfs reports that under the first name that it saw, which may be
	// another link, or may belong to another file by now.
	underAnyName bool
}

// explains also covers the paths' parents, which overlayfs copies up and marks.
func (o *ownChange) explains(d *dir, name string, mask uint32) bool {
	if o == nil || d.layer != o.layer {
		return false
	}
	changed := treesync.Join(d.path(), name)
	if slices.ContainsFunc(o.paths, func(path string) bool { return treesync.IsBelow(path, changed) }) {
		return true
	}
	return mask&(nameEvents|unix.IN_ISDIR) == 0 && (o.underAnyName || unnamedInode(name) != 0)
}

// unnamedInode returns the number in "#INODE", which is the kernel's name for a file that was made without one, or else 0.
func unnamedInode(name string) (inode uint64) {
	if number, ok := strings.CutPrefix(name, "#"); ok {
		inode, _ = strconv.ParseUint(number, 10, 64)
	}
	return inode
}

func inodeIn(dir int, name string) uint64 {
	var st unix.Stat_t
	_ = unix.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW) // A failure leaves the 0.
	return st.Ino
}

func (w *watcher) start(descriptors treesync.Descriptors) {
	w.descriptors, w.watched, w.unwatched, w.lastRead = descriptors, map[int]*dir{}, map[*dir]int64{}, time.Now()
	w.noticed = make(chan struct{}, 1)
	var err error
	if w.fd, err = unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC); err == nil {
		w.inotify = os.NewFile(uintptr(w.fd), "inotify")
	}
}

// wait returns true once events are queued. It does not need the lock.
func (w *watcher) wait() bool {
	if w.inotify == nil {
		return false
	}
	raw, err := w.inotify.SyscallConn()
	return err == nil && raw.Read(func(fd uintptr) bool {
		n, _ := unix.Ppoll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, &unix.Timespec{}, nil)
		return n != 0
	}) == nil
}

// follow watches a directory and those below it. With mark, everything in them becomes pending.
func (w *watcher) follow(d *dir, mark bool) {
	fd, err := treesync.OpenDir(d.layer.receiver.Upper, d.path())
	if err != nil {
		return // It has been removed, which its parent reports.
	}
	defer treesync.Close(fd)
	w.watch(d, fd)
	names, _ := treesync.Names(fd)
	for _, name := range names {
		if mark {
			w.note(d, name)
		}
		var st unix.Stat_t
		if unix.Fstatat(fd, name, &st, unix.AT_SYMLINK_NOFOLLOW) == nil && st.Mode&unix.S_IFMT == unix.S_IFDIR {
			w.follow(d.makeChild(name), mark)
		}
	}
}

// followPath watches the directories of a path that the server itself has put in the upper directory.
func (w *watcher) followPath(d *dir, path string) {
	for name := range strings.SplitSeq(path, "/") {
		if child := d.child(name); child != nil && child.followed {
			d = child
			continue
		}
		fd, err := treesync.OpenDir(d.layer.receiver.Upper, treesync.Join(d.path(), name))
		if err != nil || name == "" {
			treesync.Close(fd)
			return
		}
		d = d.makeChild(name)
		w.watch(d, fd)
		treesync.Close(fd)
	}
}

func (w *watcher) watch(d *dir, fd int) {
	d.followed = true
	watch, err := unix.InotifyAddWatch(w.fd, w.descriptors.Path(fd), watchMask)
	if err != nil {
		w.unwatched[d] = 0
		w.restamp(d)
		return
	}
	if former := w.watched[watch]; former != nil {
		former.watch = 0 // The directory has been moved, and its former place is dropped later.
	}
	d.watch, w.watched[watch] = watch, d
}

// drop forgets a directory and those below it.
func (w *watcher) drop(d *dir) {
	for _, child := range d.dirs {
		w.drop(child)
	}
	if w.watched[d.watch] == d {
		w.retired = append(w.retired, d.watch)
		delete(w.watched, d.watch)
	}
	delete(w.unwatched, d)
	delete(d.layer.pending, d)
	if d.parent != nil {
		delete(d.parent.dirs, d.name)
	}
}

func (w *watcher) note(d *dir, name string) {
	d.markPending(name, false)
	d.layer.mayBeStale = true
	select {
	case w.noticed <- struct{}{}:
	default:
	}
}

// catchUp notices every change that has been made so far.
func (w *watcher) catchUp() {
	w.read(nil)
	for d := range w.unwatched {
		w.check(d)
	}
}

// read handles the queued events, except those that own explains.
func (w *watcher) read(own *ownChange) {
	since := w.lastRead
	for {
		w.lastRead = time.Now()
		n, _ := unix.Read(w.fd, w.buf[:])
		if n <= 0 && !w.removeRetired() {
			return
		}
		for events := w.buf[:max(n, 0)]; len(events) > 0; {
			order := binary.NativeEndian
			watch, mask, end := int32(order.Uint32(events)), order.Uint32(events[4:]), unix.SizeofInotifyEvent+order.Uint32(events[12:])
			name := string(bytes.TrimRight(events[unix.SizeofInotifyEvent:end], "\x00"))
			events = events[end:]
			if mask&unix.IN_Q_OVERFLOW != 0 {
				for _, d := range w.watched {
					w.search(d, since.Add(-clockTick).UnixNano())
				}
			} else if d := w.watched[int(watch)]; d != nil && !own.explains(d, name, mask) {
				w.handle(d, name, mask)
			}
		}
	}
}

// removeRetired removes some of the retired watches, and returns false if there were none.
func (w *watcher) removeRetired() bool {
	const batch = 1000
	count := min(len(w.retired), batch)
	for _, watch := range w.retired[:count] {
		if w.watched[watch] == nil { // Otherwise the directory has been moved, and is watched at its new place.
			_, _ = unix.InotifyRmWatch(w.fd, uint32(watch)) // The watch of a removed directory has gone already.
		}
	}
	if w.retired = w.retired[count:]; len(w.retired) == 0 {
		w.retired = nil
	}
	return count > 0
}

func (w *watcher) handle(d *dir, name string, mask uint32) {
	// The parent reports a directory's own events too.
	if name == "" || strings.HasPrefix(name, treesync.TempPrefix) {
		return
	}
	if inode := unnamedInode(name); inode != 0 && mask&nameEvents == 0 {
		w.noteInode(d, inode)
		return
	}
	w.note(d, name)
	if mask&unix.IN_ISDIR == 0 {
		return
	}
	if old := d.child(name); old != nil && mask&(unix.IN_DELETE|unix.IN_MOVED_FROM) != 0 {
		w.drop(old)
	} else if mask&(unix.IN_CREATE|unix.IN_MOVED_TO) != 0 {
		w.follow(d.makeChild(name), true)
	}
}

// noteInode handles a change to a file that the server has made in a directory, and that the kernel still reports without its name.
func (w *watcher) noteInode(d *dir, inode uint64) {
	fd, _ := treesync.OpenDir(d.layer.receiver.Upper, d.path())
	defer treesync.Close(fd)
	names, _ := treesync.Names(fd)
	for _, name := range names {
		if inodeIn(fd, name) == inode {
			w.note(d, name)
		}
	}
}

// search makes pending what has changed in a directory since a time, for want of events.
func (w *watcher) search(d *dir, since int64) {
	fd, err := treesync.OpenDir(d.layer.receiver.Upper, d.path())
	if err != nil {
		return
	}
	defer treesync.Close(fd)
	names, _ := treesync.Names(fd)
	for _, name := range names {
		var st unix.Stat_t
		if unix.Fstatat(fd, name, &st, unix.AT_SYMLINK_NOFOLLOW) != nil || st.Ctim.Nano() <= since {
			continue
		}
		if st.Mode&unix.S_IFMT != unix.S_IFDIR {
			w.note(d, name)
		} else if child := d.child(name); child == nil || !child.followed {
			w.handle(d, name, unix.IN_ISDIR|unix.IN_CREATE)
		}
	}
}

// check searches a directory that has no watch, if its names have changed. Clients replace the files that they copy in.
func (w *watcher) check(d *dir) {
	if before, unwatched := w.unwatched[d]; unwatched {
		if w.restamp(d); w.unwatched[d] != before {
			w.search(d, before)
		}
	}
}

func (w *watcher) restamp(d *dir) {
	if _, unwatched := w.unwatched[d]; !unwatched {
		return
	}
	fd, err := treesync.OpenDir(d.layer.receiver.Upper, d.path())
	var st unix.Stat_t
	if err == nil && unix.Fstat(fd, &st) == nil {
		w.unwatched[d] = st.Ctim.Nano()
	}
	treesync.Close(fd)
}
