// Package fuselink defines the messages on wire.FilesChannel: the kernel's FUSE messages, each starting with its length, and
// agentvm's additions to them. It is separate from package wire so that the file server does not link ttrpc.
package fuselink

import (
	"encoding/binary"
	"fmt"
	"io"
	"strconv"
)

const (
	// MaxIO is the most data in one read or write.
	MaxIO = 256 << 10
	// MaxMessage leaves room for the headers.
	MaxMessage = MaxIO + 4096

	// RequestHeader is the size of fuse_in_header: a length, an opcode, the request's number, a node and the caller.
	RequestHeader = 40
	// ReplyHeader is the size of fuse_out_header: a length, a status, and the request's number, which is 0 in a notice.
	ReplyHeader = 16
)

// ReadMessage reads one message into buf. A message shorter than least or longer than buf is an error.
func ReadMessage(r io.Reader, buf []byte, least int) ([]byte, error) {
	if _, err := io.ReadFull(r, buf[:4]); err != nil {
		return nil, err
	}
	size := int(binary.NativeEndian.Uint32(buf))
	if size < least || size > len(buf) {
		return nil, fmt.Errorf("a FUSE message claims to have %d bytes", size)
	}
	_, err := io.ReadFull(r, buf[4:size])
	return buf[:size], err
}

// AppendHeader starts a message to the guest, whose body will have size bytes.
func AppendHeader(buf []byte, size int, status int32, unique uint64) []byte {
	buf = binary.NativeEndian.AppendUint32(buf, uint32(ReplyHeader+size))
	buf = binary.NativeEndian.AppendUint32(buf, uint32(status))
	return binary.NativeEndian.AppendUint64(buf, unique)
}

// Request is a message from the guest's kernel, of at least RequestHeader bytes.
type Request []byte

// Opcode returns the kind of request.
func (r Request) Opcode() Opcode { return Opcode(binary.NativeEndian.Uint32(r[4:])) }

// Unique returns the request's number, which its reply must repeat.
func (r Request) Unique() uint64 { return binary.NativeEndian.Uint64(r[8:]) }

// Node returns the ID of the node that the request acts on.
func (r Request) Node() uint64 { return binary.NativeEndian.Uint64(r[16:]) }

// Body returns the bytes after the header.
func (r Request) Body() []byte { return r[RequestHeader:] }

// Opcode is a kind of request.
type Opcode uint32

// The standard requests that a guest's kernel sends.
const (
	Lookup        Opcode = 1
	Forget        Opcode = 2
	GetAttr       Opcode = 3
	SetAttr       Opcode = 4
	Readlink      Opcode = 5
	Symlink       Opcode = 6
	Mknod         Opcode = 8
	Mkdir         Opcode = 9
	Unlink        Opcode = 10
	Rmdir         Opcode = 11
	Rename        Opcode = 12
	Link          Opcode = 13
	Open          Opcode = 14
	Read          Opcode = 15
	Write         Opcode = 16
	StatFS        Opcode = 17
	Release       Opcode = 18
	Fsync         Opcode = 20
	SetXattr      Opcode = 21
	GetXattr      Opcode = 22
	ListXattr     Opcode = 23
	RemoveXattr   Opcode = 24
	Flush         Opcode = 25
	Init          Opcode = 26
	OpenDir       Opcode = 27
	ReadDir       Opcode = 28
	ReleaseDir    Opcode = 29
	FsyncDir      Opcode = 30
	GetLock       Opcode = 31
	SetLock       Opcode = 32
	Access        Opcode = 34
	Create        Opcode = 35
	Interrupt     Opcode = 36
	Ioctl         Opcode = 39
	Poll          Opcode = 40
	BatchForget   Opcode = 42
	Fallocate     Opcode = 43
	ReadDirPlus   Opcode = 44
	Rename2       Opcode = 45
	Lseek         Opcode = 46
	CopyFileRange Opcode = 47
	SyncFS        Opcode = 50
	Tmpfile       Opcode = 51
	Statx         Opcode = 52
)

var opcodeNames = [...]string{
	Lookup: "LOOKUP", Forget: "FORGET", GetAttr: "GETATTR", SetAttr: "SETATTR", Readlink: "READLINK",
	Symlink: "SYMLINK", Mknod: "MKNOD", Mkdir: "MKDIR", Unlink: "UNLINK", Rmdir: "RMDIR",
	Rename: "RENAME", Link: "LINK", Open: "OPEN", Read: "READ", Write: "WRITE",
	StatFS: "STATFS", Release: "RELEASE", Fsync: "FSYNC", SetXattr: "SETXATTR", GetXattr: "GETXATTR",
	ListXattr: "LISTXATTR", RemoveXattr: "REMOVEXATTR", Flush: "FLUSH", Init: "INIT", OpenDir: "OPENDIR",
	ReadDir: "READDIR", ReleaseDir: "RELEASEDIR", FsyncDir: "FSYNCDIR", Access: "ACCESS", Create: "CREATE",
	Interrupt: "INTERRUPT", Ioctl: "IOCTL", Poll: "POLL", BatchForget: "BATCH_FORGET", Fallocate: "FALLOCATE",
	ReadDirPlus: "READDIRPLUS", Rename2: "RENAME2", Lseek: "LSEEK", CopyFileRange: "COPY_FILE_RANGE", SyncFS: "SYNCFS",
	Tmpfile: "TMPFILE", Statx: "STATX", GetLock: "GETLK", SetLock: "SETLK",
	Barrier: "BARRIER", Hold: "HOLD", CountHolds: "COUNT_HOLDS", Append: "APPEND", Merge: "MERGE", Watch: "WATCH",
}

func (o Opcode) String() string {
	if o < Opcode(len(opcodeNames)) && opcodeNames[o] != "" {
		return opcodeNames[o]
	}
	return "OPCODE_" + strconv.Itoa(int(o))
}
