package fileserver

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

func (fs *filesystem) Lookup(_ <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if in.NodeId == fuse.FUSE_ROOT_ID {
		return toStatus(fs.lookupShare(name, out))
	}
	return fs.withEntry(in.NodeId, name, func(dir *node, dirFD int) error {
		_, err := fs.lookup(dir, dirFD, name, out)
		if err == unix.ENOENT {
			out.SetEntryTimeout(fs.noteAbsent(dir, name)) // An entry without a node lets the guest cache the absence.
			fs.advanceAbsence(dir, name, out.EntryTimeout())
			return nil
		}
		return err
	})
}

func (fs *filesystem) lookupShare(name string, out *fuse.EntryOut) error {
	fs.mu.Lock()
	defer fs.unlock()
	n := fs.shares[name]
	if n == nil {
		return unix.ENOENT
	}
	st, err := fs.stat(n, n.fd)
	if err == nil {
		fs.fillEntry(n, st, fs.longestTimeout(), out)
	}
	return err
}

func (fs *filesystem) lookup(dir *node, dirFD int, name string, out *fuse.EntryOut) (*node, error) {
	fs.watch(dir) // The watch comes first, so that no change is missed.
	n, st, err := fs.find(dir, dirFD, name)
	if err != nil {
		return nil, err
	}
	if n.isDir() && fs.watch(n) {
		if again, err := statAt(dirFD, name); err == nil && n.is(again) {
			st = again
		}
	}
	fs.fillEntry(n, st, fs.nameTimeout(dir), out)
	return n, nil
}

// add creates a directory entry by calling create, and describes the new file in out.
func (fs *filesystem) add(in *fuse.InHeader, name string, mode uint32, out *fuse.EntryOut, create func(dirFD int) error) fuse.Status {
	return fs.withEntry(in.NodeId, name, func(dir *node, dirFD int) error {
		if err := fs.checkNameChange(dir, dirFD, creation(name, mode)); err != nil {
			return err
		}
		return fs.addIn(dir, dirFD, in.Owner, name, mode, out, create)
	})
}

func (fs *filesystem) addIn(
	dir *node, dirFD int, caller fuse.Owner, name string, mode uint32, out *fuse.EntryOut, create func(dirFD int) error,
) error {
	if err := dir.key.share.checkMode(mode); err != nil {
		return err
	}
	fs.revokeName(dir, name)
	if err := createAs(caller, mode, func() error { return create(dirFD) }); err != nil {
		return err
	}
	if _, err := fs.noteGuestChange(dir, dirFD); err != nil {
		return err
	}
	n, err := fs.lookup(dir, dirFD, name, out)
	if err == nil {
		fs.noteGuestStamp(n, stamp{int64(out.Ctime)*1e9 + int64(out.Ctimensec), out.Size})
	}
	return err
}

func (fs *filesystem) Mkdir(_ <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	mode := fs.applyUmask(in.NodeId, in.Mode&0o7777, in.Umask)
	return fs.add(&in.InHeader, name, unix.S_IFDIR|mode, out, func(dirFD int) error { return unix.Mkdirat(dirFD, name, mode) })
}

func (fs *filesystem) Mknod(_ <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	// The guest's kernel implements FIFOs and sockets itself, and needs only the directory entry.
	if kind := in.Mode & unix.S_IFMT; kind != unix.S_IFREG && kind != unix.S_IFIFO && kind != unix.S_IFSOCK {
		return fuse.EPERM
	}
	mode := fs.applyUmask(in.NodeId, in.Mode, in.Umask)
	return fs.add(&in.InHeader, name, mode, out, func(dirFD int) error { return unix.Mknodat(dirFD, name, mode, 0) })
}

func (fs *filesystem) Symlink(_ <-chan struct{}, in *fuse.InHeader, target, name string, out *fuse.EntryOut) fuse.Status {
	return fs.add(in, name, unix.S_IFLNK, out, func(dirFD int) error { return unix.Symlinkat(target, dirFD, name) })
}

func (fs *filesystem) Link(_ <-chan struct{}, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.withEntry(in.NodeId, name, func(dir *node, dirFD int) error {
		n, fd, err := fs.secondNode(dir, in.Oldnodeid)
		if err != nil {
			return err
		}
		st, err := fs.stat(n, fd)
		if err != nil {
			return err
		}
		if err := fs.checkChange("link", n, fd); err != nil {
			return err
		}
		if err := fs.checkNameChange(dir, dirFD, nameChange{operation: "link", name: name, newKind: n.key.kind}); err != nil {
			return err
		}
		return fs.addIn(dir, dirFD, in.Owner, name, uint32(st.Mode), out, func(dirFD int) error {
			if err := unix.Linkat(unix.AT_FDCWD, fs.path(fd), dirFD, name, unix.AT_SYMLINK_FOLLOW); err != nil {
				return err
			}
			_, err := fs.noteGuestChange(n, fd)
			return err
		})
	})
}

// secondNode finds the second node of a request, which must be in the same share as the first.
func (fs *filesystem) secondNode(first *node, id uint64) (*node, int, error) {
	n, err := fs.node(id)
	if err != nil {
		return nil, -1, err
	}
	if n.key.share != first.key.share {
		return nil, -1, unix.EXDEV
	}
	fd, err := fs.descriptor(n)
	return n, fd, err
}

func (fs *filesystem) Unlink(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return fs.remove("unlink", in.NodeId, name, 0)
}

func (fs *filesystem) Rmdir(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return fs.remove("rmdir", in.NodeId, name, unix.AT_REMOVEDIR)
}

func (fs *filesystem) remove(operation string, id uint64, name string, flags int) fuse.Status {
	return fs.withEntry(id, name, func(dir *node, dirFD int) error {
		if err := fs.checkNameChange(dir, dirFD, nameChange{operation: operation, name: name, removes: true}); err != nil {
			return err
		}
		fs.revokeName(dir, name)
		n := fs.keepEntry(dir, name)
		if err := unix.Unlinkat(dirFD, name, flags); err != nil {
			return err
		}
		fs.dropEntry(dir, name)
		fs.lostName(n)
		_, err := fs.noteGuestChange(dir, dirFD)
		return err
	})
}

// keepEntry caches a descriptor of the node at a name that is about to change. It returns nil if there is no node.
func (fs *filesystem) keepEntry(dir *node, name string) *node {
	n := dir.dir.entries[name]
	if n != nil && fs.keepDescriptor(n) != nil {
		return nil
	}
	return n
}

// lostName keeps a node usable after one of its names was removed, because the guest may have the file open.
func (fs *filesystem) lostName(n *node) {
	if n == nil || n.fd < 0 {
		return
	}
	if st, err := fs.noteGuestChange(n, n.fd); err == nil && (st.Nlink == 0 || n.isDir()) {
		fs.unindex(n)
	}
	if len(n.links) == 0 {
		fs.orphan(n)
	}
}

func (fs *filesystem) Rename(_ <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	// RENAME_WHITEOUT would make a device node.
	if !validName(newName) || in.Flags&^(unix.RENAME_NOREPLACE|unix.RENAME_EXCHANGE) != 0 {
		return fuse.EINVAL
	}
	return fs.withEntry(in.NodeId, oldName, func(from *node, fromFD int) error {
		to, toFD, err := fs.secondNode(from, in.Newdir)
		if err != nil {
			return err
		}
		if !to.isDir() {
			return unix.ENOTDIR
		}
		exchange := in.Flags&unix.RENAME_EXCHANGE != 0
		if err := fs.checkRename(entryRef{from, fromFD, oldName}, entryRef{to, toFD, newName}, exchange); err != nil {
			return err
		}
		fs.revokeName(from, oldName)
		fs.revokeName(to, newName)
		moved, replaced := fs.keepEntry(from, oldName), fs.keepEntry(to, newName)
		// An ID-mapped mount accepts a new name only from a user that it maps.
		err = createAs(in.Owner, 0, func() error { return unix.Renameat2(fromFD, oldName, toFD, newName, uint(in.Flags)) })
		if err != nil || moved != nil && moved == replaced {
			return err
		}
		fs.dropEntry(from, oldName)
		fs.dropEntry(to, newName)
		fs.moveTo(to, newName, moved)
		if exchange {
			fs.moveTo(from, oldName, replaced)
		} else {
			fs.lostName(replaced)
		}
		_, _ = fs.noteGuestChange(from, fromFD) // The rename has succeeded. If this fails, the guest only repeats a lookup.
		_, _ = fs.noteGuestChange(to, toFD)
		return nil
	})
}

func (fs *filesystem) moveTo(dir *node, name string, n *node) {
	if n != nil {
		fs.setEntry(dir, name, n)
		_, _ = fs.noteGuestChange(n, n.fd)
	}
}
