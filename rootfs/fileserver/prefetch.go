package fileserver

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// In a container's root, which programs search and load from and the host seldom changes, the server sends directories and
// small files that nobody has asked for. It does so once the guest has spent about as much on round trips as that costs.
const (
	// What one round trip is taken to be worth. A directory needs a watch and a link its target, so each counts as costlyName.
	namesPerTrip = 96
	costlyName   = 4
	filesPerTrip = 8
	bytesPerTrip = 128 << 10

	// maxSentNames and maxSentBytes bound the work for one directory, and maxSentFile that for one of its files.
	maxSentNames = 1024
	maxSentBytes = 1 << 20
	maxSentFile  = fuselink.MaxIO
	// tinyFile is sent with its lookup.
	tinyFile = 4 << 10
	// maxRevokedNames is how many changes by the guest a sent directory outlasts.
	maxRevokedNames = 16
	// mountPointLookups is how often the relay may answer for a directory at the top. The OCI runtime tries to make /dev
	// for each mount below it, and the kernel looks again each time.
	mountPointLookups = 8
)

// prefetch is the guest's use of a directory.
type prefetch struct {
	lookups, reads, revoked int
	cost                    int  // of sending its names, or 0 until they are counted
	over                    bool // its names are sent once at most, and not after the guest has changed one
	held                    bool // the relay may have them
	files                   []smallFile
}

type smallFile struct {
	id   uint64
	size int
}

// inRoot calls note if the node is in a container's root.
func (fs *filesystem) inRoot(id uint64, note func(n *node)) {
	fs.with(id, func(n *node) error {
		if n.key.share.Root {
			note(n)
		}
		return nil
	})
}

func (fs *filesystem) noteLookup(dir *node) {
	if dir.isDir() {
		dir.dir.prefetch.lookups++
		fs.advanceNames(dir, dir.dir.prefetch.lookups*namesPerTrip)
	}
}

func (fs *filesystem) noteListing(dir *node) {
	if dir.isDir() {
		fs.advanceNames(dir, maxSentNames*costlyName)
	}
}

// noteFound returns the files whose data is worth sending after a lookup.
func (fs *filesystem) noteFound(n *node) (wanted []*node) {
	if n.hold == forShare {
		fs.noteLookup(n)
		return nil
	}
	if n.isDir() || n.advanced.read {
		return nil
	}
	fd, err := fs.descriptor(n)
	if err != nil {
		return nil
	}
	st, err := statFD(fd)
	switch {
	case err != nil || !fs.mayAdvance(n, st):
	case n.key.kind == unix.S_IFLNK:
		fs.advanceAttributes(n, fd, st)
		fs.advanceTarget(n)
	case n.key.kind == unix.S_IFREG && st.Size > 0 && st.Size <= tinyFile && n.ours == (stamp{}):
		fs.advanceAttributes(n, fd, st)
		return []*node{n}
	}
	return nil
}

// noteRead returns the files whose data is worth sending after the first bytes of n have been read.
func (fs *filesystem) noteRead(n *node, st *unix.Statx_t, got int) (wanted []*node) {
	if !n.key.share.Root || n.advanced.read || len(n.links) == 0 {
		return nil
	}
	// A loader reads the header of a library, and maps the rest.
	if n.advanced.read = true; st.Mode&0o111 != 0 || strings.Contains(n.links[0].name, ".so") {
		if st.Size > uint64(got) && st.Size <= maxSentFile {
			return []*node{n}
		}
		return nil
	}
	p := &n.links[0].dir.dir.prefetch
	p.reads++
	total := 0
	for _, file := range p.files {
		if sibling := fs.byID[file.id]; sibling != nil && !sibling.advanced.read && sibling.advanced.version == 0 {
			wanted, total = append(wanted, sibling), total+file.size
		}
	}
	if len(wanted) > p.reads*filesPerTrip || total > min(p.reads*bytesPerTrip, maxSentBytes) {
		return nil
	}
	p.files = nil
	return wanted
}

// advanceNames sends a directory, if that costs no more than the budget. It leaves half of the nodes and watches alone.
func (fs *filesystem) advanceNames(dir *node, budget int) {
	p := &dir.dir.prefetch
	if p.over || p.cost > budget || fs.nameTimeout(dir) != longTimeout {
		return
	}
	dirFD, err := fs.descriptor(dir)
	if err != nil {
		return
	}
	entries, err := fs.visibleNames(dir, dirFD, maxSentNames)
	size, cost := 0, 0
	var below []string
	for _, e := range entries {
		if e.Mode == unix.S_IFREG {
			cost++
		} else if validName(e.Name) {
			cost += costlyName
		}
		if e.Mode == unix.S_IFDIR && validName(e.Name) {
			below = append(below, e.Name)
		}
		size += 8 + fuselink.EntrySize + fuselink.DirentSize + fuselink.Padded(len(e.Name))
	}
	if p.cost = cost; cost > budget {
		return
	}
	if p.over = true; err != nil || size > fuselink.MaxIO || ignoresCase(dirFD, entries) ||
		len(fs.byID)+len(entries) > fs.limits.nodes/2 || len(fs.watcher.nodes)+len(below) > fs.limits.watches/2 {
		return
	}
	fs.order(entries)
	message := make([]byte, 0, size)
	for _, e := range entries {
		var out fuse.EntryOut
		message = binary.NativeEndian.AppendUint64(message, fs.lookupForRelay(dir, dirFD, e.Name, &out))
		message = appendDirent(append(message, bytesOf(&out)...), e)
	}
	p.held = true
	fs.post(fuselink.Directory, dir.id, message)
	// An only subdirectory is where the guest is likely to go next.
	if len(below) == 1 {
		if next := dir.dir.entries[below[0]]; next != nil && next.isDir() {
			fs.advanceNames(next, min(budget-cost, namesPerTrip))
		}
	}
}

// ignoresCase reports whether a directory may have a name that it does not list.
func ignoresCase(dirFD int, entries []fuse.DirEntry) bool {
	for _, e := range entries {
		for _, other := range []string{strings.ToUpper(e.Name), strings.ToLower(e.Name)} {
			if other != e.Name {
				return present(dirFD, other) && !slices.ContainsFunc(entries, func(e fuse.DirEntry) bool { return e.Name == other })
			}
		}
	}
	return false
}

// lookupForRelay returns how many references the relay gets. It gets none to a node that the guest has.
func (fs *filesystem) lookupForRelay(dir *node, dirFD int, name string, out *fuse.EntryOut) (references uint64) {
	if !validName(name) || dir.dir.entries[name] != nil {
		return 0
	}
	n, err := fs.lookup(dir, dirFD, name, out)
	if err != nil {
		return 0
	}
	if n.lookups > 1 || n.hold == forShare || !n.isDir() && out.Nlink != 1 || out.AttrTimeout() != longTimeout {
		n.lookups--
		fs.collect(n)
		*out = fuse.EntryOut{}
		return 0
	}
	n.advanced.held = true
	switch {
	case n.isDir() && dir.hold == forShare:
		n.lookups = mountPointLookups
	case n.key.kind == unix.S_IFLNK:
		fs.advanceTarget(n)
	case n.key.kind == unix.S_IFREG && out.Size > 0 && out.Size <= maxSentFile:
		dir.dir.prefetch.files = append(dir.dir.prefetch.files, smallFile{n.id, int(out.Size)})
	}
	return n.lookups
}

func appendDirent(buf []byte, e fuse.DirEntry) []byte {
	buf = binary.NativeEndian.AppendUint64(buf, e.Ino)
	buf = binary.NativeEndian.AppendUint64(buf, e.Off)
	buf = binary.NativeEndian.AppendUint32(buf, uint32(len(e.Name)))
	buf = binary.NativeEndian.AppendUint32(buf, e.Mode>>12)
	return append(append(buf, e.Name...), bytes.Repeat([]byte{0}, fuselink.Padded(len(e.Name))-len(e.Name))...)
}

func (fs *filesystem) advanceTarget(n *node) {
	if fd, err := fs.descriptor(n); err == nil && !fs.withholds(n, fd) {
		if target, err := readlink(fd, ""); err == nil {
			n.advanced.read = true
			fs.advance(fuselink.Content, n, []byte(target))
		}
	}
	fs.returnBorrowed()
}

// advanceData reads a file without the lock, and sends it unless it has changed meanwhile.
func (fs *filesystem) advanceData(n *node) {
	var data []byte
	var version uint32
	fs.ahead(n.id, func(_ *node, fd int, st *unix.Statx_t) {
		// The guest has the data that it wrote itself.
		if st.Size <= maxSentFile && n.ours == (stamp{}) && !fs.withholds(n, fd) {
			data, version = make([]byte, st.Size), n.advanced.version
		}
	})
	if len(data) == 0 {
		return
	}
	got := 0
	fs.withData(n.id, unix.O_RDONLY|unix.O_NOATIME, func(fd int) (err error) {
		got, err = unix.Pread(fd, data, 0)
		return err
	})
	fs.with(n.id, func(*node) error {
		if got == len(data) && n.advanced.version == version && n.writing == 0 {
			n.advanced.read = true
			fs.advance(fuselink.Content, n, data)
		}
		return nil
	})
}

// revokeName comes before an attempt of the guest's to make, remove or replace a name.
func (fs *filesystem) revokeName(dir *node, name string) {
	p := &dir.dir.prefetch
	if p.revoked++; p.held && p.revoked <= maxRevokedNames {
		fs.post(fuselink.RevokeName, dir.id, []byte(name))
		return
	}
	fs.revokeNames(dir)
	p.over = true
}

func (fs *filesystem) revokeNames(dir *node) {
	if p := &dir.dir.prefetch; p.held {
		p.held, p.files = false, nil
		fs.post(fuselink.RevokeDirectory, dir.id, nil)
	}
}
