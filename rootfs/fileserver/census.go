package fileserver

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxCounted bounds the files with several names that are remembered.
	maxCounted = 64 << 10
	// maxCensusDepth bounds the descriptors that a census holds.
	maxCensusDepth = 256
	// clockTick is how far a file's times may lag behind the clock.
	clockTick = 20 * time.Millisecond
)

// census is what in the sealed directories can be reached without passing through them: the top of another share, or
// a file with several names. It reads every directory, so it is taken only for a request that depends on it.
type census struct {
	found map[inode]string
	// sought is a file that was looked for whatever its number of names.
	sought inode
	// partial is set if found had no room for some.
	partial bool
	// cutShort is set if the search for a pattern has left directories out.
	cutShort       bool
	began, expires time.Time
}

// aroundShare returns the rule of a sealed directory that the whole of a share lies in.
func (g *guard) aroundShare(e *exported) string {
	if g.census.found == nil {
		if e.Root || !slices.ContainsFunc(g.trees, func(t tree) bool { return !g.has(e, t) }) {
			return ""
		}
		g.takeCensus(inode{})
	}
	return g.census.found[e.top.inode()]
}

func (g *guard) has(e *exported, t tree) bool {
	through, _ := g.shareAt(t.spot)
	return through == e
}

// byOtherName returns the rule of a sealed directory that has a name for a file.
// n is nil if the guest does not know the file.
func (g *guard) byOtherName(n *node, st *unix.Statx_t) string {
	c, file := &g.census, inodeOf(st)
	// A new name changes a file's ctime, as the guest's own writes do.
	linked := nanos(st.Ctime) >= c.began.Add(-clockTick).UnixNano() && (n == nil || stampOf(st) != n.ours && n.writing == 0)
	if time.Now().After(c.expires) || c.found[file] == "" && (linked || c.sought != file && (st.Nlink == 1 || c.partial)) {
		g.takeCensus(file)
	}
	return c.found[file]
}

func (g *guard) takeCensus(sought inode) {
	g.census = census{found: map[inode]string{}, sought: sought, began: time.Now()}
	wanted := map[inode]bool{sought: true}
	for _, e := range g.fs.exports {
		wanted[e.top.inode()] = true
	}
	for _, t := range g.trees {
		g.with(t.spot, func(fd int) error { return g.count(fd, t.rule, wanted, maxCensusDepth) })
	}
	if g.hiding != nil {
		g.hiding.search(wanted)
	}
	g.census.expires = expiry(g.census.began)
}

func (g *guard) count(dirFD int, rule string, wanted map[inode]bool, depth int) error {
	if depth == 0 {
		return unix.EMFILE
	}
	entries, err := g.fs.children(dirFD)
	for _, e := range entries {
		st, err := statAt(dirFD, e.Name)
		if g.note(err); err != nil {
			continue
		}
		if g.record(st, rule, wanted); isFolder(st) {
			fd, err := openAt(dirFD, e.Name, unix.O_PATH, 0)
			if err == nil {
				err = g.count(fd, rule, wanted, depth-1)
				closeFD(fd)
			}
			g.note(err)
		}
	}
	return err
}

// record notes a file in a sealed directory, if there may be another way to it.
func (g *guard) record(st *unix.Statx_t, rule string, wanted map[inode]bool) {
	switch file := inodeOf(st); {
	case !wanted[file] && (isFolder(st) || st.Nlink == 1):
	case wanted[file] || len(g.census.found) < maxCounted:
		g.census.found[file] = rule
	default:
		g.census.partial = true
	}
}
