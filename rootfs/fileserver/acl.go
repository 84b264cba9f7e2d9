package fileserver

import (
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// The guest's kernel enforces POSIX access lists, and the host's keeps them in step with modes and hands them down.
const (
	accessACL  = "system.posix_acl_access"
	defaultACL = "system.posix_acl_default"
)

func isACL(name string) bool { return name == accessACL || name == defaultACL }

func meansNoACL(err error) bool { return err == unix.ENODATA || err == unix.EOPNOTSUPP }

// lacksACL reports whether a file is known to have no access list. It runs for each lookup, so it opens nothing.
func (fs *filesystem) lacksACL(n *node) bool {
	if n.key.kind == unix.S_IFLNK {
		return true
	}
	if n.fd >= 0 {
		_, err := unix.Getxattr(fs.path(n.fd), accessACL, nil)
		return meansNoACL(err)
	}
	if len(n.links) == 0 {
		return false
	}
	last := n.links[len(n.links)-1]
	dirFD, err := fs.descriptor(last.dir)
	if err == nil {
		_, err = unix.Lgetxattr(fs.path(dirFD)+"/"+last.name, accessACL, nil)
	}
	return meansNoACL(err)
}

// applyUmask returns the mode for a new file. A directory's default access list takes the place of the caller's umask.
func (fs *filesystem) applyUmask(dir uint64, mode, umask uint32) uint32 {
	if umask &= 0o777; mode&umask != 0 {
		fs.withFD(dir, func(_ *node, fd int) error { // If this fails, so does making the file.
			if _, err := unix.Getxattr(fs.path(fd), defaultACL, nil); err != nil {
				mode &^= umask
			}
			return nil
		})
	}
	return mode
}

// setAccessACL is a chmod too, and follows the same rules on set-ID bits. An empty value removes the list.
func (fs *filesystem) setAccessACL(n *node, fd int, value []byte, flags uint32) error {
	st, err := statFD(fd)
	if err != nil {
		return err
	}
	mode := uint32(st.Mode)
	if flags&fuselink.XattrClearsSetgid != 0 {
		mode &^= unix.S_ISGID
	}
	if err := n.key.share.checkMode(mode); err != nil {
		return err
	}
	if mode != uint32(st.Mode) {
		if err := unix.Chmod(fs.path(fd), mode&0o7777); err != nil {
			return err
		}
	}
	return withMode(mode, func() error {
		return unix.Setxattr(fs.path(fd), accessACL, value, int(flags&^fuselink.XattrClearsSetgid))
	})
}
