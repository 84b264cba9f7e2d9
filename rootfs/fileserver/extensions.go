package fileserver

import (
	"math/bits"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// extension carries out a request that the FUSE library does not know, and returns the numbers of its reply.
type extension func(fs *filesystem, id uint64, body []byte) (reply []uint64, status fuse.Status)

func extensionFor(opcode fuselink.Opcode) extension {
	switch opcode {
	case fuselink.Hold:
		return (*filesystem).holdOpen
	case fuselink.CountHolds:
		return (*filesystem).countHolds
	case fuselink.Append:
		return (*filesystem).appendWhole
	case fuselink.Merge:
		return (*filesystem).merge
	case fuselink.Watch:
		return (*filesystem).follow
	}
	return nil
}

// reportedAttributes are statx's, in the order of their bits in fuse_attr.flags.
var reportedAttributes = [...]uint64{
	unix.STATX_ATTR_COMPRESSED, unix.STATX_ATTR_IMMUTABLE, unix.STATX_ATTR_APPEND,
	unix.STATX_ATTR_NODUMP, unix.STATX_ATTR_ENCRYPTED, unix.STATX_ATTR_VERITY,
}

// extendedAttr adds what a kernel with the extensions reads from the spare fields.
func (fs *filesystem) extendedAttr(n *node, st *unix.Statx_t) fuse.Attr {
	attr := fs.attr(st)
	if !fs.extended {
		return attr
	}
	if !n.key.share.Root {
		attr.Flags |= fuselink.AttrLive | uint32(fs.numbers.index(n.key.device)%64)<<fuselink.AttrDeviceShift
	}
	if fs.lacksACL(n) {
		attr.Flags |= fuselink.AttrNoACL
	}
	if st.Mask&unix.STATX_BTIME != 0 && n.key.kind != unix.S_IFCHR && n.key.kind != unix.S_IFBLK {
		attr.Flags |= fuselink.AttrBirth
		attr.Rdev, attr.Blksize = uint32(st.Btime.Sec), st.Btime.Nsec
	}
	for i, attribute := range reportedAttributes {
		if st.Attributes&attribute != 0 {
			attr.Flags |= 1 << (fuselink.AttrSetShift + i)
		}
		if st.Attributes_mask&attribute != 0 {
			attr.Flags |= 1 << (fuselink.AttrKnownShift + i)
		}
	}
	if st.Mask&unix.STATX_DIOALIGN != 0 {
		length := func(alignment uint32) uint32 { return uint32(min(bits.Len32(alignment), 15)) }
		attr.Flags |= fuselink.AttrAlignment | length(st.Dio_mem_align)<<fuselink.AttrMemoryShift | length(st.Dio_offset_align)<<fuselink.AttrOffsetShift
	}
	return attr
}
