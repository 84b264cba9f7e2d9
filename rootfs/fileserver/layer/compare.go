package layer

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
	"github.com/agentvm/agentvm/rootfs/share"
)

const (
	// maxHeld bounds the memory that a guest's listing of one directory, and the host's answers, can take.
	maxHeld    = 256 << 20
	perMessage = 200
)

var errTooLarge = errors.New("a guest's listing is too large")

// listing is a directory as the guest sees it.
type listing struct {
	path    string
	attr    treesync.Attr
	entries map[string]entry
	held    int
}

// entry is one side's view of a name. attr is valid if the file exists and is not the image's.
type entry struct {
	exists, fromImage, removed bool
	attr                       treesync.Attr
}

func (s *Server) list(t *turn, m *treesync.Message) error {
	if (t.listing == nil) != (m.Op == treesync.List) {
		return treesync.ErrMalformed
	}
	switch m.Op {
	case treesync.List:
		t.listing = &listing{path: m.Path, attr: m.Attr, entries: map[string]entry{}}
	case treesync.Entry:
		removed := m.Has(treesync.Removed)
		t.listing.entries[m.Path] = entry{exists: !removed, fromImage: m.Has(treesync.Lower), removed: removed, attr: m.Attr}
		t.listing.held += perMessage + len(m.Path)
		for _, x := range m.Attr.Xattrs {
			t.listing.held += perMessage + len(x.Name) + len(x.Value)
		}
		if t.held+t.listing.held > maxHeld {
			return errTooLarge
		}
	default:
		complete := t.listing
		if t.listing = nil; m.Has(treesync.Abort) {
			return nil
		}
		if err := s.compare(t, complete); err != nil && !treesync.IsGone(err) {
			t.fail(fmt.Errorf("compare /%s: %w", complete.path, err))
		}
	}
	if t.held > maxHeld {
		return errTooLarge
	}
	return nil
}

func (t *turn) want(op treesync.Op, path string) {
	if !t.ReadOnly || op == treesync.WantList {
		t.wants = append(t.wants, treesync.Message{Op: op, Path: path})
		t.held += perMessage + len(path)
	}
}

// compare settles each difference between the two sides' directories: it asks the guest for the file, or makes it pending. If the
// host has no such directory, the listing of its parent has settled that.
func (s *Server) compare(t *turn, guest *listing) error {
	if t.isMasked(guest.path) {
		return nil
	}
	s.watcher.read(nil)
	fd, err := treesync.OpenDir(t.receiver.Top, guest.path)
	if err != nil {
		return err
	}
	host := &treesync.Opened{FD: fd}
	defer host.Close()
	if err := s.options.Descriptors.Describe(host); err != nil {
		return err
	}
	written, inUpper, err := t.writtenNames(guest.path)
	if err != nil {
		return err
	}
	ours := entry{exists: true, fromImage: !inUpper, attr: host.Attr}
	if !guest.attr.Is(unix.S_IFDIR) { // The guest was asked to list a name that is a file in the image.
		t.settle(guest.path, difference{guest: entry{exists: true, fromImage: true}, host: ours})
		return nil
	}
	names, err := treesync.Names(fd)
	if err != nil {
		return err
	}
	for _, name := range names {
		theirs := guest.entries[name]
		delete(guest.entries, name)
		if theirs.fromImage && !written[name] {
			continue
		}
		d := difference{guest: theirs, guestDir: guest.attr, hostDir: host.Attr}
		if err := s.compareName(t, fd, treesync.Join(guest.path, name), written[name], d); err != nil && !treesync.IsGone(err) {
			return err
		}
	}
	for name, theirs := range guest.entries {
		if theirs.exists {
			t.settle(treesync.Join(guest.path, name), difference{guest: theirs, guestDir: guest.attr, hostDir: host.Attr})
		}
	}
	d := difference{guest: entry{exists: true, attr: guest.attr}, host: ours}
	if t.same(guest.attr, host.Attr) {
		return nil
	} else if d.hostWins(t.basis) {
		t.markPending(guest.path, false)
	} else if !t.ReadOnly {
		s.change(t.layer, &treesync.Message{Op: treesync.Attrs, Path: guest.path, Attr: guest.attr})
	}
	return nil
}

// writtenNames returns the names in a directory that the image does not provide, and whether the upper directory has that directory.
func (l *layer) writtenNames(path string) (written map[string]bool, inUpper bool, err error) {
	fd, err := treesync.OpenDir(l.receiver.Upper, path)
	if treesync.IsGone(err) {
		return nil, false, nil
	} else if err != nil {
		return nil, false, err
	}
	defer treesync.Close(fd)
	names, err := treesync.Names(fd)
	written = make(map[string]bool, len(names))
	for _, name := range names {
		written[name] = true
	}
	return written, true, err
}

// compareName handles a name that the host has. It fills in d.host.
func (s *Server) compareName(t *turn, dir int, path string, written bool, d difference) error {
	_, name := treesync.Split(path)
	if strings.HasPrefix(name, treesync.TempPrefix) && !d.guest.exists && !t.ReadOnly { // A server was killed as it replaced a file.
		s.change(t.layer, &treesync.Message{Op: treesync.Remove, Path: path})
		return nil
	}
	o, err := s.options.Descriptors.Open(dir, name)
	if err != nil {
		return err
	}
	defer o.Close()
	d.host = entry{exists: true, fromImage: !written, attr: o.Attr}
	switch {
	case o.IsDevice() && written:
	case o.Is(unix.S_IFDIR) && d.guest.fromImage:
		t.want(treesync.WantList, path)
	case o.Is(unix.S_IFDIR) && d.guest.attr.Is(unix.S_IFDIR): // The guest lists this directory too.
	case !t.same(d.guest.attr, o.Attr):
		t.settle(path, d)
	}
	return nil
}

// same ignores what the host's copy cannot hold.
func (l *layer) same(guest, host treesync.Attr) bool {
	if l.receiver.Unprivileged {
		guest, host = guest.Unprivileged(), host.Unprivileged()
	}
	return guest.Equal(host)
}

func (t *turn) settle(path string, d difference) {
	switch {
	case t.isPending(path), t.isMasked(path):
	case !d.hostWins(t.basis):
		t.want(treesync.Want, path)
	case !d.guest.exists || !t.isMountPoint(path):
		t.markPending(path, true)
	}
}

// difference is a name at which the two sides have different files.
type difference struct {
	guest, host       entry
	guestDir, hostDir treesync.Attr
}

func (d difference) hostWins(basis share.Basis) bool {
	hostHasOwn := d.host.exists && !d.host.fromImage
	if basis.ExtraLayers && d.guest.fromImage && !d.host.exists {
		return false
	}
	switch basis.Winner {
	case share.HostWins:
		return true
	case share.GuestWins:
		return false
	case share.DiskWins:
		return hostHasOwn && (d.guest.fromImage || !d.guest.exists && !d.guest.removed)
	}
	stopped := basis.Winner == share.NewerWinsAfterStop
	guest, host := d.guest.attr, d.host.attr
	switch {
	case !d.host.exists:
		return d.guest.fromImage || stopped && d.hostDir.Changed > basis.Written
	case !hostHasOwn:
		return false
	case host.Changed > basis.Written, d.guest.fromImage:
		return true
	case !d.guest.exists:
		// If the guest changed the directory after the file had arrived, it has removed the file. Otherwise its disk is behind.
		return stopped || d.guestDir.Changed <= host.Changed
	case guest.Modified == host.Modified && guest.Size < host.Size: // The disk has the inode, but not all of its data.
		return true
	}
	return guest.Changed < host.Modified.Nano() && guest.Changed < host.Changed
}
