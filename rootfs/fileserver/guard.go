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

// guard resolves a set of paths to the host's inodes and the names that lead to them, which are the same through every share. It
// reads its own inotify instance before each decision, so it never acts on state older than the request.
type guard struct {
	entries      []string
	git          bool
	repositories map[scopedPath]bool // work trees and git directories
	events       int                 // -1 if the host had no inotify instance left
	stale        bool
	hider        *hider // set if the paths are hidden as well as protected
	resolvedPaths
}

// resolvedPaths is the result of the last time that a guard resolved its paths. Strings in the maps are rule names.
type resolvedPaths struct {
	resolver
	sealed     map[inode]string  // protected files, and directories that are protected with all their contents
	pinned     map[inode]string  // the sealed files, and the directories and links on the way to them
	pins       map[inodeName]pin // the names of the pinned files
	absent     map[inodeName]pin // the first missing name of each path, folded
	sealedDirs []sealedDir       // the sealed directories
	draftDirs  map[inode]string  // directories that contain a protected regular file, except git's files
	aliases    aliasIndex

	gitDirs        map[inode]bool
	frozenDirs     map[inode]bool // directories in which no entry may change
	visitedGitDirs map[gitLocation]bool

	budget    int // how many more directories, links and includes may be followed
	explored  map[scopedPath]bool
	filters   map[scopedPath]*watchFilter
	watches   map[int32][]*watchFilter
	unwatched bool // some change would raise no event, so the result expires
	expires   time.Time
}

// inodeName is a name in a directory, with the directory given by its inode.
type inodeName struct {
	dir  inode
	name string
}

type pin struct {
	rule string
	last bool // this is the protected name itself, and not a name on the way to it
}

type sealedDir struct {
	scopedPath
	rule string
}

// watchFilter selects the events of a directory that make the guard stale.
type watchFilter struct {
	mask  uint32
	all   bool
	names map[string]bool // folded
}

// newGuard returns a guard for all shares or, if only is set, for the read-only parts of that share.
func newGuard(fs *filesystem, only *servedShare, entries []string) *guard {
	g := &guard{entries: entries, git: slices.Contains(entries, share.Git), repositories: map[scopedPath]bool{}, stale: true}
	g.fs, g.only = fs, only
	g.events, _ = unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK) // If this fails, observe fails too and sets unwatched.
	return g
}

func (g *guard) close() {
	if g != nil && g.events >= 0 {
		closeFD(g.events)
	}
}

// refresh resolves the paths again if they may now lead to other files.
func (g *guard) refresh() error {
	g.readEvents()
	if !g.stale && g.failure == nil && (!g.unwatched || time.Now().Before(g.expires)) {
		return nil
	}
	began, old := time.Now(), g.watches
	g.stale, g.resolvedPaths = false, resolvedPaths{
		resolver: resolver{fs: g.fs, only: g.only, infos: map[scopedPath]pathInfo{}},
		sealed:   map[inode]string{}, pinned: map[inode]string{}, pins: map[inodeName]pin{}, absent: map[inodeName]pin{},
		draftDirs: map[inode]string{}, gitDirs: map[inode]bool{}, frozenDirs: map[inode]bool{}, visitedGitDirs: map[gitLocation]bool{},
		explored: map[scopedPath]bool{}, filters: map[scopedPath]*watchFilter{}, watches: map[int32][]*watchFilter{},
	}
	for _, entry := range g.entries {
		if g.only != nil {
			g.seal(g.only.containerPath(entry), readOnlyRule+entry)
		} else if entry != share.Git {
			for _, container := range g.fs.containers() {
				g.budget = maxExplored
				g.seal(scopedPath{path: entry, container: container}, entry)
			}
		}
	}
	if g.hider != nil {
		g.hider.resolveEntries()
	}
	for dir := range g.repositories {
		g.protectRepository(dir)
	}
	for wd := range old {
		if g.watches[wd] == nil {
			_, _ = unix.InotifyRmWatch(g.events, uint32(wd)) // The watch is already gone if its directory is.
		}
	}
	g.expires = expiry(began)
	return g.failure
}

// expiry returns when to repeat work that no event triggers, so that the work takes at most a tenth of the time.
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
			wd, e := nextEvent(&events)
			g.stale = e.mask&unix.IN_Q_OVERFLOW != 0 || slices.ContainsFunc(g.watches[wd], func(i *watchFilter) bool {
				return i.all || e.name == "" || i.names[fold(e.name)]
			})
		}
	}
}

// observe watches a directory. Callers watch before they read the directory, so that no change is missed.
func (g *guard) observe(dir scopedPath, mask uint32) *watchFilter {
	i := g.filters[dir]
	if i == nil {
		i = &watchFilter{names: map[string]bool{}}
		g.filters[dir] = i
	}
	if i.mask&mask == mask {
		return i
	}
	i.mask |= mask
	g.with(dir, func(fd int) error {
		if len(g.watches) >= maxGuardWatches || !raisesEvents(fd) {
			g.unwatched = true
		} else if wd, err := unix.InotifyAddWatch(g.events, g.fs.path(fd), mask|unix.IN_MASK_ADD); err != nil {
			g.unwatched = true
		} else {
			g.watches[int32(wd)] = append(g.watches[int32(wd)], i)
		}
		return nil
	})
	return i
}

// pinPath keeps each name on the way to s from changing, and returns where s leads. With last, a missing final name cannot be
// created either.
func (g *guard) pinPath(s scopedPath, rule string, last bool) scopedPath {
	return g.resolve(s, func(at scopedPath, rest string) {
		// The OCI runtime in the guest must be able to create a mount point.
		if _, inside := g.shareAt(at); inside == "." && !at.onHost {
			return
		}
		dir, name := g.info(at.parent()), path.Base(at.path)
		if dir.kind != unix.S_IFDIR {
			return
		}
		g.observe(at.parent(), nameEvents).names[fold(name)] = true
		found, pins := g.info(at), g.pins
		if found.kind == 0 {
			pins, name = g.absent, fold(name)
		} else if g.pinned[found.inode] == "" {
			g.pinned[found.inode] = rule
		}
		if p := (inodeName{dir.inode, name}); !pins[p].last {
			pins[p] = pin{rule, last && rest == ""}
		}
		if found.kind == unix.S_IFLNK && last {
			g.sealed[found.inode] = rule
			g.sealOnHost(at, rest, rule)
		}
	})
}

// seal protects the file or directory that s leads to, and returns its resolved path.
func (g *guard) seal(s scopedPath, rule string) scopedPath {
	at := g.pinPath(s, rule, true)
	found := g.info(at)
	if found.kind == unix.S_IFDIR && g.sealed[found.inode] == "" {
		g.sealedDirs, g.aliases = append(g.sealedDirs, sealedDir{at, rule}), aliasIndex{}
	}
	if found.kind != 0 {
		g.sealed[found.inode], g.pinned[found.inode] = rule, rule
	}
	if found.kind == unix.S_IFREG && rule != share.Git && g.hider == nil {
		g.draftDirs[g.info(at.parent()).inode] = rule
	}
	if g.only != nil || g.explored[at] {
		return at
	}
	g.explored[at] = true
	g.sealOnHost(at, "", rule)
	// A link in a hidden directory is not followed: it is hidden itself, and the container may need its target.
	if found.kind == unix.S_IFDIR && g.hider == nil {
		g.sealLinks(at, rule)
	}
	for _, e := range g.fs.exports {
		if _, inside := below(e.realTarget, at.path); inside && !at.onHost && !e.Common && e.Container == at.container {
			g.seal(e.containerPath(e.realTarget), rule)
		}
	}
	return at
}

// sealOnHost also protects the host path of a file in a bind mount, because another share may contain its parents.
func (g *guard) sealOnHost(at scopedPath, rest, rule string) {
	if e, inside := g.shareAt(at); e != nil && !e.Root && !at.onHost && g.only == nil {
		g.seal(scopedPath{path: path.Join(e.realSource, inside) + "/" + rest, onHost: true}, rule)
	}
}

// sealLinks protects the targets of the symbolic links in a protected directory.
func (g *guard) sealLinks(dir scopedPath, rule string) {
	for _, e := range g.watchEntries(dir) {
		if e.Mode != unix.S_IFLNK && e.Mode != unix.S_IFDIR {
			continue
		}
		g.budget--
		if g.budget < 0 {
			return
		}
		if e.Mode == unix.S_IFLNK {
			g.seal(dir.join(e.Name), rule)
		} else {
			g.sealLinks(dir.join(e.Name), rule)
		}
	}
}

// watchEntries lists a directory. Any later change to its entries makes the guard stale.
func (g *guard) watchEntries(dir scopedPath) (entries []fuse.DirEntry) {
	g.observe(dir, nameEvents).all = true
	g.with(dir, func(fd int) (err error) {
		entries, err = g.fs.children(fd)
		return err
	})
	return entries
}

// children returns the names and file types in a directory.
func (fs *filesystem) children(fd int) ([]fuse.DirEntry, error) {
	entries, err := fs.readNames(fs.exports[0].top, fd, math.MaxInt) // The node affects only the inode numbers.
	entries = slices.DeleteFunc(entries, func(e fuse.DirEntry) bool { return !validName(e.Name) })
	for i, e := range entries {
		if e.Mode == 0 { // Some filesystems do not report file types in listings.
			if st, err := statAt(fd, e.Name); err == nil {
				entries[i].Mode = uint32(st.Mode & unix.S_IFMT)
			}
		}
	}
	return entries, err
}
