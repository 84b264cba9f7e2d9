package fileserver

import (
	"cmp"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

const (
	// maxMatchedDirectories bounds one search for the names that patterns match.
	maxMatchedDirectories = 200_000
	// tooManyDirectories is the rule for what a search would have had to go further to allow.
	tooManyDirectories = "(too many directories to search)"
)

// search is one walk through directories, to find what is hidden in them.
type search struct {
	fs     *filesystem
	budget int
	// found gets each hidden entry, and entered each other directory. The search does not go into a hidden one.
	found   func(s sight, fd int, st *unix.Statx_t)
	entered func(s sight)
	// cutShort is set if a directory was left out.
	cutShort bool
}

func (w *search) walk(dir sight, dirFD, depth int) {
	if w.budget--; w.budget < 0 || depth == 0 {
		w.cutShort = true
		return
	}
	entries, err := w.fs.children(dirFD)
	w.note(err)
	for _, entry := range entries {
		// Most files are ruled out by their names, which saves a call for each.
		if entry.Mode != unix.S_IFDIR && dir.enter(entry.Name, nil).rule == "" {
			continue
		}
		fd, err := openAt(dirFD, entry.Name, unix.O_PATH, 0)
		if w.note(err); err != nil {
			continue
		}
		st, err := statFD(fd)
		if w.note(err); err == nil {
			w.visit(dir, entry.Name, fd, st, depth)
		}
		closeFD(fd)
	}
}

func (w *search) visit(dir sight, name string, fd int, st *unix.Statx_t, depth int) {
	s := dir.enter(name, st)
	if s.rule != "" {
		w.found(s, fd, st)
	} else if isFolder(st) && (s.inode.device == dir.inode.device || !isGenerated(fd)) {
		w.entered(s)
		w.walk(s, fd, depth-1)
	}
}

func (w *search) note(err error) { w.cutShort = w.cutShort || err != nil && !isGone(err) }

// isGenerated reports whether a file is in /proc, /sys or the like. Those are large, and have no hard links.
func isGenerated(fd int) bool {
	var disk unix.Statfs_t
	return unix.Fstatfs(fd, &disk) == nil && share.IsGenerated(disk.Type)
}

// search is the part of a census that comes from the patterns. It also finds where the shares lie in one another.
func (h *hiding) search(wanted map[inode]bool) {
	if !h.hasPatterns() {
		return
	}
	h.around = nil
	around := map[inode]sight{}
	note := func(s sight) {
		if known := around[s.inode]; wanted[s.inode] {
			around[s.inode] = sight{paths: union(known.paths, s.paths), rule: cmp.Or(known.rule, s.rule)}
		}
	}
	w := search{fs: h.fs, budget: maxMatchedDirectories, entered: note, found: func(s sight, fd int, st *unix.Statx_t) {
		if h.record(st, s.rule, wanted); isFolder(st) {
			h.note(h.count(fd, s.rule, wanted, maxCensusDepth))
		}
	}}
	for _, start := range h.starts() {
		fd := start.share.top.fd
		if start.rest != "." {
			var err error
			if fd, err = openAt(fd, start.rest, unix.O_PATH, 0); err != nil {
				w.note(err)
				continue
			}
		}
		if st, err := statFD(fd); err == nil && start.rule != "" {
			w.found(start, fd, st)
		} else if err == nil && isFolder(st) {
			w.walk(start, fd, maxCensusDepth)
		}
		if start.rest != "." {
			closeFD(fd)
		}
	}
	for _, e := range h.fs.exports {
		note(sight{inode: e.top.inode(), rule: h.census.found[e.top.inode()]})
		// This holds where the walk was cut short too.
		for _, outer := range h.fs.exports {
			if rest, inside := below(e.realSource, outer.realSource); inside && !outer.Root && !e.Root {
				s := h.policyTop(outer).descend(rest, nil)
				s.inode = e.top.inode()
				note(s)
			}
		}
	}
	h.around, h.census.cutShort = around, w.cutShort
}

// policyTop is top, for a descent that ignores the share's covers.
func (h *hiding) policyTop(e *exported) sight {
	s := h.top(e)
	s.uncovered = true
	return s
}

// starts returns the directories in which a pattern can match.
func (h *hiding) starts() (starts []sight) {
	inAnyBind := slices.ContainsFunc(h.rules, func(rule hideRule) bool { return rule.InAnyBind() })
	var whole []*exported
	for _, e := range h.fs.exports {
		belowBase := slices.ContainsFunc(h.bases, func(base spot) bool {
			_, inside := below(e.realTarget, base.path)
			return inside && base.container == e.Container
		}) || slices.ContainsFunc(h.rules, func(rule hideRule) bool { // The way to a mount point may not exist yet.
			_, inside := below(e.Target, rule.Base())
			return inside && rule.IsPattern()
		})
		if !e.Common && !e.Provided && (belowBase || inAnyBind && !e.Root) {
			// The containers of a pod often mount the same volume, and its top has the paths of all.
			if !slices.ContainsFunc(whole, func(other *exported) bool { return other.top.inode() == e.top.inode() }) {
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

// hiddenBelow returns a rule that hides something in a directory, were that at the given place.
func (fs *filesystem) hiddenBelow(dir sight, fd int) (rule string) {
	dir.imagined = true
	w := search{fs: fs, budget: maxMatchedDirectories, entered: func(sight) {}}
	w.found = func(s sight, _ int, _ *unix.Statx_t) { rule, w.budget = s.rule, 0 }
	if w.walk(dir, fd, maxCensusDepth); rule == "" && w.cutShort {
		return tooManyDirectories
	}
	return rule
}
