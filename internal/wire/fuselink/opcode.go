package fuselink

import "strconv"

// Opcode is a kind of request.
type Opcode uint32

// Those that a guest's kernel sends.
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
