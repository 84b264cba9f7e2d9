package fileserver

import "golang.org/x/sys/unix"

// fdReason says why a node holds a descriptor.
type fdReason uint8

const (
	// inCache lasts until the descriptor is evicted. The node is then reopened by name.
	inCache fdReason = iota
	// asOrphan is for a file without a name, which the guest may still have open.
	asOrphan
	// whileOpen is for a file that the guest has open, or closed recently.
	whileOpen
	forShare
	// forMount is for a covered name. It counts against the limit on orphans.
	forMount
)

// maxDepth ends the search for a node's path, because renames on the host can make the recorded names form a loop.
const maxDepth = 4096

const statFields = unix.STATX_BASIC_STATS | unix.STATX_BTIME | unix.STATX_MNT_ID | unix.STATX_DIOALIGN

func statFD(fd int) (*unix.Statx_t, error) { return statAt(fd, "") }

func statAt(dirFD int, name string) (*unix.Statx_t, error) {
	var st unix.Statx_t
	return &st, unix.Statx(dirFD, name, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT, statFields, &st)
}

func statOrNil(dirFD int, name string) *unix.Statx_t {
	st, err := statAt(dirFD, name)
	if err != nil {
		return nil
	}
	return st
}

func isLink(st *unix.Statx_t) bool      { return st != nil && st.Mode&unix.S_IFMT == unix.S_IFLNK }
func isRegular(st *unix.Statx_t) bool   { return st != nil && st.Mode&unix.S_IFMT == unix.S_IFREG }
func isDirectory(st *unix.Statx_t) bool { return st != nil && st.Mode&unix.S_IFMT == unix.S_IFDIR }

// openAt opens a path below a directory. It follows no symbolic link.
func openAt(dirFD int, name string, flags int, mode uint32) (int, error) {
	return unix.Openat2(dirFD, name, &unix.OpenHow{
		Flags: uint64(flags | unix.O_NOFOLLOW | unix.O_CLOEXEC), Mode: uint64(mode),
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS,
	})
}

// openPath returns an O_PATH descriptor of a path below a directory, and the file's attributes.
func openPath(dirFD int, name string) (int, *unix.Statx_t, error) {
	fd, err := openAt(dirFD, name, unix.O_PATH, 0)
	if err != nil {
		return -1, nil, err
	}
	st, err := statFD(fd)
	if err != nil {
		closeFD(fd)
		return -1, nil, err
	}
	return fd, st, nil
}

// statEntry returns the attributes of the file that a name in dir leads to now, or nil if it cannot be found.
func (fs *filesystem) statEntry(dir *node, name string) *unix.Statx_t {
	dirFD, err := fs.descriptor(dir)
	if err != nil {
		return nil
	}
	return statOrNil(dirFD, name)
}

// closeFD closes a descriptor for which an error at the close does not matter.
func closeFD(fd int) { _ = unix.Close(fd) }

// descriptor returns an O_PATH descriptor of n, which is valid while the lock is held.
func (fs *filesystem) descriptor(n *node) (int, error) { return fs.openByName(n, maxDepth) }

func (fs *filesystem) openByName(n *node, depth int) (int, error) {
	if n.fd >= 0 {
		if n.lruElement != nil {
			fs.cached.MoveToBack(n.lruElement)
		}
		return n.fd, nil
	}
	for _, l := range n.links {
		if depth == 0 {
			break
		}
		dirFD, err := fs.openByName(l.dir, depth-1)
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
		// A descriptor keeps a deleted file's space in use, so a file's descriptor is cached only when its data is used.
		if n.isDir() {
			fs.cache(n, fd)
		} else {
			fs.borrowed = append(fs.borrowed, fd)
		}
		return fd, nil
	}
	return -1, unix.ESTALE
}

// cache gives a node a descriptor. The descriptor cannot be evicted while the guest has the file open.
func (fs *filesystem) cache(n *node, fd int) {
	if n.holds > 0 && fs.open < fs.limits.maxOpen() {
		n.fd, n.fdReason = fd, whileOpen
		fs.open++
		return
	}
	n.fd, n.fdReason, n.lruElement = fd, inCache, fs.cached.PushBack(n)
}

// keepDescriptor caches a descriptor of n, so that n stays readable if the host deletes or replaces the file.
func (fs *filesystem) keepDescriptor(n *node) error {
	fd, err := fs.descriptor(n)
	if err != nil || n.fd >= 0 {
		return err
	}
	fs.borrowed = fs.borrowed[:len(fs.borrowed)-1]
	fs.cache(n, fd)
	return nil
}

// orphan exempts the descriptor of a node with no name left from eviction, as far as the limit allows.
func (fs *filesystem) orphan(n *node) {
	if n.lruElement != nil && fs.orphans < fs.limits.descriptors {
		fs.cached.Remove(n.lruElement)
		n.fdReason, n.lruElement = asOrphan, nil
		fs.orphans++
	}
}

func (fs *filesystem) closeDescriptor(n *node) {
	if n.fd >= 0 {
		closeFD(fs.detach(n))
	}
}

// detach removes a node's descriptor and returns it, still open.
func (fs *filesystem) detach(n *node) (fd int) {
	switch n.fdReason {
	case asOrphan, forMount:
		fs.orphans--
	case whileOpen:
		fs.open--
	default:
		fs.cached.Remove(n.lruElement)
	}
	fd, n.fd, n.fdReason, n.lruElement = n.fd, -1, inCache, nil
	return fd
}

// trimDescriptors evicts descriptors over the limit. It runs when a request ends, so it closes none that is in use.
func (fs *filesystem) trimDescriptors() {
	fs.closeBorrowed()
	for fs.cached.Len() > fs.limits.descriptors-fs.open-fs.lockFiles {
		fs.closeDescriptor(fs.cached.Front().Value.(*node))
	}
}

func (fs *filesystem) closeBorrowed() {
	for _, fd := range fs.borrowed {
		closeFD(fd)
	}
	fs.borrowed = fs.borrowed[:0]
}

// reopen opens the file of an O_PATH descriptor. The caller has checked that it is a regular file or a directory.
func (fs *filesystem) reopen(fd, flags int) (int, error) {
	// Without O_NONBLOCK, a lease held by a host process would stall the server.
	return unix.Open(fs.path(fd), flags|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
}
