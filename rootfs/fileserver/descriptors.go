package fileserver

import (
	"golang.org/x/sys/unix"
)

// holding is why a node has a descriptor.
type holding uint8

const (
	// inCache lasts until room is needed. The node is then reopened by name.
	inCache holding = iota
	// asOrphan is for a file without a name, which the guest may still have open.
	asOrphan
	// whileOpen is for a file that the guest has open, or has had lately.
	whileOpen
	forShare
	// forMount is for a covered name. It counts against the limit on orphans.
	forMount
)

// maxDepth ends the search for a path among names that renames on the host have made into a loop.
const maxDepth = 4096

const statFields = unix.STATX_BASIC_STATS | unix.STATX_BTIME | unix.STATX_MNT_ID | unix.STATX_DIOALIGN

func statFD(fd int) (*unix.Statx_t, error) { return statAt(fd, "") }

func statAt(dirFD int, name string) (*unix.Statx_t, error) {
	var st unix.Statx_t
	return &st, unix.Statx(dirFD, name, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT, statFields, &st)
}

// openAt opens one name, and follows no link.
func openAt(dirFD int, name string, flags int, mode uint32) (int, error) {
	return unix.Openat2(dirFD, name, &unix.OpenHow{
		Flags: uint64(flags | unix.O_NOFOLLOW | unix.O_CLOEXEC), Mode: uint64(mode),
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS,
	})
}

// closeFD closes a descriptor whose errors have been, or need not be, reported.
func closeFD(fd int) { _ = unix.Close(fd) }

// descriptor returns an O_PATH descriptor of n, which is valid while the lock is held.
func (fs *filesystem) descriptor(n *node) (int, error) { return fs.reach(n, maxDepth) }

func (fs *filesystem) reach(n *node, depth int) (int, error) {
	if n.fd >= 0 {
		if n.place != nil {
			fs.cached.MoveToBack(n.place)
		}
		return n.fd, nil
	}
	for _, l := range n.links {
		if depth == 0 {
			break
		}
		dirFD, err := fs.reach(l.dir, depth-1)
		if err != nil {
			continue
		}
		fd, err := openAt(dirFD, l.name, unix.O_PATH, 0)
		if err == unix.EMFILE || err == unix.ENFILE || err == unix.ENOMEM {
			return -1, err
		} else if err != nil {
			continue
		}
		if st, err := statFD(fd); err != nil || !n.is(st) {
			closeFD(fd)
			continue
		}
		// A descriptor keeps a deleted file's space in use, so a file gets one to keep only when its data is used.
		if n.isDir() {
			fs.cache(n, fd)
		} else {
			fs.borrowed = append(fs.borrowed, fd)
		}
		return fd, nil
	}
	return -1, unix.ESTALE
}

// cache gives a node a descriptor, which stays out of the cache's order if the guest has the file open.
func (fs *filesystem) cache(n *node, fd int) {
	if n.holds > 0 && fs.open < fs.limits.maxOpen() {
		n.fd, n.hold = fd, whileOpen
		fs.open++
		return
	}
	n.fd, n.hold, n.place = fd, inCache, fs.cached.PushBack(n)
}

// keep caches a descriptor of n, so that it stays readable if the host deletes or replaces it.
func (fs *filesystem) keep(n *node) error {
	fd, err := fs.descriptor(n)
	if err != nil || n.fd >= 0 {
		return err
	}
	fs.borrowed = fs.borrowed[:len(fs.borrowed)-1]
	fs.cache(n, fd)
	return nil
}

// orphan holds on to the cached descriptor of a node that has no name left, as far as the limit allows.
func (fs *filesystem) orphan(n *node) {
	if n.place != nil && fs.orphans < fs.limits.descriptors {
		fs.cached.Remove(n.place)
		n.hold, n.place = asOrphan, nil
		fs.orphans++
	}
}

func (fs *filesystem) closeDescriptor(n *node) {
	if n.fd >= 0 {
		closeFD(fs.detach(n))
	}
}

// detach takes a node's descriptor away.
func (fs *filesystem) detach(n *node) (fd int) {
	switch n.hold {
	case asOrphan, forMount:
		fs.orphans--
	case whileOpen:
		fs.open--
	default:
		fs.cached.Remove(n.place)
	}
	fd, n.fd, n.hold, n.place = n.fd, -1, inCache, nil
	return fd
}

// trimDescriptors runs as a request ends, so none is closed while in use.
func (fs *filesystem) trimDescriptors() {
	fs.returnBorrowed()
	for fs.cached.Len() > fs.limits.descriptors-fs.open-fs.lockFiles {
		fs.closeDescriptor(fs.cached.Front().Value.(*node))
	}
}

func (fs *filesystem) returnBorrowed() {
	for _, fd := range fs.borrowed {
		closeFD(fd)
	}
	fs.borrowed = fs.borrowed[:0]
}

// reopen opens the file of an O_PATH descriptor. The caller has checked that it is a regular file or a directory.
func (fs *filesystem) reopen(fd, flags int) (int, error) {
	// O_NONBLOCK, or a lease held by a process on the host would stall the server.
	return unix.Open(fs.path(fd), flags|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
}
