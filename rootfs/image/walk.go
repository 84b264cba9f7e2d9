package image

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

const (
	maxDepth = 1024
	// maxMemory bounds the in-memory tree, at about two million files. entryCost is one file's size without name and xattrs.
	maxMemory = 512 << 20
	entryCost = 240
)

// node is an inode. Hard links share one.
type node struct {
	mode, uid, gid uint32
	links          uint32
	rdev           uint64
	size           int64
	mtime          unix.Timespec
	xattrs         []xattr // sorted
	target         string  // of a symlink
	entries        []entry // of a directory, sorted
	sum            [sha256.Size]byte

	block uint32 // first block of the content
	nid   uint64 // EROFS inode number
}

type entry struct {
	name string
	*node
}

func (n *node) is(kind uint32) bool { return n.mode&unix.S_IFMT == kind }

// walker reads a tree that may be hostile. It takes an O_PATH descriptor of each file, and reopens it only after checking that it
// is a directory or a regular file. So it never follows a symlink or opens a device, even if the tree changes.
type walker struct {
	ctx       context.Context
	content   func(*node, io.Reader) error // gets each regular file once
	omit      string                       // a name to leave out of the top directory
	userXattr bool                         // overlayfs keeps its markers in user.overlay.*

	linked map[[2]uint64]*node
	memory int
	buffer []byte
}

// merged reads layers as a complete root filesystem, with whiteouts applied.
func (w *walker) merged(layers, features []string, scratch string) (*node, error) {
	fd, err := merge(layers, features, scratch)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd) //nolint:errcheck // It was only read.
	return w.top([]int{fd}, false)
}

// stacked combines layers into one layer, and keeps their whiteouts and opaque markers for the layers that will lie below.
func (w *walker) stacked(layers []string) (*node, error) {
	var fds []int
	defer func() { closeAll(fds) }()
	for _, dir := range layers {
		fd, err := openDir(dir)
		if err != nil {
			return nil, err
		}
		fds = append(fds, fd)
	}
	return w.top(fds, true)
}

func (w *walker) top(dirs []int, raw bool) (*node, error) {
	w.linked, w.buffer = map[[2]uint64]*node{}, make([]byte, maxXattrBytes)
	return w.read(dirs, ".", position{raw: raw})
}

// position is the walker's location in a tree.
type position struct {
	path   string
	depth  int
	raw    bool // the directories are unmerged layers, which contain overlayfs markers
	opaque bool // lower layers are hidden here
}

// read returns the subtree called name in a stack of directories, or nil if there is none.
func (w *walker) read(parents []int, name string, at position) (*node, error) {
	n, dirs, err := w.lookup(parents, name, &at)
	defer closeAll(dirs)
	var names []string
	if err == nil {
		names, err = w.list(dirs, at.depth)
	}
	if err != nil {
		return nil, fmt.Errorf("%.200q: %w", at.path, err)
	}
	for _, name := range names {
		child, err := w.read(dirs, name, position{at.path + "/" + name, at.depth + 1, at.raw, at.opaque})
		if err != nil {
			return nil, err
		}
		// Drop whiteouts under an opaque directory, where overlayfs would list them as files that cannot be opened.
		if child != nil && (!at.opaque || !child.is(unix.S_IFCHR) || child.rdev != 0) {
			n.entries = append(n.entries, entry{name, child})
		}
	}
	return n, nil
}

// lookup finds the uppermost file called name. For a directory, it also returns a descriptor for each layer that merges into it.
func (w *walker) lookup(parents []int, name string, at *position) (n *node, dirs []int, err error) {
	for _, parent := range parents {
		fd, err := unix.Openat(parent, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if errors.Is(err, unix.ENOENT) {
			continue
		} else if err != nil {
			return nil, dirs, err
		}
		var stat unix.Stat_t
		if err = unix.Fstat(fd, &stat); err != nil || stat.Mode&unix.S_IFMT != unix.S_IFDIR {
			if err == nil && n == nil {
				n, err = w.file(fd, &stat, at.raw)
			} else if err == nil { // A directory that replaced a file hides all lower layers.
				n.markOpaque(at)
			}
			_ = unix.Close(fd)
			return n, dirs, err
		}
		dirs = append(dirs, fd)
		dir, opaque, err := w.inode(fd, &stat, at.raw)
		if err != nil {
			return nil, dirs, err
		}
		if n == nil {
			n = dir
		}
		if opaque && at.depth > 0 {
			n.markOpaque(at)
			break
		}
	}
	return n, dirs, nil
}

func (w *walker) inode(fd int, stat *unix.Stat_t, raw bool) (n *node, opaque bool, err error) {
	n = &node{mode: stat.Mode, uid: stat.Uid, gid: stat.Gid, rdev: stat.Rdev, mtime: stat.Mtim, links: 1}
	n.xattrs, opaque, err = w.xattrs(procPath(fd), raw)
	return n, opaque, err
}

// file reads anything but a directory.
func (w *walker) file(fd int, stat *unix.Stat_t, raw bool) (*node, error) {
	id := [2]uint64{stat.Dev, stat.Ino}
	if n := w.linked[id]; n != nil {
		n.links++
		return n, nil
	}
	n, _, err := w.inode(fd, stat, raw)
	if err != nil {
		return nil, err
	}
	if stat.Nlink > 1 {
		w.linked[id] = n
	}
	switch {
	case n.is(unix.S_IFLNK):
		size, err := unix.Readlinkat(fd, "", w.buffer)
		if err != nil {
			return nil, err
		}
		n.target = string(w.buffer[:size])
		return n, w.chargeMemory(size)
	case n.is(unix.S_IFREG) && stat.Size > 0:
		n.size = stat.Size
		return n, w.readContent(n, fd)
	}
	return n, nil
}

// readContent passes on exactly the size that the inode will state, even if the file changes meanwhile.
func (w *walker) readContent(n *node, fd int) error {
	f, err := os.Open(procPath(fd))
	if err != nil {
		return err
	}
	defer f.Close() //nolint:errcheck // It is only read.
	defer context.AfterFunc(w.ctx, func() { _ = f.Close() })()
	content := &io.LimitedReader{R: f, N: n.size}
	err = w.content(n, content)
	if err == nil && content.N > 0 {
		err = io.ErrUnexpectedEOF
	}
	return cmp.Or(context.Cause(w.ctx), err)
}

// list returns the names in a stack of directories, sorted.
func (w *walker) list(dirs []int, depth int) (names []string, err error) {
	if len(dirs) > 0 && depth > maxDepth {
		return nil, fmt.Errorf("directories are nested more than %d deep", maxDepth)
	}
	for _, fd := range dirs {
		f, err := os.Open(procPath(fd))
		for err == nil {
			var batch []string
			batch, err = f.Readdirnames(1024)
			cost := 0
			for _, name := range batch {
				if depth > 0 || name != w.omit {
					names, cost = append(names, name), cost+entryCost+len(name)
				}
			}
			if err == nil {
				err = w.chargeMemory(cost)
			}
		}
		_ = f.Close()
		if err != io.EOF {
			return nil, err
		}
	}
	slices.Sort(names)
	return slices.Compact(names), context.Cause(w.ctx)
}

func (w *walker) chargeMemory(bytes int) error {
	w.memory += bytes
	if w.memory > maxMemory {
		return fmt.Errorf("there are too many files: their names and attributes take more than %d MiB", maxMemory>>20)
	}
	return nil
}

func procPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }
