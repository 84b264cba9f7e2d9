package fileserver

import (
	"math"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// longTimeout is how long the guest may cache data whose changes the server would report.
	longTimeout = 24 * time.Hour
	// shortTimeout is for everything else.
	shortTimeout = time.Second
	// forever is for an image. It is some 290 years.
	forever = math.MaxInt64 / time.Second * time.Second

	// maxAbsent bounds the missing names that are remembered so that their creation can be reported.
	maxAbsent = 32 << 10

	// maxQueuedEvents is Linux's default size of an inotify queue, so reading that many events drains what was queued.
	maxQueuedEvents = 16 << 10
	maxEventSize    = unix.SizeofInotifyEvent + unix.NAME_MAX + 1

	nameEvents = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO
	// A write through a memory mapping raises no event until its file is closed.
	watchedEvents = nameEvents | unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_CLOSE_WRITE | unix.IN_MOVE_SELF | unix.IN_DELETE_SELF |
		unix.IN_EXCL_UNLINK

	// unwatchable is the value of node.watch after adding a watch has failed, or would be useless.
	unwatchable = -1
)

// unwatchedFilesystems can change without the host's kernel raising an event.
var unwatchedFilesystems = []int64{
	unix.NFS_SUPER_MAGIC, unix.FUSE_SUPER_MAGIC, unix.V9FS_MAGIC, unix.CEPH_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC,
	unix.SMB2_SUPER_MAGIC, unix.AFS_FS_MAGIC, unix.OCFS2_SUPER_MAGIC, unix.PROC_SUPER_MAGIC, unix.SYSFS_MAGIC,
	unix.CGROUP_SUPER_MAGIC, unix.CGROUP2_SUPER_MAGIC,
}

// raisesEvents reports whether inotify reports every change to a file.
func raisesEvents(fd int) bool {
	var disk unix.Statfs_t
	return unix.Fstatfs(fd, &disk) == nil && !slices.Contains(unwatchedFilesystems, disk.Type)
}

// watcher is the inotify state. It is guarded by filesystem.mu.
type watcher struct {
	fd     int
	events *os.File          // nil if the host had no inotify instance left
	nodes  map[int32][]*node // one inode can be in several shares
	absent int
	// round counts how often the event queue has been drained.
	round uint64
	buf   []byte
	// overflowed is when the queue last overflowed. Timeouts stay short for a while, because the burst is likely to continue.
	overflowed time.Time
}

func newWatcher() watcher {
	w := watcher{nodes: map[int32][]*node{}, round: 1, buf: make([]byte, 16<<10)}
	var err error
	if w.fd, err = unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK); err == nil {
		w.events = os.NewFile(uintptr(w.fd), "inotify")
	}
	return w
}

// watch starts watching n, and reports whether it added a new watch.
func (fs *filesystem) watch(n *node) bool {
	if n.watch != 0 {
		return false
	}
	n.watch = unwatchable
	if fs.watcher.events == nil || len(fs.watcher.nodes) >= fs.limits.watches {
		return false
	}
	fd, err := fs.descriptor(n)
	if err != nil || !raisesEvents(fd) {
		return false
	}
	wd, err := unix.InotifyAddWatch(fs.watcher.fd, fs.path(fd), watchedEvents)
	if err != nil {
		return false
	}
	n.watch = int32(wd)
	fs.watcher.nodes[n.watch] = append(fs.watcher.nodes[n.watch], n)
	return true
}

func (fs *filesystem) unwatch(n *node) {
	if n.watch <= 0 {
		return
	}
	w := &fs.watcher
	w.nodes[n.watch] = slices.DeleteFunc(w.nodes[n.watch], func(o *node) bool { return o == n })
	if len(w.nodes[n.watch]) == 0 {
		delete(w.nodes, n.watch)
		_, _ = unix.InotifyRmWatch(w.fd, uint32(n.watch)) // The watch is already gone if its directory is.
	}
	n.watch = unwatchable
}

func (fs *filesystem) longestTimeout() time.Duration {
	if fs.immutable {
		return forever
	}
	return longTimeout
}

// nameTimeout is how long the guest may cache a name in dir. It is short just after a change on the host, because a reply on its
// way to the guest can overtake the notice that invalidates it.
func (fs *filesystem) nameTimeout(dir *node) time.Duration {
	if fs.immutable {
		return forever
	}
	if dir.watch <= 0 || time.Since(fs.watcher.overflowed) < time.Minute || dir.isDir() && time.Since(dir.dir.changed) < shortTimeout {
		return shortTimeout
	}
	return longTimeout
}

func (fs *filesystem) attrTimeout(n *node, st *unix.Statx_t) time.Duration {
	switch {
	case n.isDir() || n.fdReason == forShare || fs.immutable:
		return fs.nameTimeout(n)
	// A file's events come through its directory, so a change through a hard link elsewhere goes unseen.
	case len(n.links) == 0 || st.Nlink > 1 && !n.key.share.Root:
		return shortTimeout
	}
	return fs.nameTimeout(n.links[len(n.links)-1].dir)
}

// noteAbsent records that a name is missing, and returns how long the guest may cache that.
func (fs *filesystem) noteAbsent(dir *node, name string) time.Duration {
	if fs.immutable {
		return forever
	}
	fs.dropEntry(dir, name)
	if fs.watcher.absent >= maxAbsent || len(name) > unix.NAME_MAX {
		return shortTimeout
	}
	fs.watcher.absent++
	dir.dir.entries[name] = nil
	return fs.nameTimeout(dir)
}
