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

// Programs search and load many files from a container's root, and the host seldom changes it. There, the server sends
// directories and small files unasked, once the guest has spent about as much on round trips as sending them costs.
const (
	// What one round trip is worth. A directory needs a watch, and a link needs its target, so each costs costlyName names.
	namesPerTrip = 96
	costlyName   = 4
	filesPerTrip = 8
	bytesPerTrip = 128 << 10

	// maxSentNames and maxSentBytes bound the work for one directory, and maxSentFile bounds the size of each file.
	maxSentNames = 1024
	maxSentBytes = 1 << 20
	maxSentFile  = fuselink.MaxIO
	// A file of up to tinyFile bytes is sent along with its lookup.
	tinyFile = 4 << 10
	// maxRevokedNames is how many names the guest may change before the whole sent directory is revoked.
	maxRevokedNames = 16
	// mountPointLookups is how many lookups of a top-level directory the relay may answer. The OCI runtime tries to create /dev
	// for each mount below it, and the kernel repeats the lookup each time.
	mountPointLookups = 8
)

// maxSentOnOpen is the size of the largest file in a bind mount whose data is sent along with its first open.
const maxSentOnOpen = 64 << 10

// prefetch tracks the guest's use of a directory, to decide when sending its contents pays off.
type prefetch struct {
	lookups, reads, revoked int
	cost                    int  // the cost of sending the names, or 0 until they are counted
	finished                bool // the names are sent at most once, and never after the guest has changed a name
	held                    bool // the relay may hold the names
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
	if n.fdReason == forShare {
		fs.noteLookup(n)
		return nil
	}
	if n.isDir() || n.advance.dataSent {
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
	case n.key.kind == unix.S_IFREG && st.Size > 0 && st.Size <= tinyFile && n.guestStamp == (stamp{}):
		fs.advanceAttributes(n, fd, st)
		return []*node{n}
	}
	return nil
}

// noteRead returns the files whose data is worth sending after the first bytes of n have been read.
func (fs *filesystem) noteRead(n *node, st *unix.Statx_t, got int) (wanted []*node) {
	if !n.key.share.Root || n.advance.dataSent || len(n.links) == 0 {
		return nil
	}
	n.advance.dataSent = true
	// A loader reads the header of a library, and maps the rest.
	if st.Mode&0o111 != 0 || strings.Contains(n.links[0].name, ".so") {
		if st.Size > uint64(got) && st.Size <= maxSentFile {
			return []*node{n}
		}
		return nil
	}
	p := &n.links[0].dir.dir.prefetch
	p.reads++
	total := 0
	for _, file := range p.files {
		if sibling := fs.byID[file.id]; sibling != nil && !sibling.advance.dataSent && sibling.advance.version == 0 {
			wanted, total = append(wanted, sibling), total+file.size
		}
	}
	if len(wanted) > p.reads*filesPerTrip || total > min(p.reads*bytesPerTrip, maxSentBytes) {
		return nil
	}
	p.files = nil
	return wanted
}

// advanceOnOpen returns the files whose data is worth sending when a file is opened for reading. Opening and reading a small file
// then take a single request.
func (fs *filesystem) advanceOnOpen(request fuselink.Request) (wanted []*node) {
	if firstNumber(request.Body())&fuselink.HoldWantsData == 0 {
		return nil
	}
	fs.ifAdvanceable(request.Node(), func(n *node, fd int, st *unix.Statx_t) {
		fs.advanceAttributes(n, fd, st)
		if st.Mode&0o111 != 0 {
			fs.advanceCapabilities(n, fd, st)
		}
		if st.Size <= maxSentOnOpen || n.key.share.Root && st.Size <= maxSentFile {
			wanted = fs.noteRead(n, st, 0)
			if !slices.Contains(wanted, n) {
				wanted = append(wanted, n)
			}
		}
	})
	return wanted
}

// advanceNames sends a directory if that costs no more than budget. It uses at most half of the nodes and watches.
func (fs *filesystem) advanceNames(dir *node, budget int) {
	p := &dir.dir.prefetch
	if p.finished || p.cost > budget || fs.nameTimeout(dir) < longTimeout {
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
	p.cost = cost
	if cost > budget {
		return
	}
	p.finished = true
	if err != nil || size > fuselink.MaxIO || ignoresCase(dirFD, entries) ||
		len(fs.byID)+len(entries) > fs.limits.nodes/2 || len(fs.watcher.nodes)+len(below) > fs.limits.watches/2 {
		return
	}
	fs.sortEntries(entries)
	message := make([]byte, 0, size)
	for _, e := range entries {
		var out fuse.EntryOut
		message = binary.NativeEndian.AppendUint64(message, fs.lookupForRelay(dir, dirFD, e.Name, &out))
		e.Ino = fs.entryNumber(dir, dirFD, e)
		message = appendDirent(append(message, bytesOf(&out)...), e)
	}
	p.held = true
	fs.post(fuselink.Directory, dir.id, message)
	// If there is only one subdirectory, the guest is likely to go there next.
	if len(below) == 1 {
		if next := dir.dir.entries[below[0]]; next != nil && next.isDir() {
			fs.advanceNames(next, min(budget-cost, namesPerTrip))
		}
	}
}

// ignoresCase reports whether a directory accepts spellings of a name that it does not list.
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

// lookupForRelay looks up a name, and returns how many references the relay gets: none if the guest knows the node. In an
// image, each name of a hard-linked file gets a reference, because no change will have to revoke them.
func (fs *filesystem) lookupForRelay(dir *node, dirFD int, name string, out *fuse.EntryOut) (references uint64) {
	if known := dir.dir.entries[name]; !validName(name) || known != nil && known.lookups > 0 && !known.image.linked {
		return 0
	}
	n, err := fs.lookup(dir, dirFD, name, out)
	if err != nil {
		return 0
	}
	if n.lookups > 1 && n.image.linked {
		return 1
	}
	mayChangeUnseen := !n.isDir() && out.Nlink != 1 && !fs.immutable
	if n.lookups > 1 || n.fdReason == forShare || mayChangeUnseen || out.AttrTimeout() < longTimeout {
		n.lookups--
		fs.freeIfUnused(n)
		*out = fuse.EntryOut{}
		return 0
	}
	n.advance.held = true
	switch {
	case n.isDir() && dir.fdReason == forShare:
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
	if fd, err := fs.descriptor(n); err == nil && !fs.isWithheld(n, fd) {
		if target, err := readlink(fd, ""); err == nil {
			n.advance.dataSent = true
			fs.advance(fuselink.Content, n, []byte(target))
		}
	}
	fs.closeBorrowed()
}

// advanceData reads a file without the lock, and sends it unless it has changed meanwhile.
func (fs *filesystem) advanceData(n *node) {
	var data []byte
	var version uint32
	fs.ifAdvanceable(n.id, func(_ *node, fd int, st *unix.Statx_t) {
		// The guest has already cached the data that it wrote itself.
		if st.Size <= maxSentFile && n.guestStamp == (stamp{}) && !fs.isWithheld(n, fd) {
			data, version = make([]byte, st.Size), n.advance.version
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
		if got == len(data) && n.advance.version == version && n.writing == 0 {
			n.advance.dataSent = true
			fs.advance(fuselink.Content, n, data)
		}
		return nil
	})
}

// revokeName must be called before the guest tries to create, remove or replace a name.
func (fs *filesystem) revokeName(dir *node, name string) {
	p := &dir.dir.prefetch
	p.revoked++
	if p.held && p.revoked <= maxRevokedNames {
		fs.post(fuselink.RevokeName, dir.id, []byte(name))
		return
	}
	fs.revokeNames(dir)
	p.finished = true
}

func (fs *filesystem) revokeNames(dir *node) {
	if p := &dir.dir.prefetch; p.held {
		p.held, p.files = false, nil
		fs.post(fuselink.RevokeDirectory, dir.id, nil)
	}
}
