package fuselink

import "encoding/binary"

// Advance is a kind of message from which the guest's relay can answer the kernel without a round trip. The message has the form
// of a notice, with a status that the kernel does not use, and its body starts with a node ID.
//
// The server sends these messages in the order of the events that they describe. It revokes an answer before it sends the reply
// or the notice that invalidates the answer.
type Advance int32

const (
	// Attributes carries the answer to a GETATTR.
	Attributes Advance = 1000 + iota
	// NoCapabilities says that the node lacks CapabilityXattr.
	NoCapabilities
	// Content carries all of a file's data, or a symbolic link's target.
	Content
	// Directory carries every entry of a directory, in order of position. An entry is a number of references to its node, a
	// fuse_entry_out, and a padded fuse_dirent. The relay gives the kernel one reference with each answer, and forgets the unused
	// references. An entry without references must be looked up on the server.
	Directory
	// Revoke withdraws a node's Attributes, NoCapabilities, Content and Absent, and the directory entry that leads to the node.
	Revoke
	// RevokeName withdraws one name of a Directory, because the name may have been created, removed or replaced.
	RevokeName
	// RevokeDirectory withdraws a Directory.
	RevokeDirectory
	// Absent carries a name that a lookup has just found missing from a directory. It replaces the directory's previous Absent. An
	// older relay ignores it.
	Absent
)

const (
	// CapabilityXattr is the attribute that the kernel reads before an exec, a chown and a file's first write.
	CapabilityXattr = "security.capability"

	// EntrySize is the size of fuse_entry_out.
	EntrySize = 128
	// DirentSize is the size of fuse_dirent, without the name.
	DirentSize = 24

	// advanceFlag is the offset of the last byte of fuse_init_in, which the kernel leaves unused.
	advanceFlag = RequestHeader + 63
)

// Append adds one message to buf.
func (a Advance) Append(buf []byte, node uint64, rest []byte) []byte {
	buf = AppendHeader(buf, 8+len(rest), int32(a), 0)
	return append(binary.NativeEndian.AppendUint64(buf, node), rest...)
}

// ParseAdvance reports whether a message from the server is an Advance, and returns its parts.
func ParseAdvance(message []byte) (a Advance, node uint64, rest []byte, ok bool) {
	a = Advance(binary.NativeEndian.Uint32(message[4:]))
	if a < Attributes || len(message) < ReplyHeader+8 {
		return 0, 0, nil, false
	}
	return a, binary.NativeEndian.Uint64(message[ReplyHeader:]), message[ReplyHeader+8:], true
}

// AskForAdvances marks an INIT request. The relay in an older snapshot does not set the mark, and gets no advances.
func (r Request) AskForAdvances() {
	if len(r) > advanceFlag {
		r[advanceFlag] = 1
	}
}

// AsksForAdvances reports whether an INIT request has the mark that AskForAdvances sets.
func (r Request) AsksForAdvances() bool { return len(r) > advanceFlag && r[advanceFlag] == 1 }

// Padded returns the space that a name of this length takes in a fuse_dirent.
func Padded(length int) int { return (length + 7) &^ 7 }
