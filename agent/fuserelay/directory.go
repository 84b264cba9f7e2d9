package fuserelay

import (
	"slices"
	"sort"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

const (
	// entryOverhead is the memory cost of one name beyond its bytes.
	entryOverhead = 128
	// absentSeconds is how long the kernel caches that a name is missing. It is short because the server never sees the lookup,
	// and so cannot invalidate the answer after it has lost events.
	absentSeconds = 1
)

// directory is a complete directory listing that the server has sent in advance.
type directory struct {
	names   map[string]*entry // nil for a name that only the server can look up
	listing []entry           // nil once a name has changed
	size    int
}

type entry struct {
	references uint64
	out        []byte // a fuse_entry_out
	dirent     []byte
}

func (e *entry) node() uint64     { return order.Uint64(e.out) }
func (e *entry) position() uint64 { return order.Uint64(e.dirent[8:]) }
func (e *entry) name() string {
	return string(e.dirent[fuselink.DirentSize:][:order.Uint32(e.dirent[16:])])
}

func (a *answers) parseDirectory(rest []byte) *directory {
	d := &directory{size: len(rest)}
	for len(rest) > 0 {
		e := entry{references: order.Uint64(rest), out: rest[8:][:fuselink.EntrySize]}
		rest = rest[8+fuselink.EntrySize:]
		size := fuselink.DirentSize + fuselink.Padded(int(order.Uint32(rest[16:])))
		e.dirent, rest = rest[:size], rest[size:]
		d.listing = append(d.listing, e)
	}
	d.size += len(d.listing) * entryOverhead
	d.names = make(map[string]*entry, len(d.listing))
	for i := range d.listing {
		e := &d.listing[i]
		d.names[e.name()] = e
		if e.references > 0 {
			a.entries[e.node()] = e
		}
	}
	return d
}

// release returns an entry's remaining references to the server.
func (a *answers) release(e *entry) {
	if e != nil && e.references > 0 {
		a.forget(e.node(), e.references)
		e.references = 0
		delete(a.entries, e.node())
	}
}

func (a *answers) dropName(d *directory, name string) {
	if d != nil {
		a.release(d.names[name])
		d.names[name], d.listing = nil, nil
	}
}

func (a *answers) dropDirectory(n *nodeAnswers) {
	if n.directory != nil {
		for _, e := range n.directory.names {
			a.release(e)
		}
		n.directory = nil
	}
}

// use appends an entry to the reply, which spends one reference. It caches the attributes for the GETATTR after a read.
func (a *answers) use(e *entry) bool {
	if e == nil || e.references == 0 {
		return false
	}
	e.references--
	if e.references == 0 {
		delete(a.entries, e.node())
	}
	a.reply = append(a.reply, e.out...)
	n := a.findOrAdd(e.node())
	if n.attributes == nil {
		// A fuse_attr_out has the timeout's seconds and nanoseconds, padding, and the attributes.
		n.attributes, n.getattrDue = slices.Concat(e.out[24:32], e.out[36:40], make([]byte, 4), e.out[40:]), false
	}
	a.account(n)
	return true
}

func (a *answers) lookup(dir *nodeAnswers, name string) bool {
	if name != dir.absent {
		if dir.directory == nil || len(name) > unix.NAME_MAX {
			return false
		}
		if e, listed := dir.directory.names[name]; listed {
			return a.use(e)
		}
	}
	var absent [fuselink.EntrySize]byte
	order.PutUint64(absent[16:], absentSeconds)
	a.reply = append(a.reply, absent[:]...)
	return true
}

// list appends the entries after a position to the reply, as many as fit in room.
func (a *answers) list(d *directory, after uint64, room int, plus bool) bool {
	if d == nil || d.listing == nil {
		return false
	}
	for i := sort.Search(len(d.listing), func(i int) bool { return d.listing[i].position() > after }); i < len(d.listing); i++ {
		e := &d.listing[i]
		room -= len(e.dirent)
		if plus {
			room -= fuselink.EntrySize
		}
		if room < 0 {
			break
		}
		if plus && !a.use(e) {
			a.reply = append(a.reply, make([]byte, fuselink.EntrySize)...) // An empty entry makes the kernel look the name up.
		}
		a.reply = append(a.reply, e.dirent...)
	}
	return true
}
