package treesync

import (
	"errors"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Descriptors is the directory in which this process finds its own descriptors by number. It ends in a slash.
type Descriptors string

// OwnDescriptors suits a process that has /proc.
const OwnDescriptors Descriptors = "/proc/self/fd/"

// Path returns a path that leads to an open file, for the system calls that take no descriptor.
func (d Descriptors) Path(fd int) string { return string(d) + strconv.Itoa(fd) }

// Close closes a descriptor that has no buffered data, unless it is -1.
func Close(fd int) {
	if fd >= 0 {
		_ = unix.Close(fd)
	}
}

// IsGone reports whether an error means that a path no longer leads to the file that it once did.
func IsGone(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ESTALE)
}

// OpenDir opens a directory below top for reading. It follows no symbolic link, and enters no other mount.
func OpenDir(top int, path string) (int, error) {
	how := unix.OpenHow{
		Flags:   unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	}
	if len(path) >= unix.PathMax {
		cut := strings.LastIndexByte(path[:unix.PathMax], '/')
		middle, err := OpenDir(top, path[:max(cut, 0)])
		if err != nil {
			return -1, err
		}
		defer Close(middle)
		return OpenDir(middle, path[cut+1:])
	}
	if path == "" {
		path = "."
	}
	return unix.Openat2(top, path, &how)
}

// Names reads a directory that OpenDir has just opened.
func Names(dir int) (names []string, err error) {
	var buf [8 << 10]byte
	for {
		n, err := unix.Getdents(dir, buf[:])
		if n <= 0 {
			return names, err
		}
		_, _, names = unix.ParseDirent(buf[:n], -1, names)
	}
}

// Opened is a file of any type. It can be read if it is a regular file or a directory.
type Opened struct {
	FD int
	Attr
	Inode, Links uint64
	// Target is the content of a symbolic link.
	Target string
}

// Close closes the file.
func (o *Opened) Close() { Close(o.FD) }

// Open opens a name in a directory, or the directory itself if the name is ".". It does not follow a symbolic link.
func (d Descriptors) Open(dir int, name string) (*Opened, error) {
	var st unix.Stat_t
	if err := unix.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return nil, err
	}
	kind, flags := st.Mode&unix.S_IFMT, unix.O_PATH
	if kind == unix.S_IFREG || kind == unix.S_IFDIR {
		flags = unix.O_RDONLY | unix.O_NONBLOCK | unix.O_NOATIME
	}
	fd, err := unix.Openat(dir, name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	o := &Opened{FD: fd}
	if err = d.Describe(o); err == nil && !o.Is(kind) {
		err = unix.ESTALE
	}
	if err != nil {
		o.Close()
		return nil, err
	}
	return o, nil
}

// Describe fills in an open file's fields from its descriptor.
func (d Descriptors) Describe(o *Opened) (err error) {
	var st unix.Stat_t
	if err := unix.Fstat(o.FD, &st); err != nil {
		return err
	}
	o.Attr = Attr{Mode: st.Mode, UID: st.Uid, GID: st.Gid, Modified: st.Mtim, Changed: st.Ctim.Nano()}
	o.Inode, o.Links = st.Ino, uint64(st.Nlink) //nolint:unconvert // It is narrower on arm64.
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFLNK:
		target := make([]byte, unix.PathMax)
		n, err := unix.Readlinkat(o.FD, "", target)
		o.Target = string(target[:max(n, 0)])
		o.Size = int64(len(o.Target))
		return err
	case unix.S_IFREG:
		o.Size = st.Size
		fallthrough
	case unix.S_IFDIR:
		o.Xattrs, err = readXattrs(func(to []byte) (int, error) { return unix.Flistxattr(o.FD, to) },
			func(name string, to []byte) (int, error) { return unix.Fgetxattr(o.FD, name, to) })
	case unix.S_IFIFO, unix.S_IFSOCK:
		o.Xattrs, err = d.xattrsByPath(o.FD)
	}
	return err
}

func (d Descriptors) xattrsByPath(fd int) ([]Xattr, error) {
	return readXattrs(func(to []byte) (int, error) { return unix.Listxattr(d.Path(fd), to) },
		func(name string, to []byte) (int, error) { return unix.Getxattr(d.Path(fd), name, to) })
}

func readXattrs(list func([]byte) (int, error), get func(string, []byte) (int, error)) (all []Xattr, err error) {
	names, err := readSized(list)
	if len(names) == 0 {
		return nil, ignore(err, unix.ENOTSUP)
	}
	for name := range strings.SplitSeq(string(names), "\x00") {
		if !isExchanged(name) {
			continue
		}
		value, err := readSized(func(to []byte) (int, error) { return get(name, to) })
		if err == nil {
			all = append(all, Xattr{name, value})
		} else if err != unix.ENODATA {
			return nil, err
		}
	}
	slices.SortFunc(all, func(a, b Xattr) int { return strings.Compare(a.Name, b.Name) })
	return all, nil
}

// readSized makes a call that returns the size that it needs when it is given no buffer.
func readSized(call func([]byte) (int, error)) ([]byte, error) {
	for {
		size, err := call(nil)
		if size <= 0 {
			return nil, err
		}
		value := make([]byte, size)
		if size, err = call(value); err != unix.ERANGE {
			return value[:max(size, 0)], err
		}
	}
}

func ignore(err, expected error) error {
	if errors.Is(err, expected) {
		return nil
	}
	return err
}
