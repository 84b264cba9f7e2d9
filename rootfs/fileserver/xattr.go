package fileserver

import (
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

const maxXattrList = 64 << 10 // the kernel's limit

// visibleXattr reports whether the guest may read an attribute. It hides the host's labels, which the guest cannot enforce.
func visibleXattr(name string) bool {
	return strings.HasPrefix(name, "user.") || name == fuselink.CapabilityXattr || isACL(name)
}

func (e *servedShare) checkXattr(name string) error {
	switch {
	case strings.HasPrefix(name, "user."), isACL(name), e.Root && name == fuselink.CapabilityXattr:
		return nil
	case strings.HasPrefix(name, "security."), strings.HasPrefix(name, "trusted."):
		return unix.EPERM
	}
	return unix.EOPNOTSUPP
}

func (fs *filesystem) GetXAttr(_ <-chan struct{}, in *fuse.InHeader, name string, dest []byte) (size uint32, status fuse.Status) {
	// The kernel also asks for the ACL of the directory that lists the shares, when a user other than root passes through.
	if !visibleXattr(name) || in.NodeId == fuse.FUSE_ROOT_ID {
		return 0, fuse.ENODATA
	}
	status = fs.withFD(in.NodeId, func(file *node, fd int) error {
		if strings.HasPrefix(name, "user.") && fs.isWithheld(file, fd) {
			return unix.ENODATA
		}
		n, err := unix.Getxattr(fs.path(fd), name, dest)
		if isACL(name) && meansNoACL(err) {
			return unix.ENODATA // Any other error would fail the guest's permission check.
		}
		size = uint32(max(n, 0))
		return err
	})
	return size, status
}

func (fs *filesystem) ListXAttr(_ <-chan struct{}, in *fuse.InHeader, dest []byte) (size uint32, status fuse.Status) {
	status = fs.withFD(in.NodeId, func(file *node, fd int) error {
		n, err := unix.Listxattr(fs.path(fd), nil)
		if err != nil || n == 0 || fs.isWithheld(file, fd) {
			return err
		}
		all := make([]byte, maxXattrList)
		if n, err = unix.Listxattr(fs.path(fd), all); err != nil {
			return err
		}
		var list []byte
		for name := range strings.SplitSeq(string(all[:n]), "\x00") {
			if visibleXattr(name) {
				list = append(append(list, name...), 0)
			}
		}
		size = uint32(len(list))
		// An empty dest asks only for the size.
		if len(dest) > 0 && copy(dest, list) < len(list) {
			return unix.ERANGE
		}
		return nil
	})
	return size, status
}

func (fs *filesystem) SetXAttr(_ <-chan struct{}, in *fuse.SetXAttrIn, name string, value []byte) fuse.Status {
	return fs.changeXattr(in.NodeId, name, func(n *node, fd int) error {
		if name == accessACL {
			return fs.setAccessACL(n, fd, value, in.Flags)
		}
		return unix.Setxattr(fs.path(fd), name, value, int(in.Flags&^fuselink.XattrClearsSetgid))
	})
}

func (fs *filesystem) RemoveXAttr(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return fs.changeXattr(in.NodeId, name, func(n *node, fd int) error {
		if name == accessACL {
			return fs.setAccessACL(n, fd, nil, 0)
		}
		return unix.Removexattr(fs.path(fd), name)
	})
}

func (fs *filesystem) changeXattr(id uint64, name string, change func(n *node, fd int) error) fuse.Status {
	return fs.withFD(id, func(n *node, fd int) error {
		if err := n.key.share.checkXattr(name); err != nil {
			return err
		}
		if err := fs.checkChange("xattr", n, fd); err != nil {
			return err
		}
		if err := change(n, fd); err != nil {
			return err
		}
		_, err := fs.noteGuestChange(n, fd)
		return err
	})
}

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
