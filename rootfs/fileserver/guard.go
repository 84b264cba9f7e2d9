package fileserver

import (
	"math"
	"path"
	"slices"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

const (
	// maxExplored bounds the directories and links that are followed below one entry, or for one repository.
	maxExplored = 4096
	// maxGuardWatches bounds the directories that one guard watches.
	maxGuardWatches = 16 << 10
)

// guard turns a set of paths into the host's inodes and the names that lead to them, which are the same through
// every share. It has an inotify instance of its own, and reads that before each decision, so it acts on no state
// older than the request.
type guard struct {
	entries      []string
	git          bool
	repositories map[spot]bool // work trees and git directories
	events       int           // -1 if the host had no inotify instance left
	stale        bool
	hiding       *hiding // set if its paths are hidden as well as protected
	survey
}

// survey is what the paths led to when they were last followed.
type survey struct {
	walker
	sealed map[inode]string // protected files, and directories with all that is in them; the value is the rule
	held   map[inode]string // those, and whatever lies on the way to them
	pins   map[place]pin    // the names of what is held
	absent map[place]pin    // the first missing name of each path, folded
	trees  []tree           // the sealed directories
	beside map[inode]string // the directories that have a protected regular file, other than git's
	census census

	gitDirs map[inode]bool
	closed  map[inode]bool // directories whose own entries are fixed
	read    map[reading]bool

	budget    int
	explored  map[spot]bool
	interests map[spot]*interest
	watches   map[int32][]*interest
	blind     bool // some change would raise no event
	expires   time.Time
}

// place is a name in a directory.
type place struct {
	dir  inode
	name string
}

type pin struct {
	rule string
	last bool // it is the protected name itself
}

type tree struct {
	spot
	rule string
}

// interest is which of a directory's events outdate the survey.
type interest struct {
	mask  uint32
	all   bool
	names map[string]bool // folded
}

// newGuard returns a guard for all shares, or for the read-only parts of only one.
func newGuard(fs *filesystem, only *exported, entries []string) *guard {
	g := &guard{entries: entries, git: slices.Contains(entries, share.Git), repositories: map[spot]bool{}, stale: true}
	g.fs, g.only = fs, only
	g.events, _ = unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK) // Without it no watch can be added.
	return g
}

func (g *guard) close() {
	if g != nil && g.events >= 0 {
		closeFD(g.events)
	}
}

// refresh follows the paths again if they may lead elsewhere by now.
func (g *guard) refresh() error {
	g.readEvents()
	if !g.stale && g.failure == nil && (!g.blind || time.Now().Before(g.expires)) {
		return nil
	}
	began, old := time.Now(), g.watches
	g.stale, g.survey = false, survey{
		walker: walker{fs: g.fs, only: g.only, steps: map[spot]step{}},
		sealed: map[inode]string{}, held: map[inode]string{}, pins: map[place]pin{}, absent: map[place]pin{},
		beside: map[inode]string{}, gitDirs: map[inode]bool{}, closed: map[inode]bool{}, read: map[reading]bool{},
		explored: map[spot]bool{}, interests: map[spot]*interest{}, watches: map[int32][]*interest{},
	}
	for _, entry := range g.entries {
		if g.only != nil {
			g.seal(g.only.spot(entry), readOnlyRule+entry)
		} else if entry != share.Git {
			for _, container := range g.fs.containers() {
				g.budget = maxExplored
				g.seal(spot{path: entry, container: container}, entry)
			}
		}
	}
	if g.hiding != nil {
		g.hiding.follow()
	}
	for dir := range g.repositories {
		g.repository(dir)
	}
	for wd := range old {
		if g.watches[wd] == nil {
			_, _ = unix.InotifyRmWatch(g.events, uint32(wd)) // It has gone already if the directory has.
		}
	}
	g.expires = expiry(began)
	return g.failure
}

// expiry is when to repeat work that no event asks for. That takes a tenth of the time at most.
func expiry(began time.Time) time.Time {
	return time.Now().Add(max(shortTimeout, 10*time.Since(began)))
}

func (g *guard) readEvents() {
	var buf [4096]byte
	for {
		n, err := unix.Read(g.events, buf[:])
		if err != nil {
			return
		}
		for events := buf[:n]; len(events) > 0 && !g.stale; {
			wd, mask, name := nextEvent(&events)
			g.stale = mask&unix.IN_Q_OVERFLOW != 0 || slices.ContainsFunc(g.watches[wd], func(i *interest) bool {
				return i.all || name == "" || i.names[fold(name)]
			})
		}
	}
}

// observe watches a directory. That comes before the look, so that no change falls between the two.
func (g *guard) observe(dir spot, mask uint32) *interest {
	i := g.interests[dir]
	if i == nil {
		i = &interest{names: map[string]bool{}}
		g.interests[dir] = i
	}
	if i.mask&mask == mask {
		return i
	}
	i.mask |= mask
	g.with(dir, func(fd int) error {
		var disk unix.Statfs_t
		if len(g.watches) >= maxGuardWatches || unix.Fstatfs(fd, &disk) != nil || slices.Contains(unwatchedFilesystems, disk.Type) {
			g.blind = true
		} else if wd, err := unix.InotifyAddWatch(g.events, g.fs.path(fd), mask|unix.IN_MASK_ADD); err != nil {
			g.blind = true
		} else {
			g.watches[int32(wd)] = append(g.watches[int32(wd)], i)
		}
		return nil
	})
	return i
}

// hold fixes each name on the way to s, and returns where that ends. With last, the final name cannot be made either.
func (g *guard) hold(s spot, rule string, last bool) spot {
	return g.resolve(s, func(at spot, rest string) {
		// The runtime in the guest has to make a mount point.
		if _, inside := g.shareAt(at); inside == "." && !at.onHost {
			return
		}
		dir, name := g.step(at.parent()), path.Base(at.path)
		if dir.kind != unix.S_IFDIR {
			return
		}
		g.observe(at.parent(), nameEvents).names[fold(name)] = true
		found, pins := g.step(at), g.pins
		if found.kind == 0 {
			pins, name = g.absent, fold(name)
		} else if g.held[found.inode] == "" {
			g.held[found.inode] = rule
		}
		if p := (place{dir.inode, name}); !pins[p].last {
			pins[p] = pin{rule, last && rest == ""}
		}
		if found.kind == unix.S_IFLNK && last {
			g.sealed[found.inode] = rule
			g.sealOnHost(at, rest, rule)
		}
	})
}

// seal protects whatever s leads to, and returns where that is.
func (g *guard) seal(s spot, rule string) spot {
	at := g.hold(s, rule, true)
	found := g.step(at)
	if found.kind == unix.S_IFDIR && g.sealed[found.inode] == "" {
		g.trees, g.census = append(g.trees, tree{at, rule}), census{}
	}
	if found.kind != 0 {
		g.sealed[found.inode], g.held[found.inode] = rule, rule
	}
	if found.kind == unix.S_IFREG && rule != share.Git && g.hiding == nil {
		g.beside[g.step(at.parent()).inode] = rule
	}
	if g.only != nil || g.explored[at] {
		return at
	}
	g.explored[at] = true
	g.sealOnHost(at, "", rule)
	// A link in a hidden directory is out of sight itself, and its target may be any file that the container needs.
	if found.kind == unix.S_IFDIR && g.hiding == nil {
		g.sealLinks(at, rule)
	}
	for _, e := range g.fs.exports {
		if _, inside := below(e.realTarget, at.path); inside && !at.onHost && !e.Common && e.Container == at.container {
			g.seal(e.spot(e.realTarget), rule)
		}
	}
	return at
}

// sealOnHost protects the host's path for a place in a bind. Another share may have the directories above it.
func (g *guard) sealOnHost(at spot, rest, rule string) {
	if e, inside := g.shareAt(at); e != nil && !e.Root && !at.onHost && g.only == nil {
		g.seal(spot{path: path.Join(e.realSource, inside) + "/" + rest, onHost: true}, rule)
	}
}

// sealLinks protects what the links in a protected directory lead to.
func (g *guard) sealLinks(dir spot, rule string) {
	for _, e := range g.entriesOf(dir) {
		if e.Mode != unix.S_IFLNK && e.Mode != unix.S_IFDIR {
			continue
		}
		if g.budget--; g.budget < 0 {
			return
		}
		if e.Mode == unix.S_IFLNK {
			g.seal(dir.join(e.Name), rule)
		} else {
			g.sealLinks(dir.join(e.Name), rule)
		}
	}
}

// entriesOf lists a directory, any change to which then outdates the survey.
func (g *guard) entriesOf(dir spot) (entries []fuse.DirEntry) {
	g.observe(dir, nameEvents).all = true
	g.with(dir, func(fd int) (err error) {
		entries, err = g.fs.children(fd)
		return err
	})
	return entries
}

// children returns the names and kinds in a directory.
func (fs *filesystem) children(fd int) ([]fuse.DirEntry, error) {
	entries, err := fs.readNames(fs.exports[0].top, fd, math.MaxInt) // The node matters only to the inode numbers.
	entries = slices.DeleteFunc(entries, func(e fuse.DirEntry) bool { return !validName(e.Name) })
	for i, e := range entries {
		if e.Mode == 0 { // Not every filesystem lists kinds.
			if st, err := statAt(fd, e.Name); err == nil {
				entries[i].Mode = uint32(st.Mode & unix.S_IFMT)
			}
		}
	}
	return entries, err
}
