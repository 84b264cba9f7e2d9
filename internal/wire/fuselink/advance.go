package fuselink

import "encoding/binary"

// Advance is a message that ends at the guest's relay, which answers the kernel from it without a round trip. It has the
// form of a notice, with a status beyond the kernel's, and its body starts with a node.
//
// The server sends these in the order of the events that they describe, and revokes an answer before it sends the reply
// or the notice that outdates it.
type Advance int32

const (
	// Attributes has the answer to a GETATTR.
	Attributes Advance = 1000 + iota
	// NoCapabilities says that the node lacks CapabilityXattr.
	NoCapabilities
	// Content has all of a file's data, or a link's target.
	Content
	// Directory has every name in a directory, in the order of their positions. Each is a number of references to its
	// node, a fuse_entry_out, and a padded fuse_dirent. The relay hands the kernel one reference with each answer, and
	// forgets those that it does not use. With none, the name has to be looked up.
	Directory
	// Revoke withdraws the first three, and the entry that leads to the node.
	Revoke
	// RevokeName has a name in a Directory that may have come, gone or changed.
	RevokeName
	// RevokeDirectory withdraws a Directory.
	RevokeDirectory
)

const (
	// CapabilityXattr is what the kernel asks for before an exec, a chown and a file's first write.
	CapabilityXattr = "security.capability"

	// EntrySize is that of fuse_entry_out.
	EntrySize = 128
	// DirentSize is that of fuse_dirent, without its name.
	DirentSize = 24

	// advanceFlag is the last byte of fuse_init_in, which the kernel leaves unused.
	advanceFlag = RequestHeader + 63
)

// Append adds one message to buf.
func (a Advance) Append(buf []byte, node uint64, rest []byte) []byte {
	buf = AppendHeader(buf, 8+len(rest), int32(a), 0)
	return append(binary.NativeEndian.AppendUint64(buf, node), rest...)
}

// ParseAdvance reports whether a message from the server is one, and returns its parts.
func ParseAdvance(message []byte) (a Advance, node uint64, rest []byte, ok bool) {
	a = Advance(binary.NativeEndian.Uint32(message[4:]))
	if a < Attributes || len(message) < ReplyHeader+8 {
		return 0, 0, nil, false
	}
	return a, binary.NativeEndian.Uint64(message[ReplyHeader:]), message[ReplyHeader+8:], true
}

// AskForAdvances marks an INIT. The relay in an older snapshot does not, and gets none.
func (r Request) AskForAdvances() {
	if len(r) > advanceFlag {
		r[advanceFlag] = 1
	}
}

// AsksForAdvances reads that mark.
func (r Request) AsksForAdvances() bool { return len(r) > advanceFlag && r[advanceFlag] == 1 }

// Padded is the room that a name takes in a fuse_dirent.
func Padded(length int) int { return (length + 7) &^ 7 }
