package fileserver

import (
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// maxCopy keeps one request short. The guest asks again for the rest.
const maxCopy = 64 << 20

// Open tells the guest, once, that it need not ask.
func (fs *filesystem) Open(<-chan struct{}, *fuse.OpenIn, *fuse.OpenOut) fuse.Status {
	return fuse.ENOSYS
}

// Flush tells the guest the same: each write has reached the host by the time it is answered.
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
		return fuse.Status(unix.ESTALE) // The guest looks again, and checks its permission to open what is there.
	}
	if status.Ok() && fs.extended {
		fs.holdOpen(out.NodeId, nil) // The file is gone only if the host has already removed it.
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
		if err := fs.mayChange("create", dir, dirFD); err != nil {
			return err
		}
		if fs.orphans >= fs.limits.descriptors || len(fs.byID) >= fs.limits.nodes {
			return unix.ENFILE
		}
		var writer int
		if err := createAs(in.Owner, mode, func() (err error) {
			writer, err = openAt(dirFD, ".", unix.O_TMPFILE|unix.O_WRONLY, mode)
			return err
		}); err != nil {
			return err
		}
		defer closeFD(writer)
		st, err := statFD(writer)
		if err != nil {
			return err
		}
		fd, err := fs.reopen(writer, unix.O_PATH)
		if err != nil {
			return err
		}
		n := fs.newNode(from.identify(st))
		fs.cache(n, fd)
		fs.orphan(n)
		fs.introduce(n, st, 0, &out.EntryOut)
		out.Nlink = 1 // The guest's kernel takes one off.
		return nil
	})
}

// withData opens a regular file for one call, which runs without the lock. Keeping it open for writing would stop
// the host from running a program that the guest has built.
func (fs *filesystem) withData(id uint64, access int, call func(fd int) error) fuse.Status {
	var n *node
	var fd int
	writing := access&unix.O_ACCMODE != unix.O_RDONLY
	if status := fs.with(id, func(found *node) (err error) {
		if n = found; n.key.kind != unix.S_IFREG {
			return unix.EINVAL
		}
		if err := fs.admit(n, access); err != nil {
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
				_, _ = fs.changed(n, fd) // At worst the echo costs the guest its cache.
			}
		}()
	}
	return toStatus(fs.opened(fd, access, call))
}

// admit comes before a file is opened. It leaves the node with a descriptor.
func (fs *filesystem) admit(n *node, access int) error {
	if err := fs.keep(n); err != nil {
		return err
	}
	return fs.mayAccess(n, access&unix.O_ACCMODE != unix.O_RDONLY)
}

func (fs *filesystem) opened(pathFD, access int, call func(fd int) error) error {
	fd, err := fs.reopen(pathFD, access)
	// Somebody has a lease on the file, and has now been told to give it up. Another guest's server takes one for a moment.
	for tries := 0; err == unix.EWOULDBLOCK && tries < 100; tries++ {
		time.Sleep(10 * time.Millisecond)
		fd, err = fs.reopen(pathFD, access)
	}
	if err != nil {
		return err
	}
	err = call(fd)
	// A network filesystem may report a failed write only now.
	if closeErr := unix.Close(fd); err == nil {
		return closeErr
	}
	return err
}

func (fs *filesystem) Read(_ <-chan struct{}, in *fuse.ReadIn, buf []byte) (fuse.ReadResult, fuse.Status) {
	total := 0
	status := fs.withData(in.NodeId, unix.O_RDONLY, func(fd int) error {
		// The guest takes a short read for the end of the file.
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
	// The guest's idea of the end is out of date if the host appends too.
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
