package image

import (
	"bufio"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// The format is that of Linux's fs/erofs/erofs_fs.h, with no optional feature.
const (
	blockBits   = 12
	blockSize   = 1 << blockBits
	superOffset = 1024
	superSize   = 128
	slotSize    = 32 // An inode's number, its nid, is its offset in slots.
	inodeSize   = 64
	direntSize  = 12

	formatExtended = 1
	formatInline   = 2 << 1
)

var (
	le    = binary.LittleEndian
	zeros [blockSize]byte

	direntTypes = map[uint32]byte{
		unix.S_IFREG: 1, unix.S_IFDIR: 2, unix.S_IFCHR: 3, unix.S_IFBLK: 4, unix.S_IFIFO: 5, unix.S_IFSOCK: 6, unix.S_IFLNK: 7,
	}
)

// disk writes an uncompressed EROFS file in one pass: file content during the walk, then the inodes, then the directories and
// symlink targets that are too long to inline. The same tree always gives the same bytes.
type disk struct {
	out    *bufio.Writer // Flush returns its first write error.
	offset int64
}

// writeDisk writes the tree that fill returns to a new file at path, and removes the file on failure.
func writeDisk(path string, fill func(*disk) (*node, error)) (err error) {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o444)
	if err != nil {
		return err
	}
	defer func() {
		if err = errors.Join(err, f.Close()); err != nil {
			_ = os.Remove(path)
		}
	}()
	d := &disk{out: bufio.NewWriterSize(onlyWriter{f}, 256<<10)}
	d.write(zeros[:])
	root, err := fill(d)
	if err != nil {
		return err
	}
	super, err := d.addTree(root)
	if err != nil {
		return err
	}
	if _, err := f.WriteAt(super, superOffset); err != nil {
		return err
	}
	return f.Chmod(0o444) // The VMM runs as another user, whom the umask may have locked out.
}

// onlyWriter hides a file's ReadFrom, to which bufio would hand whole files unbuffered.
type onlyWriter struct{ io.Writer }

func (d *disk) write(p []byte) {
	_, _ = d.out.Write(p)
	d.offset += int64(len(p))
}

func (d *disk) pad() { d.write(zeros[:-d.offset&(blockSize-1)]) }

func (d *disk) addContent(n *node, content io.Reader) error {
	n.block = uint32(d.offset >> blockBits)
	size, err := d.out.ReadFrom(content)
	d.offset += size
	d.pad()
	return err
}

// inode is a node with the layout details that only the writer needs.
type inode struct {
	*node
	parent *node
	inline bool
}

// addTree writes everything except file content, and returns the superblock.
func (d *disk) addTree(root *node) ([]byte, error) {
	start := d.offset
	inodes, size, err := layOut(root)
	if err != nil {
		return nil, err
	}
	next := blocks(start + size)
	var spilled []inode
	identity := sha256.New() // It tells apart the disks in which an inode number can mean different files.
	for i, n := range inodes {
		if !n.inline && !n.is(unix.S_IFREG) && n.size > 0 {
			n.block = uint32(next)
			spilled = append(spilled, n)
			next += blocks(n.size)
		}
		d.write(zeros[:start+int64(n.nid)*slotSize-d.offset])
		xattrs, count, _ := encodeXattrs(n.xattrs) // layOut has checked them.
		encoded := n.encode(uint32(i+1), count)
		identity.Write(encoded)
		d.write(encoded)
		d.write(xattrs)
		if n.inline {
			d.write(n.body())
		}
	}
	d.pad()
	for _, n := range spilled {
		d.write(n.body())
		d.pad()
	}
	if next > math.MaxUint32 {
		return nil, errors.New("the files are too large for EROFS")
	}
	super := make([]byte, superSize)
	le.PutUint32(super, unix.EROFS_SUPER_MAGIC_V1)
	super[12] = blockBits
	le.PutUint16(super[14:], uint16(root.nid))
	le.PutUint64(super[16:], uint64(len(inodes)))
	le.PutUint32(super[36:], uint32(next))
	le.PutUint32(super[40:], uint32(blocks(start)))
	// Without a UUID, the guest's overlay would give a file's new hard link another inode number than the file has.
	copy(super[48:64], identity.Sum(nil))
	return super, d.out.Flush()
}

func blocks(bytes int64) int64 { return (bytes + blockSize - 1) >> blockBits }

// layOut numbers the inodes breadth first, so that the root's number fits the superblock and siblings share blocks.
func layOut(root *node) (inodes []inode, size int64, err error) {
	const queued = 1
	inodes = []inode{{node: root, parent: root}}
	size = slotSize // Programs take inode 0 for a deleted file.
	for i := 0; i < len(inodes); i++ {
		n := inodes[i]
		xattrs, _, err := encodeXattrs(n.xattrs)
		if err != nil {
			return nil, 0, err
		}
		length := int64(inodeSize + len(xattrs))
		if !n.is(unix.S_IFREG) {
			n.size = int64(len(n.body()))
			if n.size > 0 && length+n.size <= blockSize {
				inodes[i].inline = true
				length += n.size
			}
		}
		if size%blockSize+length > blockSize { // Inline content must not cross a block's end.
			size = blocks(size) * blockSize
		}
		n.nid = uint64(size / slotSize)
		size += (length + slotSize - 1) / slotSize * slotSize
		if n.is(unix.S_IFDIR) {
			n.links = 2
		}
		for _, e := range n.entries {
			if e.is(unix.S_IFDIR) {
				n.links++
			}
			if e.nid == 0 {
				e.nid = queued
				inodes = append(inodes, inode{node: e.node, parent: n.node})
			}
		}
	}
	return inodes, size, nil
}

func (n inode) encode(serial uint32, xattrCount uint16) []byte {
	format, where := uint16(formatExtended), n.block
	if n.inline {
		format |= formatInline
	}
	if n.is(unix.S_IFCHR) || n.is(unix.S_IFBLK) {
		major, minor := unix.Major(n.rdev), unix.Minor(n.rdev)
		where = minor&0xff | major<<8 | minor&^0xff<<12
	}
	b := make([]byte, inodeSize)
	le.PutUint16(b, format)
	le.PutUint16(b[2:], xattrCount)
	le.PutUint16(b[4:], uint16(n.mode))
	le.PutUint64(b[8:], uint64(n.size))
	le.PutUint32(b[16:], where)
	le.PutUint32(b[20:], serial)
	le.PutUint32(b[24:], n.uid)
	le.PutUint32(b[28:], n.gid)
	le.PutUint64(b[32:], uint64(n.mtime.Sec))
	le.PutUint32(b[40:], uint32(n.mtime.Nsec))
	le.PutUint32(b[44:], n.links)
	return b
}

// body returns a symlink's target or a directory's blocks. Each block contains entries followed by their names, sorted for the
// kernel's binary search.
func (n inode) body() (body []byte) {
	if !n.is(unix.S_IFDIR) {
		return []byte(n.target)
	}
	entries := append([]entry{{".", n.node}, {"..", n.parent}}, n.entries...)
	slices.SortFunc(entries, func(a, b entry) int { return strings.Compare(a.name, b.name) })
	for len(entries) > 0 {
		body = append(body, zeros[:-len(body)&(blockSize-1)]...)
		count := 0
		for used := 0; count < len(entries); count++ {
			used += direntSize + len(entries[count].name)
			if used > blockSize {
				break
			}
		}
		nameOffset := count * direntSize
		for _, e := range entries[:count] {
			body = le.AppendUint16(le.AppendUint64(body, e.nid), uint16(nameOffset))
			body = append(body, direntTypes[e.mode&unix.S_IFMT], 0)
			nameOffset += len(e.name)
		}
		for _, e := range entries[:count] {
			body = append(body, e.name...)
		}
		entries = entries[count:]
	}
	return body
}
