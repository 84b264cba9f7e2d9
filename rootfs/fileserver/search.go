package fileserver

import (
	"cmp"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

const (
	// maxAliases bounds how many hard-linked files an aliasIndex records.
	maxAliases = 64 << 10
	// maxSearchDepth bounds the depth of a directory search, which holds one descriptor for each level.
	maxSearchDepth = 256
	// clockTick is how far a file's timestamps may lag behind the clock.
	clockTick = 20 * time.Millisecond
)

// aliasIndex lists the files in sealed directories that can be reached by another path: hard-linked files, and the tops of other
// shares. Building it reads every sealed directory, so it is built only when a request depends on it.
type aliasIndex struct {
	found map[inode]string // the rule for each file
	// sought is a file that the last search looked for regardless of its link count.
	sought inode
	// partial is set if found reached maxAliases.
	partial bool
	// cutShort is set if the search for patterns skipped some directories.
	cutShort       bool
	began, expires time.Time
}

// ruleAroundShare returns the rule of a sealed directory that contains a whole share.
func (g *guard) ruleAroundShare(e *servedShare) string {
	if g.aliases.found == nil {
		if e.Root || !slices.ContainsFunc(g.sealedDirs, func(t sealedDir) bool { return g.shareOf(t.scopedPath) != e }) {
			return ""
		}
		g.indexAliases(inode{})
	}
	return g.aliases.found[e.top.inode()]
}

// ruleByHardLink returns the rule of a sealed directory that has a link to the file. n is nil if the file has no node.
func (g *guard) ruleByHardLink(n *node, st *unix.Statx_t) string {
	c, file := &g.aliases, inodeOf(st)
	// A new hard link changes a file's ctime, but so do the guest's own writes.
	linked := nanos(st.Ctime) >= c.began.Add(-clockTick).UnixNano() && (n == nil || stampOf(st) != n.guestStamp && n.writing == 0)
	if time.Now().After(c.expires) || c.found[file] == "" && (linked || c.sought != file && (st.Nlink == 1 || c.partial)) {
		g.indexAliases(file)
	}
	return c.found[file]
}

func (g *guard) indexAliases(sought inode) {
	g.aliases = aliasIndex{found: map[inode]string{}, sought: sought, began: time.Now()}
	wanted := map[inode]bool{sought: true}
	for _, e := range g.fs.exports {
		wanted[e.top.inode()] = true
	}
	for _, t := range g.sealedDirs {
		g.with(t.scopedPath, func(fd int) error { return g.indexDirectory(fd, t.rule, wanted, maxSearchDepth) })
	}
	if g.hider != nil {
		g.hider.indexPatterns(wanted)
	}
	g.aliases.expires = expiry(g.aliases.began)
}

// indexDirectory records the aliases below a sealed directory.
func (g *guard) indexDirectory(dirFD int, rule string, wanted map[inode]bool, depth int) error {
	if depth == 0 {
		return unix.EMFILE
	}
	entries, err := g.fs.children(dirFD)
	for _, e := range entries {
		st, err := statAt(dirFD, e.Name)
		g.noteError(err)
		if err != nil {
			continue
		}
		g.recordAlias(st, rule, wanted)
		if isDirectory(st) {
			fd, err := openAt(dirFD, e.Name, unix.O_PATH, 0)
			if err == nil {
				err = g.indexDirectory(fd, rule, wanted, depth-1)
				closeFD(fd)
			}
			g.noteError(err)
		}
	}
	return err
}

// recordAlias records a file in a sealed directory, if another path may lead to it.
func (g *guard) recordAlias(st *unix.Statx_t, rule string, wanted map[inode]bool) {
	switch file := inodeOf(st); {
	case !wanted[file] && (isDirectory(st) || st.Nlink == 1):
	case wanted[file] || len(g.aliases.found) < maxAliases:
		g.aliases.found[file] = rule
	default:
		g.aliases.partial = true
	}
}

const (
	// maxMatchedDirectories bounds one search for the names that patterns match.
	maxMatchedDirectories = 200_000
	// tooManyDirectories is the rule that refuses a request which only a longer search could have allowed.
	tooManyDirectories = "(too many directories to search)"
)

// search is one walk through a directory tree to find the hidden files in it.
type search struct {
	fs     *filesystem
	budget int
	// found is called for each hidden entry, and entered for each visible directory. Hidden directories are not entered.
	found   func(s visibility, fd int, st *unix.Statx_t)
	entered func(s visibility)
	// cutShort is set if a directory was skipped.
	cutShort bool
}

func (w *search) walk(dir visibility, dirFD, depth int) {
	w.budget--
	if w.budget < 0 || depth == 0 {
		w.cutShort = true
		return
	}
	entries, err := w.fs.children(dirFD)
	w.noteError(err)
	for _, entry := range entries {
		// Most files are ruled out by name, which saves a system call for each.
		if entry.Mode != unix.S_IFDIR && dir.enter(entry.Name, nil).rule == "" {
			continue
		}
		fd, st, err := openPath(dirFD, entry.Name)
		if err != nil {
			w.noteError(err)
			continue
		}
		if s := dir.enter(entry.Name, st); s.rule != "" {
			w.found(s, fd, st)
		} else if isDirectory(st) && (s.inode.device == dir.inode.device || !isGenerated(fd)) {
			w.entered(s)
			w.walk(s, fd, depth-1)
		}
		closeFD(fd)
	}
}

func (w *search) noteError(err error) { w.cutShort = w.cutShort || err != nil && !isGone(err) }

// isGenerated reports whether a file is on a filesystem such as /proc or /sys, which is large and has no hard links.
func isGenerated(fd int) bool {
	var disk unix.Statfs_t
	return unix.Fstatfs(fd, &disk) == nil && share.IsGenerated(disk.Type)
}

// indexPatterns adds the files that patterns match to the aliasIndex. It also finds the shares that lie in other shares.
func (h *hider) indexPatterns(wanted map[inode]bool) {
	if !h.hasPatterns() {
		return
	}
	h.around = nil
	around := map[inode]visibility{}
	note := func(s visibility) {
		if known := around[s.inode]; wanted[s.inode] {
			around[s.inode] = visibility{paths: union(known.paths, s.paths...), rule: cmp.Or(known.rule, s.rule)}
		}
	}
	w := search{fs: h.fs, budget: maxMatchedDirectories, entered: note, found: func(s visibility, fd int, st *unix.Statx_t) {
		h.recordAlias(st, s.rule, wanted)
		if isDirectory(st) {
			h.noteError(h.indexDirectory(fd, s.rule, wanted, maxSearchDepth))
		}
	}}
	for _, start := range h.searchRoots() {
		fd := start.share.top.fd
		if start.rest != "." {
			var err error
			if fd, err = openAt(fd, start.rest, unix.O_PATH, 0); err != nil {
				w.noteError(err)
				continue
			}
		}
		if st, err := statFD(fd); err == nil && start.rule != "" {
			w.found(start, fd, st)
		} else if err == nil && isDirectory(st) {
			w.walk(start, fd, maxSearchDepth)
		}
		if start.rest != "." {
			closeFD(fd)
		}
	}
	for _, e := range h.fs.exports {
		note(visibility{inode: e.top.inode(), rule: h.aliases.found[e.top.inode()]})
		// Comparing the sources works even where the search was cut short.
		for _, outer := range h.fs.exports {
			if rest, inside := below(e.realSource, outer.realSource); inside && !outer.Root && !e.Root {
				s := h.policyTop(outer).descend(rest, nil)
				s.inode = e.top.inode()
				note(s)
			}
		}
	}
	h.around, h.aliases.cutShort = around, w.cutShort
}

// policyTop is like top, for a descent that ignores the share's covers.
func (h *hider) policyTop(e *servedShare) visibility {
	s := h.top(e)
	s.ignoresCovers = true
	return s
}

// searchRoots returns the directories in which a pattern can match.
func (h *hider) searchRoots() (starts []visibility) {
	inAnyBind := slices.ContainsFunc(h.rules, func(rule hideRule) bool { return rule.InAnyBind() })
	var whole []*servedShare
	for _, e := range h.fs.exports {
		belowBase := slices.ContainsFunc(h.bases, func(base scopedPath) bool {
			_, inside := below(e.realTarget, base.path)
			return inside && base.container == e.Container
		}) || slices.ContainsFunc(h.rules, func(rule hideRule) bool { // The path to a mount point may not exist yet.
			_, inside := below(e.Target, rule.Base())
			return inside && rule.IsPattern()
		})
		if !e.Common && !e.Provided && (belowBase || inAnyBind && !e.Root) {
			// The containers of a pod often mount the same volume. One search is enough, because its top has all their paths.
			if !slices.ContainsFunc(whole, func(other *servedShare) bool { return other.top.inode() == e.top.inode() }) {
				starts = append(starts, h.policyTop(e))
			}
			whole = append(whole, e)
		}
	}
	for _, base := range h.bases {
		if e, rest := h.shareAt(base); e != nil && !slices.Contains(whole, e) {
			starts = append(starts, h.policyTop(e).descend(rest, nil))
		}
	}
	return starts
}

// hiddenBelow returns a rule that would hide something in the directory fd, if that directory were at dir.
func (fs *filesystem) hiddenBelow(dir visibility, fd int) (rule string) {
	dir.hypothetical = true
	w := search{fs: fs, budget: maxMatchedDirectories, entered: func(visibility) {}}
	w.found = func(s visibility, _ int, _ *unix.Statx_t) { rule, w.budget = s.rule, 0 }
	w.walk(dir, fd, maxSearchDepth)
	if rule == "" && w.cutShort {
		return tooManyDirectories
	}
	return rule
}
