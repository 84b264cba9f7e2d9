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
