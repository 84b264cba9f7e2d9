// Package treesync is the protocol that keeps a directory tree on the guest's disk in step with its copy on the host. Both sides
// use its Sender to describe their files, and its Receiver to apply the other side's changes.
//
// The guest starts every exchange, and the two sides take turns:
//
//	guest: Begin, any changes or listings, Commit
//	host:  any Want and WantList, the host's own changes if the Commit has the flag Pull, and Ack
//	guest: Ack, if it has pulled
//
// Outside its turn the host sends only Pending. See docs/write-back.md.
package treesync

import (
	"bytes"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Op is the kind of a message. The numbers are stored in snapshots of running guests, so they never change.
type Op uint8

// The messages that frame an exchange.
const (
	// Begin chooses the tree that is named in Target.
	Begin Op = iota + 1
	// Commit ends the guest's turn.
	Commit
	// Ack ends a turn that has applied changes. Target says why some of them failed, or is empty.
	Ack
	// Pending tells the guest that the host has changes to the tree that is named in Target.
	Pending
)

// The changes. Each replaces whatever is at Path, except as noted.
const (
	// Dir makes a directory. It keeps an existing directory unless it has the flag Fresh.
	Dir Op = iota + 16
	// File starts a regular file of Attr.Size bytes with Data. Unless it has the flag Last, Data and Hole messages follow until End.
	File
	// Data is a part of the file at Offset. A part that no message covers is a hole or, in a Patch, unchanged.
	Data
	// Hole zeroes Attr.Size bytes at Offset.
	Hole
	End
	// Node makes a FIFO, a socket, or a symbolic link to Target.
	Node
	// Link makes a hard link to the file at the path Target.
	Link
	// Rename moves the directory at the path Target.
	Rename
	Remove
	// Attrs changes the attributes of an existing file of the same type.
	Attrs
)

// The messages with which the two sides compare their trees.
const (
	// List describes the directory at Path. An Entry for each of its names follows, and then EndList.
	List Op = iota + 32
	// Entry has a name in Path.
	Entry
	EndList
	// Want asks for everything at Path, and WantList for a listing of Path.
	Want
	WantList
)

// Flags qualify a message.
type Flags uint16

// The flags, which are stored like the ops.
const (
	// Repair, on Begin, says that changes have been lost, so the guest's files are right wherever the listings differ.
	Repair Flags = 1 << iota
	// Pull, on Commit, asks for the host's changes.
	Pull
	// Fresh, on Dir, discards the content of an existing directory. On Begin, it says that the guest's tree is new.
	Fresh
	// Last, on File, says that Data is the whole content.
	Last
	// Patch, on File, starts from the content that Path has.
	Patch
	// Abort, on End, discards the file. On EndList, it discards the listing.
	Abort
	// Lower, on Entry, says that the file is the image's, unchanged. The entry has no Attr.
	Lower
	// Removed, on Entry, says that the image's file has been removed.
	Removed
)

// Message is one message in either direction. Paths are relative to the top of the tree, which is the empty path.
type Message struct {
	Op           Op
	Flags        Flags
	Path, Target string
	Attr         Attr
	Offset       int64
	Data         []byte
}

// Has reports whether the message has a flag.
func (m *Message) Has(flag Flags) bool { return m.Flags&flag != 0 }

// Attr describes a file.
type Attr struct {
	// Mode includes the file's type.
	Mode, UID, GID uint32
	Size           int64
	Modified       unix.Timespec
	// Changed is the ctime in nanoseconds, which is compared but never applied.
	Changed int64
	// Xattrs are sorted by name.
	Xattrs []Xattr
}

// Xattr is an extended attribute.
type Xattr struct {
	Name  string
	Value []byte
}

// Is reports whether the file has a type, such as unix.S_IFDIR.
func (a Attr) Is(kind uint32) bool { return a.Mode&unix.S_IFMT == kind }

// IsDevice reports whether the file is a device node, which the two sides never exchange.
func (a Attr) IsDevice() bool { return a.Is(unix.S_IFCHR) || a.Is(unix.S_IFBLK) }

// Equal reports whether two files are the same, as far as their attributes tell.
func (a Attr) Equal(b Attr) bool {
	return a.Mode == b.Mode && a.UID == b.UID && a.GID == b.GID && a.Size == b.Size && a.Modified == b.Modified &&
		slices.EqualFunc(a.Xattrs, b.Xattrs, func(x, y Xattr) bool { return x.Name == y.Name && bytes.Equal(x.Value, y.Value) })
}

// Unprivileged returns the attributes without the set-ID bits and capabilities that would give a program more rights.
func (a Attr) Unprivileged() Attr {
	if !a.Is(unix.S_IFDIR) {
		a.Mode &^= unix.S_ISUID | unix.S_ISGID
	}
	a.Xattrs = slices.DeleteFunc(slices.Clone(a.Xattrs), func(x Xattr) bool { return x.Name == capabilityXattr })
	return a
}

const capabilityXattr = "security.capability"

// isExchanged excludes the labels and the overlay attributes that belong to one side's kernel.
func isExchanged(xattr string) bool {
	return strings.HasPrefix(xattr, "user.") || strings.HasPrefix(xattr, "system.posix_acl_") || xattr == capabilityXattr
}

// Join returns the path of a name in a directory.
func Join(dir, name string) string {
	if dir == "" {
		return name
	}
	return dir + "/" + name
}

// Split undoes Join.
func Split(path string) (dir, name string) {
	slash := strings.LastIndexByte(path, '/')
	return path[:max(slash, 0)], path[slash+1:]
}

// IsBelow reports whether path is dir or is inside dir.
func IsBelow(path, dir string) bool {
	rest, ok := strings.CutPrefix(path, dir)
	return ok && (dir == "" || rest == "" || rest[0] == '/')
}
