package fileserver

import (
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// The guest's kernel enforces POSIX ACLs. The host's kernel keeps them consistent with modes and applies default ACLs.
const (
	accessACL  = "system.posix_acl_access"
	defaultACL = "system.posix_acl_default"
)

func isACL(name string) bool { return name == accessACL || name == defaultACL }

func meansNoACL(err error) bool { return err == unix.ENODATA || err == unix.EOPNOTSUPP }

// lacksACL reports whether a file is known to have no access ACL. It runs on every lookup, so it opens no file.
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

// applyUmask returns the mode for a new file. If the directory has a default ACL, the umask does not apply.
func (fs *filesystem) applyUmask(dir uint64, mode, umask uint32) uint32 {
	umask &= 0o777
	if mode&umask != 0 {
		fs.withFD(dir, func(_ *node, fd int) error { // If this fails, creating the file fails too.
			if _, err := unix.Getxattr(fs.path(fd), defaultACL, nil); err != nil {
				mode &^= umask
			}
			return nil
		})
	}
	return mode
}

// setAccessACL sets the access ACL, or removes it if value is empty. That changes the mode too, so checkMode applies.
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
