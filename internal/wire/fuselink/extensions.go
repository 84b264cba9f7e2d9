package fuselink

import (
	"encoding/binary"
	"slices"
)

// Extensions is the INIT flag for everything in this file, which describes what guest/kernel/shares adds to FUSE. The kernel in
// an older snapshot does not offer the flag, and uses no extension.
const Extensions = 1 << 63

// The requests that the extensions add. Every field is a 64-bit number.
const (
	// Barrier is answered by the relay, once the kernel has handled every earlier notice.
	Barrier Opcode = 58
	// Hold asks the server to keep a descriptor of a file that is being opened. The request carries flags. The reply says how
	// many closed files the kernel may keep held, or is 0 for no change.
	Hold Opcode = 59
	// CountHolds carries a signed number, and the nodes whose hold count changes by that number. With request number 0 it gets no
	// reply. Holds are counted so that the order of these requests does not matter.
	CountHolds Opcode = 60
	// Append carries flags and data. The reply carries the bytes written and the file's new size, or zeros if the server has
	// buffered the data to write it together with the next piece.
	Append Opcode = 61
	// Merge carries an offset, a bit for each page that has no twin, and consecutive pages of a mapping. Each page follows its
	// twin, which is a copy from before the page was changed.
	Merge Opcode = 62
	// Watch asks for an Event for each change to a node that the guest did not make.
	Watch Opcode = 63
)

const (
	// HoldWantsData marks a Hold that a read is likely to follow.
	HoldWantsData = 1
	// AppendMore marks an Append that is not the last piece of its write.
	AppendMore = 1
	// PageSize is the guest's page size, on both architectures.
	PageSize = 4096

	// Event is the status of a notice that carries a node, inotify's 32-bit mask and cookie, and a NUL-terminated name.
	Event = 100

	// LockMapping marks a SETLK that acquires or releases the right to map a file for writing.
	LockMapping = 1 << 31
	// XattrClearsSetgid marks a SETXATTR of an ACL by a caller who may not keep the file's setgid bit.
	XattrClearsSetgid = 1 << 30
)

// The bits of fuse_attr.flags. They save the kernel a request for each file's ACL, and a request for each statx.
const (
	// AttrLive marks a file that the host or other guests may also use, so its locks, mappings and appends involve the host.
	AttrLive = 1 << 31
	// AttrNoACL says that the file has no access ACL.
	AttrNoACL = 1 << 30
	// AttrBirth says that rdev and blksize hold the seconds and nanoseconds of the file's birth time.
	AttrBirth = 1 << 29
	// AttrAlignment says that the two alignments for direct I/O are present.
	AttrAlignment = 1 << 28

	// AttrSetShift is the position of six bits of stx_attributes.
	AttrSetShift = 2
	// AttrKnownShift is the position of the same six bits of stx_attributes_mask.
	AttrKnownShift = 8
	// AttrMemoryShift is the position of the memory alignment, given as its length in bits.
	AttrMemoryShift = 14
	// AttrOffsetShift is the position of the offset alignment, given in the same way.
	AttrOffsetShift = 18
	// AttrDeviceShift is the position of six bits that distinguish the host's devices in st_dev.
	AttrDeviceShift = 22
)

// OffersExtensions reports whether an INIT request has the Extensions flag.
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

// NewRequest builds a request that comes from no process. A request whose unique is 0 gets no reply.
func NewRequest(opcode Opcode, unique, node uint64, body []byte) Request {
	r := binary.NativeEndian.AppendUint32(nil, uint32(RequestHeader+len(body)))
	r = binary.NativeEndian.AppendUint32(r, uint32(opcode))
	return slices.Concat(AppendNumbers(r, unique, node, 0, 0), body)
}
