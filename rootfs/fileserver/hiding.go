package fileserver

import (
	"cmp"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

// hiding is the policy's `hide`. Its guard follows the plain paths to their inodes, and fixes the names on the way to
// them. Patterns are matched against every path that a container has for a file.
type hiding struct {
	*guard
	given []string
	rules []hideRule
	// links are those that a pattern has matched. What they lead to is hidden too.
	links  map[spot]string
	before everHidden
	// around has the sights of the tops of shares, as they were last found inside other shares.
	around map[inode]sight

	// follow sets the rest.
	anchors map[inode][]string // the containers' paths of the tops of shares, and of the bases of patterns
	bases   []spot
	inRoot  bool // some entry leads into a container's root
}

type hideRule struct {
	share.Hidden
	folded share.Hidden
}

// hide replaces the hidden set, or applies it to new shares. The caller holds the lock.
func (fs *filesystem) hide(entries []string) {
	old := fs.hiding
	if old == nil && len(entries) == 0 {
		return
	}
	changed := old == nil || !slices.Equal(old.given, entries)
	if changed {
		fs.hiding = newHiding(fs, entries, old)
	}
	if h := fs.hiding; h != nil && h.refresh() == nil { // Each request tries again, and fails if that does.
		h.takeCensus(inode{})
	}
	// A new share can bring a path for a file that the guest has through an earlier one.
	fs.outdate(func(e *exported) bool {
		return changed && old != nil && old.mayApply(e) || fs.hiding != nil && fs.hiding.mayApply(e) && (changed || !e.Root)
	})
	if changed && old != nil {
		old.close()
	}
}

// newHiding returns nil for no entries. What the old one has learned of the entries that stay is kept.
func newHiding(fs *filesystem, entries []string, old *hiding) *hiding {
	if len(entries) == 0 {
		return nil
	}
	h := &hiding{guard: newGuard(fs, nil, nil), given: entries, links: map[spot]string{}, before: everHidden{}}
	h.hiding = h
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

// outdate makes the guest ask again about all that it has cached of some shares.
func (fs *filesystem) outdate(affected func(*exported) bool) {
	if fs.hello == nil {
		return
	}
	b := &notices{inodes: map[*node]bool{}}
	for _, n := range fs.byID {
		if n.lookups == 0 || !affected(n.key.share) {
			continue
		}
		if fs.announce(b, n); n.isDir() {
			for name := range n.dir.entries {
				b.expireName(n, name)
			}
		}
	}
	go fs.tell(b.encode())
}

// mayApply reports whether the policy can hide anything in a share.
func (h *hiding) mayApply(e *exported) bool {
	if !e.Root {
		return !e.Provided
	}
	return h.inRoot || h.failure != nil
}

// follow is the part of the guard's survey that comes from the entries.
func (h *hiding) follow() {
	h.anchors, h.bases, h.inRoot = map[inode][]string{}, nil, false
	for _, e := range h.fs.exports {
		if !e.Common {
			h.anchor(e.top.inode(), e.Target)
			h.anchor(e.top.inode(), e.realTarget)
		}
		if !e.Root {
			h.anchor(e.top.inode(), path.Base(e.realSource)) // Only a pattern for any bind matches a relative path.
		}
	}
	for _, container := range h.fs.containers() {
		for _, rule := range h.rules {
			if !rule.InAnyBind() {
				h.followEntry(rule.Hidden, spot{path: rule.Base(), container: container})
			}
		}
	}
	for link, rule := range h.links {
		if h.step(link).kind != unix.S_IFLNK {
			delete(h.links, link)
		} else if e, _ := h.shareAt(h.resolve(link, nil)); e != nil && (!e.Root || h.isInRoot(link)) {
			h.conceal(link, rule)
		}
	}
}

func (h *hiding) followEntry(entry share.Hidden, base spot) {
	var at spot
	if entry.IsPattern() {
		at = h.hold(base, string(entry), false)
		if found := h.step(at); found.kind == unix.S_IFDIR {
			h.anchor(found.inode, base.path)
			h.bases = append(h.bases, at)
		}
	} else {
		at = h.conceal(base, string(entry))
	}
	h.inRoot = h.inRoot || h.isInRoot(base) || h.isInRoot(at)
}

// conceal hides whatever s leads to, and returns where that is.
func (h *hiding) conceal(s spot, rule string) spot {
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

func (h *hiding) isInRoot(s spot) bool {
	e, _ := h.shareAt(s)
	return e != nil && e.Root
}

func (h *hiding) anchor(dir inode, name string) {
	if !slices.Contains(h.anchors[dir], name) {
		h.anchors[dir] = append(h.anchors[dir], name)
	}
}

// top returns the sight of the top of a share, by the policy alone.
func (h *hiding) top(e *exported) sight {
	file := e.top.inode()
	around := h.around[file]
	s := sight{share: e, hiding: h, rest: ".", inode: file, paths: union(around.paths, h.anchors[file])}
	s.rule = cmp.Or(h.sealed[file], around.rule)
	for _, name := range h.anchors[file] {
		for ; s.rule == "" && name != "/" && name != "."; name = path.Dir(name) {
			s.rule = h.match(e, name)
		}
	}
	return s
}

func union(a, b []string) []string {
	a = slices.Clip(a)
	for _, name := range b {
		if !slices.Contains(a, name) {
			a = append(a, name)
		}
	}
	return a
}

// enter returns the containers' paths for a name in a directory, and the rule that hides it.
func (h *hiding) enter(dir sight, name string, st *unix.Statx_t) (paths []string, rule string) {
	for _, parent := range dir.paths {
		paths = append(paths, path.Join(parent, name))
	}
	if st != nil {
		paths = union(paths, h.anchors[inodeOf(st)])
	}
	if rule = h.byPath(dir, name, st); rule != "" {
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

// byPath returns the rule of a plain path that leads to a name. A link on the way to a hidden file stays visible.
func (h *hiding) byPath(dir sight, name string, st *unix.Statx_t) (rule string) {
	if p := h.pins[place{dir.inode, name}]; p.last {
		rule = p.rule
	} else if p := h.absent[place{dir.inode, fold(name)}]; p.last {
		return p.rule // The host may have made it since the survey.
	} else if st != nil && !isLink(st) {
		rule = h.sealed[inodeOf(st)]
	}
	return rule
}

// match returns the entry that matches a path. A filesystem may take other spellings for the same name, so those match too.
func (h *hiding) match(e *exported, name string) string {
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

// noteMatch remembers a file that a pattern has matched, or has the next survey follow it if it is a link.
func (h *hiding) noteMatch(dir sight, name string, st *unix.Statx_t, rule string) {
	if st == nil || dir.imagined {
		return
	}
	e, rest := dir.share, path.Join(dir.rest, name)
	if !isLink(st) && !isNew(st) { // A new file may be the draft of a visible one.
		h.before.add(st, rule)
	}
	if !isLink(st) || dir.rest == "" {
		return
	}
	var links []spot
	if !e.Common {
		links = append(links, e.spot(path.Join(e.realTarget, rest)))
	}
	if !e.Root {
		links = append(links, e.hostSpot(rest))
	}
	for _, link := range links {
		if h.links[link] == "" && len(h.links) < maxExplored {
			h.links[link], h.stale = rule, true
		}
	}
}

// byHardLink returns the rule that hides another name of a file. n is nil if the guest does not know the file.
func (h *hiding) byHardLink(n *node, st *unix.Statx_t) string {
	if len(h.trees) == 0 && !h.hasPatterns() {
		return ""
	}
	if rule := h.byOtherName(n, st); rule != "" || !h.census.cutShort || st.Nlink == 1 {
		return rule
	}
	return tooManyDirectories
}

func (h *hiding) hasPatterns() bool {
	return slices.ContainsFunc(h.rules, func(rule hideRule) bool { return rule.IsPattern() })
}
