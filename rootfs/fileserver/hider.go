package fileserver

import (
	"cmp"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

// hider applies the policy's `hide`. Its guard resolves the plain paths to inodes, and pins the names on the way to them.
// Patterns are matched against every path that a container has for a file.
type hider struct {
	*guard
	given []string
	rules []hideRule
	// links holds the symbolic links that a pattern has matched. Their targets are hidden too.
	links  map[scopedPath]string
	before everHidden
	// around holds the visibility of each share's top, as the last search found it inside other shares.
	around map[inode]visibility

	// resolveEntries sets the fields below.
	containerPaths map[inode][]string // the container paths of each share's top, and of each pattern's base directory
	bases          []scopedPath
	inRoot         bool // some entry leads into a container's root
}

type hideRule struct {
	share.Hidden
	folded share.Hidden
}

// hide replaces the hidden set, or applies it to new shares. The caller holds the lock.
func (fs *filesystem) hide(entries []string) {
	old := fs.hider
	if old == nil && len(entries) == 0 {
		return
	}
	changed := old == nil || !slices.Equal(old.given, entries)
	if changed {
		fs.hider = newHider(fs, entries, old)
	}
	if h := fs.hider; h != nil && h.refresh() == nil { // After a failure, each request retries the refresh and fails with it.
		h.indexAliases(inode{})
	}
	// A new share can add a hidden path for a file that the guest already knows through another share.
	fs.invalidateShares(func(e *servedShare) bool {
		return changed && old != nil && old.mayApply(e) || fs.hider != nil && fs.hider.mayApply(e) && (changed || !e.Root)
	})
	if changed && old != nil {
		old.close()
	}
}

// newHider returns nil if there are no entries. It keeps the files that old has hidden under entries that remain.
func newHider(fs *filesystem, entries []string, old *hider) *hider {
	if len(entries) == 0 {
		return nil
	}
	h := &hider{guard: newGuard(fs, nil, nil), given: entries, links: map[scopedPath]string{}, before: everHidden{}}
	h.hider = h
	for _, entry := range entries {
		h.rules = append(h.rules, hideRule{share.Hidden(entry), share.Hidden(foldPath(entry))})
	}
	if old != nil {
		for file, was := range old.before {
			if slices.Contains(entries, was.rule) {
				h.before[file] = was
			}
		}
	}
	return h
}

// invalidateShares invalidates everything that the guest has cached from the affected shares.
func (fs *filesystem) invalidateShares(affected func(*servedShare) bool) {
	if fs.initRequest == nil {
		return
	}
	b := &notices{inodes: map[*node]bool{}}
	for _, n := range fs.byID {
		if n.lookups > 0 && affected(n.key.share) {
			fs.invalidateWithNames(b, n)
		}
	}
	go fs.sendNotices(b.encode())
}

// mayApply reports whether the policy can hide anything in a share.
func (h *hider) mayApply(e *servedShare) bool {
	if !e.Root {
		return !e.Provided
	}
	return h.inRoot || h.failure != nil
}

// resolveEntries resolves the entries of `hide`, as a part of the guard's refresh.
func (h *hider) resolveEntries() {
	h.containerPaths, h.bases, h.inRoot = map[inode][]string{}, nil, false
	for _, e := range h.fs.exports {
		if !e.Common {
			h.addContainerPath(e.top.inode(), e.Target)
			h.addContainerPath(e.top.inode(), e.realTarget)
		}
		if !e.Root {
			h.addContainerPath(e.top.inode(), path.Base(e.realSource)) // Only a pattern for all bind mounts matches a relative path.
		}
	}
	for _, container := range h.fs.containers() {
		for _, rule := range h.rules {
			if !rule.InAnyBind() {
				h.resolveEntry(rule.Hidden, scopedPath{path: rule.Base(), container: container})
			}
		}
	}
	for link, rule := range h.links {
		if h.info(link).kind != unix.S_IFLNK {
			delete(h.links, link)
		} else if e := h.shareOf(h.resolve(link, nil)); e != nil && (!e.Root || h.isInRoot(link)) {
			h.hidePath(link, rule)
		}
	}
}

func (h *hider) resolveEntry(entry share.Hidden, base scopedPath) {
	var at scopedPath
	if entry.IsPattern() {
		at = h.pinPath(base, string(entry), false)
		if found := h.info(at); found.kind == unix.S_IFDIR {
			h.addContainerPath(found.inode, base.path)
			h.bases = append(h.bases, at)
		}
	} else {
		at = h.hidePath(base, string(entry))
	}
	h.inRoot = h.inRoot || h.isInRoot(base) || h.isInRoot(at)
}

// hidePath hides the file or directory that s leads to, and returns its resolved path.
func (h *hider) hidePath(s scopedPath, rule string) scopedPath {
	at := h.seal(s, rule)
	h.with(at, func(fd int) error {
		st, err := statFD(fd)
		if err == nil {
			h.before.add(st, rule)
		}
		return err
	})
	return at
}

func (h *hider) isInRoot(s scopedPath) bool {
	e := h.shareOf(s)
	return e != nil && e.Root
}

func (h *hider) addContainerPath(dir inode, name string) {
	h.containerPaths[dir] = union(h.containerPaths[dir], name)
}

// top returns the visibility of a share's top, considering only the policy.
func (h *hider) top(e *servedShare) visibility {
	file := e.top.inode()
	around := h.around[file]
	s := visibility{share: e, hider: h, rest: ".", inode: file, paths: union(around.paths, h.containerPaths[file]...)}
	s.rule = cmp.Or(h.sealed[file], around.rule)
	for _, name := range h.containerPaths[file] {
		for ; s.rule == "" && name != "/" && name != "."; name = path.Dir(name) {
			s.rule = h.match(e, name)
		}
	}
	return s
}

func union(a []string, b ...string) []string {
	a = slices.Clip(a)
	for _, name := range b {
		if !slices.Contains(a, name) {
			a = append(a, name)
		}
	}
	return a
}

// enter returns the container paths of a name in a directory, and the rule that hides the name.
func (h *hider) enter(dir visibility, name string, st *unix.Statx_t) (paths []string, rule string) {
	for _, parent := range dir.paths {
		paths = append(paths, path.Join(parent, name))
	}
	if st != nil {
		paths = union(paths, h.containerPaths[inodeOf(st)]...)
	}
	if rule = h.ruleByPath(dir, name, st); rule != "" {
		return paths, rule
	}
	for _, whole := range paths {
		if rule = h.match(dir.share, whole); rule != "" {
			h.noteMatch(dir, name, st, rule)
			return paths, rule
		}
	}
	if st == nil {
		return paths, ""
	}
	return paths, h.before.ruleFor(st)
}

// ruleByPath returns the rule of a plain path that leads to a name. A link on the way to a hidden file stays visible.
func (h *hider) ruleByPath(dir visibility, name string, st *unix.Statx_t) (rule string) {
	if p := h.pins[inodeName{dir.inode, name}]; p.last {
		rule = p.rule
	} else if p := h.absent[inodeName{dir.inode, fold(name)}]; p.last {
		return p.rule // The host may have created the file since the last refresh.
	} else if st != nil && !isLink(st) {
		rule = h.sealed[inodeOf(st)]
	}
	return rule
}

// match returns the entry that matches a path. Other spellings match too, because a filesystem may treat them as equal.
func (h *hider) match(e *servedShare, name string) string {
	folded := foldPath(name)
	for _, rule := range h.rules {
		if (!e.Root || !rule.InAnyBind()) && (rule.Matches(name) || rule.IsPattern() && rule.folded.Matches(folded)) {
			return string(rule.Hidden)
		}
	}
	return ""
}

func foldPath(name string) string {
	parts := strings.Split(name, "/")
	for i, part := range parts {
		parts[i] = cmp.Or(fold(part), part)
	}
	return strings.Join(parts, "/")
}

// noteMatch records a file that a pattern has matched. For a symbolic link, the next refresh resolves the target.
func (h *hider) noteMatch(dir visibility, name string, st *unix.Statx_t, rule string) {
	if st == nil || dir.hypothetical {
		return
	}
	e, rest := dir.share, path.Join(dir.rest, name)
	if !isLink(st) && !isNew(st) { // A new file may be the draft of a visible file.
		h.before.add(st, rule)
	}
	if !isLink(st) || dir.rest == "" {
		return
	}
	var links []scopedPath
	if !e.Common {
		links = append(links, e.containerPath(path.Join(e.realTarget, rest)))
	}
	if !e.Root {
		links = append(links, e.hostPath(rest))
	}
	for _, link := range links {
		if h.links[link] == "" && len(h.links) < maxExplored {
			h.links[link], h.stale = rule, true
		}
	}
}

// ruleByOtherName returns the rule that hides another hard link to a file. n is nil if the file has no node.
func (h *hider) ruleByOtherName(n *node, st *unix.Statx_t) string {
	if len(h.sealedDirs) == 0 && !h.hasPatterns() {
		return ""
	}
	if rule := h.ruleByHardLink(n, st); rule != "" || !h.aliases.cutShort || st.Nlink == 1 {
		return rule
	}
	return tooManyDirectories
}

func (h *hider) hasPatterns() bool {
	return slices.ContainsFunc(h.rules, func(rule hideRule) bool { return rule.IsPattern() })
}
