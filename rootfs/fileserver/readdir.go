package fileserver

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"math"
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// A listing is kept while the guest pages through it. These bound all but the newest.
const (
	maxListings      = 64
	maxListedEntries = 64 << 10
)

// listing is a directory's names, in the order of their hashes. A hash is the position that the guest resumes
// from, so a listing that is read again, after any change, skips and repeats nothing. The host's own positions do
// not last from one open to the next on overlayfs.
type listing struct {
	dir     *node
	entries []fuse.DirEntry
}

// OpenDir tells the guest, once, that it need not ask.
func (fs *filesystem) OpenDir(<-chan struct{}, *fuse.OpenIn, *fuse.OpenOut) fuse.Status {
	return fuse.ENOSYS
}

func (fs *filesystem) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return fs.readDir(in, func(_ *node, _ int, e fuse.DirEntry) bool { return out.AddDirEntry(e) })
}

func (fs *filesystem) ReadDirPlus(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return fs.readDir(in, func(dir *node, dirFD int, e fuse.DirEntry) bool {
		slot := out.AddDirLookupEntry(e)
		if slot != nil && validName(e.Name) {
			_, _ = fs.lookup(dir, dirFD, e.Name, slot) // A slot without a node leaves the lookup to the guest.
		}
		return slot != nil
	})
}

// readDir offers entries to add until that has no more room.
func (fs *filesystem) readDir(in *fuse.ReadIn, add func(dir *node, dirFD int, e fuse.DirEntry) bool) fuse.Status {
	return fs.withFD(in.NodeId, func(dir *node, dirFD int) error {
		if !dir.isDir() {
			return unix.ENOTDIR
		}
		l := fs.dropListing(dir)
		if l == nil || in.Offset == 0 {
			fs.watch(dir)
			entries, err := fs.list(dir, dirFD)
			if err != nil {
				return err
			}
			l = &listing{dir, entries}
		}
		next, _ := slices.BinarySearchFunc(l.entries, in.Offset+1, func(e fuse.DirEntry, off uint64) int { return cmp.Compare(e.Off, off) })
		if next < len(l.entries) {
			fs.keepListing(l)
		}
		for _, e := range l.entries[next:] {
			if !add(dir, dirFD, e) {
				break
			}
		}
		return nil
	})
}

func (fs *filesystem) list(dir *node, pathFD int) ([]fuse.DirEntry, error) {
	entries, err := fs.visibleNames(dir, pathFD, math.MaxInt)
	fs.order(entries)
	return entries, err
}

// readNames fails if there are more than most.
func (fs *filesystem) readNames(dir *node, pathFD, most int) (entries []fuse.DirEntry, err error) {
	fd, err := fs.reopen(pathFD, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	defer closeFD(fd)
	var space [8 << 10]byte
	for buf := space[:]; len(entries) <= most; {
		n, err := unix.Getdents(fd, buf)
		if err != nil {
			return nil, err
		}
		if n == 0 {
			return entries, nil
		}
		// struct linux_dirent64: the inode, a position, the record's length, the type and the name.
		for rest := buf[:n]; len(rest) > 0; rest = rest[binary.NativeEndian.Uint16(rest[16:]):] {
			name, _, _ := bytes.Cut(rest[19:], []byte{0})
			entries = append(entries, fuse.DirEntry{
				Name: string(name), Mode: uint32(rest[18]) << 12,
				Ino: fs.numbers.of(inode{dir.key.device, binary.NativeEndian.Uint64(rest)}),
			})
		}
	}
	return nil, unix.E2BIG
}

// order gives entries their positions, and sorts them.
func (fs *filesystem) order(entries []fuse.DirEntry) {
	for i := range entries {
		entries[i].Off = fs.position(entries[i].Name)
	}
	slices.SortFunc(entries, func(a, b fuse.DirEntry) int { return cmp.Compare(a.Off, b.Off) })
}

// position depends only on the seed, so it holds in a later server too.
func (fs *filesystem) position(name string) uint64 {
	if name == "." || name == ".." {
		return uint64(len(name))
	}
	var buf [len(fs.seed) + unix.NAME_MAX]byte
	sum := sha256.Sum256(append(append(buf[:0], fs.seed[:]...), name...))
	return 3 + binary.LittleEndian.Uint64(sum[:])>>2
}

func (fs *filesystem) keepListing(l *listing) {
	total := 0
	for _, old := range fs.listings {
		total += len(old.entries)
	}
	for len(fs.listings) >= maxListings || total > maxListedEntries {
		total -= len(fs.listings[0].entries)
		fs.listings = slices.Delete(fs.listings, 0, 1)
	}
	fs.listings = append(fs.listings, l)
}

// dropListing removes and returns a directory's listing, if one is kept.
func (fs *filesystem) dropListing(dir *node) *listing {
	i := slices.IndexFunc(fs.listings, func(l *listing) bool { return l.dir == dir })
	if i < 0 {
		return nil
	}
	l := fs.listings[i]
	fs.listings = slices.Delete(fs.listings, i, i+1)
	return l
}
