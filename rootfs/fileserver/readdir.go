package fileserver

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"math"
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// A listing is cached while the guest pages through it. These limits apply to all listings but the newest.
const (
	maxListings      = 64
	maxListedEntries = 64 << 10
)

// listing is a directory's entries, sorted by the hashes of their names. The guest resumes from a hash, so a listing that is read
// again after a change skips and repeats nothing. On overlayfs, the host's positions differ from one open to the next.
type listing struct {
	dir     *node
	entries []fuse.DirEntry
}

func (fs *filesystem) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return fs.readDir(in, func(_ *node, _ int, e fuse.DirEntry) bool { return out.AddDirEntry(e) })
}

func (fs *filesystem) ReadDirPlus(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return fs.readDir(in, func(dir *node, dirFD int, e fuse.DirEntry) bool {
		slot := out.AddDirLookupEntry(e)
		if slot != nil && validName(e.Name) {
			_, _ = fs.lookup(dir, dirFD, e.Name, slot) // If this fails, the slot has no node, and the guest looks the name up itself.
		}
		return slot != nil
	})
}

// readDir passes entries to add, until add reports that the reply is full.
func (fs *filesystem) readDir(in *fuse.ReadIn, add func(dir *node, dirFD int, e fuse.DirEntry) bool) fuse.Status {
	return fs.withFD(in.NodeId, func(dir *node, dirFD int) error {
		if !dir.isDir() {
			return unix.ENOTDIR
		}
		l := fs.dropListing(dir)
		if l == nil || in.Offset == 0 {
			fs.watch(dir)
			entries, err := fs.visibleNames(dir, dirFD, math.MaxInt)
			if err != nil {
				return err
			}
			fs.sortEntries(entries)
			l = &listing{dir, entries}
		}
		next, _ := slices.BinarySearchFunc(l.entries, in.Offset+1, func(e fuse.DirEntry, off uint64) int { return cmp.Compare(e.Off, off) })
		if next < len(l.entries) {
			fs.keepListing(l)
		}
		for _, e := range l.entries[next:] {
			e.Ino = fs.entryNumber(dir, dirFD, e)
			if !add(dir, dirFD, e) {
				break
			}
		}
		return nil
	})
}

// readNames lists a directory. It fails with E2BIG if there are more than most entries.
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
		for rest := buf[:n]; len(rest) > 0; {
			var e fuse.DirEntry
			rest = rest[e.Parse(rest):]
			e.Ino = fs.numbers.of(inode{dir.key.device, e.Ino})
			entries = append(entries, e)
		}
	}
	return nil, unix.E2BIG
}

// sortEntries assigns each entry its position, and sorts the entries by position.
func (fs *filesystem) sortEntries(entries []fuse.DirEntry) {
	for i := range entries {
		entries[i].Off = fs.position(entries[i].Name)
	}
	slices.SortFunc(entries, func(a, b fuse.DirEntry) int { return cmp.Compare(a.Off, b.Off) })
}

// position hashes a name. The result depends only on the name and the seed, so it survives a restore.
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

// dropListing removes and returns a directory's cached listing, or returns nil.
func (fs *filesystem) dropListing(dir *node) *listing {
	i := slices.IndexFunc(fs.listings, func(l *listing) bool { return l.dir == dir })
	if i < 0 {
		return nil
	}
	l := fs.listings[i]
	fs.listings = slices.Delete(fs.listings, i, i+1)
	return l
}
