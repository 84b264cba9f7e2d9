package fileserver

import (
	"cmp"
	"io"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// maxCopy keeps a single copy request short. The guest sends another request for the rest.
const maxCopy = 64 << 20

// Open returns ENOSYS, so that the guest's kernel stops sending OPEN requests. The library does the same for OPENDIR.
func (fs *filesystem) Open(<-chan struct{}, *fuse.OpenIn, *fuse.OpenOut) fuse.Status {
	return fuse.ENOSYS
}

// Flush returns ENOSYS too, because every write has reached the host by the time it is answered.
func (fs *filesystem) Flush(<-chan struct{}, *fuse.FlushIn) fuse.Status { return fuse.ENOSYS }

func (fs *filesystem) Create(_ <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	out.OpenFlags = fuse.FOPEN_KEEP_CACHE
	mode := unix.S_IFREG | fs.applyUmask(in.NodeId, in.Mode&0o7777, in.Umask)
	status := fs.add(&in.InHeader, name, mode, &out.EntryOut, func(dirFD int) error {
		fd, err := openAt(dirFD, name, unix.O_CREAT|unix.O_EXCL|unix.O_RDONLY, mode&^unix.S_IFMT)
		if err == nil {
			closeFD(fd)
		}
		return err
	})
	if status == fuse.Status(unix.EEXIST) && in.Flags&unix.O_EXCL == 0 {
		return fuse.Status(unix.ESTALE) // The guest repeats the lookup, and checks its permission to open the existing file.
	}
	if status.Ok() && fs.extended {
		fs.holdOpen(out.NodeId, nil) // This fails only if the host has already removed the file.
	}
	return status
}

func (fs *filesystem) Tmpfile(_ <-chan struct{}, in *fuse.CreateIn, out *fuse.CreateOut) fuse.Status {
	mode := fs.applyUmask(in.NodeId, in.Mode&0o7777, in.Umask)
	return fs.withEntry(in.NodeId, "tmpfile", func(dir *node, dirFD int) error {
		from := dir.key.share
		if err := from.checkMode(mode); err != nil {
			return err
		}
		if err := fs.checkChange("create", dir, dirFD); err != nil {
			return err
		}
		if fs.orphans >= fs.limits.descriptors || len(fs.byID) >= fs.limits.nodes {
			return unix.ENFILE
		}
		fd, err := fs.openTmpfile(dirFD, in.Owner, mode)
		if err != nil {
			return err
		}
		st, err := statFD(fd)
		if err != nil {
			closeFD(fd)
			return err
		}
		n := fs.newNode(from.keyOf(st))
		fs.cache(n, fd)
		fs.orphan(n)
		fs.fillEntry(n, st, 0, &out.EntryOut)
		out.Nlink = 1 // The guest's kernel subtracts one.
		return nil
	})
}

// openTmpfile creates an unnamed regular file in a directory, and returns an O_PATH descriptor of it.
func (fs *filesystem) openTmpfile(dirFD int, owner fuse.Owner, mode uint32) (int, error) {
	var writer int
	if err := createAs(owner, mode, func() (err error) {
		writer, err = openAt(dirFD, ".", unix.O_TMPFILE|unix.O_WRONLY, mode)
		return err
	}); err != nil {
		return -1, err
	}
	defer closeFD(writer)
	return fs.reopen(writer, unix.O_PATH)
}

// withData opens a regular file for one call, which runs without the lock. The file is closed afterwards, because the host cannot
// execute a program that is open for writing.
func (fs *filesystem) withData(id uint64, access int, call func(fd int) error) fuse.Status {
	var n *node
	var fd int
	writing := access&unix.O_ACCMODE != unix.O_RDONLY
	if status := fs.with(id, func(found *node) (err error) {
		n = found
		if n.key.kind != unix.S_IFREG {
			return unix.EINVAL
		}
		if err := fs.prepareOpen(n, access); err != nil {
			return err
		}
		if fd, err = unix.FcntlInt(uintptr(n.fd), unix.F_DUPFD_CLOEXEC, 0); err == nil && writing {
			n.writing++
		}
		return err
	}); !status.Ok() {
		return status
	}
	defer closeFD(fd)
	if writing {
		defer func() {
			fs.mu.Lock()
			defer fs.unlock()
			n.writing--
			if fs.byID[id] == n {
				_, _ = fs.noteGuestChange(n, fd) // If this fails, the guest only loses its cache of the file.
			}
		}()
	}
	return toStatus(fs.withOpenFile(fd, access, call))
}

// prepareOpen gives n a descriptor, and checks that the guest may open the file with this access.
func (fs *filesystem) prepareOpen(n *node, access int) error {
	if err := fs.keepDescriptor(n); err != nil {
		return err
	}
	if access&unix.O_ACCMODE != unix.O_RDONLY {
		return fs.checkChange("write", n, n.fd)
	}
	return fs.checkVisible("read", n, n.fd)
}

// withOpenFile reopens an O_PATH descriptor with the given access, for the length of one call.
func (fs *filesystem) withOpenFile(pathFD, access int, call func(fd int) error) error {
	fd, err := fs.reopen(pathFD, access)
	// Another process holds a lease and has been told to release it. Another guest's server takes leases briefly.
	for tries := 0; err == unix.EWOULDBLOCK && tries < 100; tries++ {
		time.Sleep(10 * time.Millisecond)
		fd, err = fs.reopen(pathFD, access)
	}
	if err != nil {
		return err
	}
	return cmp.Or(call(fd), unix.Close(fd)) // A network filesystem may report a failed write only at the close.
}

func (fs *filesystem) Read(_ <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	total := 0
	status := fs.withData(in.NodeId, unix.O_RDONLY, func(fd int) error {
		// The guest treats a short read as the end of the file.
		for total < len(buf) {
			n, err := unix.Pread(fd, buf[total:], int64(in.Offset)+int64(total))
			if err != nil || n == 0 {
				return err
			}
			total += n
		}
		return nil
	})
	if !status.Ok() {
		return nil, status
	}
	return fuse.ReadResultData(buf[:total]), fuse.OK
}

func (fs *filesystem) Write(_ <-chan struct{}, in *fuse.WriteIn, data []byte) (written uint32, status fuse.Status) {
	flags := 0
	// The guest's offset is out of date if the host also appends to the file.
	if in.Flags&unix.O_APPEND != 0 && in.WriteFlags&fuse.WRITE_CACHE == 0 && !fs.getsWholeAppends(in.NodeId) {
		flags = unix.RWF_APPEND
	}
	if int64(in.Offset) < 0 {
		return 0, fuse.EINVAL
	}
	status = fs.withData(in.NodeId, unix.O_WRONLY, func(fd int) error {
		n, err := unix.Pwritev2(fd, [][]byte{data}, int64(in.Offset), flags)
		written = uint32(max(n, 0))
		return err
	})
	return written, status
}

func (fs *filesystem) Fallocate(_ <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	return fs.withData(in.NodeId, unix.O_WRONLY, func(fd int) error {
		return unix.Fallocate(fd, in.Mode, int64(in.Offset), int64(in.Length))
	})
}

func (fs *filesystem) Lseek(_ <-chan struct{}, in *fuse.LseekIn, out *fuse.LseekOut) fuse.Status {
	return fs.withData(in.NodeId, unix.O_RDONLY, func(fd int) error {
		offset, err := unix.Seek(fd, int64(in.Offset), int(in.Whence))
		out.Offset = uint64(offset)
		return err
	})
}

func (fs *filesystem) CopyFileRange(_ <-chan struct{}, in *fuse.CopyFileRangeIn) (written uint32, status fuse.Status) {
	status = fs.withData(in.NodeId, unix.O_RDONLY, func(from int) error {
		if status := fs.withData(in.NodeIdOut, unix.O_WRONLY, func(to int) error {
			fromOffset, toOffset := int64(in.OffIn), int64(in.OffOut)
			n, err := unix.CopyFileRange(from, &fromOffset, to, &toOffset, int(min(in.Len, maxCopy)), 0)
			written = uint32(max(n, 0))
			return err
		}); !status.Ok() {
			return unix.Errno(status)
		}
		return nil
	})
	return written, status
}

func syncer(in *fuse.FsyncIn) func(fd int) error {
	const dataOnly = 1
	if in.FsyncFlags&dataOnly != 0 {
		return unix.Fdatasync
	}
	return unix.Fsync
}

func (fs *filesystem) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return fs.withData(in.NodeId, unix.O_RDONLY, syncer(in))
}

func (fs *filesystem) FsyncDir(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	var fd int
	if status := fs.withFD(in.NodeId, func(_ *node, pathFD int) (err error) {
		fd, err = fs.reopen(pathFD, unix.O_RDONLY|unix.O_DIRECTORY)
		return err
	}); !status.Ok() {
		return status
	}
	defer closeFD(fd)
	return toStatus(syncer(in)(fd))
}

// maxPendingAppends bounds the bytes that are buffered for unfinished appends, across all files.
const maxPendingAppends = 8 << 20

// appendWhole buffers the pieces of one write and appends them in one call, so that no other writer comes between them.
func (fs *filesystem) appendWhole(id uint64, body []byte) ([]uint64, fuse.Status) {
	if len(body) < 8 {
		return nil, fuse.EINVAL
	}
	data, buffered := body[8:], false
	var earlier []byte
	defer func() { // The buffered pieces count against the limit until they are written.
		fs.mu.Lock()
		defer fs.mu.Unlock()
		fs.pendingBytes -= len(earlier)
	}()
	if status := fs.with(id, func(n *node) error {
		buffered = firstNumber(body)&fuselink.AppendMore != 0 && fs.pendingBytes+len(data) <= maxPendingAppends
		if buffered {
			n.pendingAppend, fs.pendingBytes = append(n.pendingAppend, data...), fs.pendingBytes+len(data)
		} else {
			earlier, n.pendingAppend = n.pendingAppend, nil
		}
		return nil
	}); !status.Ok() || buffered {
		return []uint64{0, 0}, status
	}
	var written int
	var end int64
	status := fs.withData(id, unix.O_WRONLY|unix.O_APPEND, func(fd int) (err error) {
		if written, err = unix.Pwritev2(fd, [][]byte{earlier, data}, -1, 0); err == nil {
			end, err = unix.Seek(fd, 0, io.SeekCurrent)
		}
		return err
	})
	return []uint64{uint64(written), uint64(end)}, status
}

// getsWholeAppends reports whether the guest sends a node's appends to appendWhole. A WRITE then always uses its offset.
func (fs *filesystem) getsWholeAppends(id uint64) (whole bool) {
	fs.with(id, func(n *node) error {
		whole = fs.extended && !n.key.share.Root
		return nil
	})
	return whole
}
