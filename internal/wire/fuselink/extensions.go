package fuselink

import (
	"encoding/binary"
	"slices"
)

// This file is the server's side of what guest/kernel/shares adds to FUSE. A kernel from an older snapshot does not offer
// Extensions in its INIT, and uses none of it.

// Extensions is the INIT flag for all that follows.
const Extensions = 1 << 63

// Requests beyond the kernel's own. Every field is a 64-bit number.
const (
	// Barrier ends at the relay, which answers once the kernel has handled every notice that came before it.
	Barrier Opcode = 58
	// Hold asks the server to keep a descriptor of a file that is being opened. It has flags, and the reply has how many
	// closed files the kernel may leave held, or 0 for no change.
	Hold Opcode = 59
	// CountHolds has a signed change, and the nodes whose number of holds changes by that. With request number 0 it gets
	// no reply. Holds are counted so that the order of these requests does not matter.
	CountHolds Opcode = 60
	// Append has flags and data. The reply has the bytes written and the file's new end, or zeros if the server has kept
	// the data to write it together with the next piece.
	Append Opcode = 61
	// Merge has an offset, a bit for each page that has no twin, and consecutive pages of a mapping. Each page follows
	// its twin, a copy from before it was changed.
	Merge Opcode = 62
	// Watch asks for an Event for each change that others make to a node.
	Watch Opcode = 63
)

const (
	// HoldWantsData marks a Hold that a read is likely to follow.
	HoldWantsData = 1
	// AppendMore marks an Append that is not the last piece of its write.
	AppendMore = 1
	// PageSize is the guest's, on both architectures.
	PageSize = 4096

	// Event is the status of a notice that has a node, inotify's 32-bit mask and cookie, and a name that ends with NUL.
	Event = 100

	// LockMapping marks a SETLK that takes or ends the right to map a file for writing.
	LockMapping = 1 << 31
	// XattrClearsSetgid marks a SETXATTR of an access list by a caller who may not keep the file's setgid bit.
	XattrClearsSetgid = 1 << 30
)

// What fuse_attr.flags holds. It spares the kernel a request for each file's access list, and one for each statx.
const (
	// AttrLive marks a file that others may use too, so that its locks, mappings and appends involve the host.
	AttrLive = 1 << 31
	// AttrNoACL says that the file has no access list.
	AttrNoACL = 1 << 30
	// AttrBirth says that rdev and blksize hold the seconds and nanoseconds of the file's birth.
	AttrBirth = 1 << 29
	// AttrAlignment says that the two alignments for direct I/O are there.
	AttrAlignment = 1 << 28

	// AttrSetShift places six bits of statx's attributes.
	AttrSetShift = 2
	// AttrKnownShift places the mask of those.
	AttrKnownShift = 8
	// AttrMemoryShift places the alignment of memory, as its length in bits.
	AttrMemoryShift = 14
	// AttrOffsetShift places the alignment of offsets in the same way.
	AttrOffsetShift = 18
	// AttrDeviceShift places six bits that tell the host's devices apart, for st_dev.
	AttrDeviceShift = 22
)

// OffersExtensions reads an INIT.
func (r Request) OffersExtensions() bool {
	const upperFlags = RequestHeader + 16
	return len(r) >= upperFlags+4 && binary.NativeEndian.Uint32(r[upperFlags:])&(Extensions>>32) != 0
}

// AppendNumbers adds 64-bit fields to a message.
func AppendNumbers(buf []byte, numbers ...uint64) []byte {
	for _, number := range numbers {
		buf = binary.NativeEndian.AppendUint64(buf, number)
	}
	return buf
}

// NewRequest makes a request that has no caller. Number 0 is for one that gets no reply.
func NewRequest(opcode Opcode, unique, node uint64, body []byte) Request {
	r := binary.NativeEndian.AppendUint32(nil, uint32(RequestHeader+len(body)))
	r = binary.NativeEndian.AppendUint32(r, uint32(opcode))
	return slices.Concat(AppendNumbers(r, unique, node, 0, 0), body)
}
