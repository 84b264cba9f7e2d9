package fileserver

import (
	"errors"
	"maps"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A program on the host rewrites a hidden or protected file by filling a new file beside it, the draft, and renaming that. Nothing marks a
// draft as one. So the guest waits for each new file beside such a file, until the host has had time to rename it.
const (
	// draftTime is how long after its birth a file is taken for a draft, and renameTime how long after it was closed.
	draftTime  = time.Second
	renameTime = 200 * time.Millisecond
	// draftPause is the time between two tries of a request that waits, and maxDraftTries their number.
	draftPause    = 10 * time.Millisecond
	maxDraftTries = int(3 * draftTime / draftPause)
	// maxDrafts bounds the releases that are remembered. A file without one waits for all of draftTime.
	maxDrafts = 4096
)

// errDraft makes a request start again after a pause. It comes before the request has changed anything.
var errDraft = errors.New("the file may be the draft of a hidden or protected file")

// releases has the time from which a new file is no draft, where that is sooner than its age says.
type releases map[inode]release

type release struct {
	born int64
	at   time.Time
}

// isNew is false on a filesystem without birth times.
func isNew(st *unix.Statx_t) bool {
	return st.Mask&unix.STATX_BTIME != 0 && time.Since(time.Unix(0, nanos(st.Btime))).Abs() < draftTime
}

// noteDraft shortens the wait for a file that the host has closed, and ends it for one that has been given its name.
// The guest can do neither to a draft.
func (fs *filesystem) noteDraft(dir *node, name string, mask uint32) {
	if mask&(unix.IN_CLOSE_WRITE|unix.IN_MOVED_TO) == 0 || !fs.mayHide(dir, "") && !fs.guarded(dir) {
		return
	}
	fd, err := fs.descriptor(dir)
	st := statOrNil(fd, name)
	if err != nil || !isRegular(st) || !isNew(st) {
		return
	}
	now := time.Now()
	if len(fs.releases) >= maxDrafts {
		maps.DeleteFunc(fs.releases, func(_ inode, r release) bool { return now.Sub(r.at) > draftTime })
	}
	r := release{nanos(st.Btime), now}
	if mask&unix.IN_MOVED_TO == 0 {
		r.at = now.Add(renameTime)
	}
	// An empty file may have been made only to reserve the name, as mktemp does.
	if old := fs.releases[inodeOf(st)]; st.Size > 0 && len(fs.releases) < maxDrafts && (old.born != r.born || r.at.Before(old.at)) {
		fs.releases[inodeOf(st)] = r
	}
}

// draftRule returns the rule of a hidden file that a visible one is, by its name, a copy of. It returns errDraft for any
// other new file beside a hidden file. n is nil if the guest does not know the visible file.
func (fs *filesystem) draftRule(s sight, n *node, st *unix.Statx_t) (string, error) {
	if !isRegular(st) || s.rest == "" || s.rest == "." || s.share.Root && s.hiding == nil {
		return "", nil
	}
	name := path.Base(s.rest)
	var bySed, waits bool
	if n == nil || n.ours == (stamp{}) {
		bySed, waits = fs.looksLikeDraft(s.share, name, st)
	}
	if len(originalsOf(name)) == 0 && !bySed && !waits {
		return "", nil
	}
	dir, fd, err := fs.openParent(s)
	if isGone(err) {
		return "", nil
	} else if err != nil {
		return "", err
	}
	defer closeFD(fd)
	if rule := dir.ruleOfOriginal(name); rule != "" || !bySed && !waits {
		return rule, nil
	}
	rule, err := fs.hiddenFileIn(dir, fd)
	if rule != "" && !bySed {
		return "", errDraft
	}
	return rule, err
}

// ruleOfOriginal returns the rule of the hidden file in a directory that an editor would make a name for.
func (s sight) ruleOfOriginal(name string) string {
	for _, original := range originalsOf(name) {
		if rule := s.enter(original, nil).rule; rule != "" {
			return rule
		}
	}
	return ""
}

// looksLikeDraft reports whether a file that the guest has not made has the name of sed's drafts, and whether it is too new
// to tell. sed can take any time.
func (fs *filesystem) looksLikeDraft(e *exported, name string, st *unix.Statx_t) (bySed, waits bool) {
	r := fs.releases[inodeOf(st)]
	return isSedsName(name) && nanos(st.Ctime) >= e.since.Add(-draftTime).UnixNano(),
		isNew(st) && (r.born != nanos(st.Btime) || time.Now().Before(r.at))
}

// forDraft keeps the guest from changing the draft of a protected file. n is nil if the guest does not know the draft.
func (g *guard) forDraft(e *exported, at place, n *node, st *unix.Statx_t) (string, error) {
	rule := g.beside[at.dir]
	if rule == "" || !isRegular(st) || n != nil && n.ours != (stamp{}) {
		return "", nil
	}
	switch bySed, waits := g.fs.looksLikeDraft(e, at.name, st); {
	case bySed:
		return rule, nil
	case waits:
		return "", errDraft
	}
	return "", nil
}

func (fs *filesystem) openParent(s sight) (parent sight, fd int, err error) {
	if parent, err = fs.seeTop(s.share); err != nil {
		return parent, -1, err
	}
	fd, err = openAt(s.share.top.fd, path.Dir(s.rest), unix.O_PATH, 0)
	return parent.descend(path.Dir(s.rest), nil), fd, err
}

// hiddenFileIn returns the rule of a hidden file in a directory.
func (fs *filesystem) hiddenFileIn(dir sight, fd int) (string, error) {
	entries, err := fs.children(fd)
	for _, entry := range entries {
		if rule := dir.enter(entry.Name, nil).rule; rule != "" && entry.Mode != unix.S_IFDIR {
			return rule, nil
		}
	}
	return "", err
}

// originalsOf returns the names that an editor would have made this backup or swap file for.
func originalsOf(name string) []string {
	if original, ok := strings.CutSuffix(name, "~"); ok && validName(original) {
		return []string{original}
	}
	if len(name) > 2 && name[0] == '#' && name[len(name)-1] == '#' {
		return []string{name[1 : len(name)-1]}
	}
	// Vim adds a dot in front, unless there is one.
	if ext := path.Ext(name); name[0] == '.' && len(name) > len(ext)+1 && len(ext) == len(".swp") && strings.HasPrefix(ext, ".sw") {
		original := strings.TrimSuffix(name, ext)
		return []string{original, original[1:]}
	}
	return nil
}

// isSedsName reports whether a name is one that GNU sed gives its drafts.
func isSedsName(name string) bool {
	random, ok := strings.CutPrefix(name, "sed")
	return ok && len(random) == 6 && !strings.ContainsFunc(random, func(r rune) bool {
		return (r < '0' || r > '9') && (r < 'a' || r > 'z') && (r < 'A' || r > 'Z')
	})
}

// awaitDrafts runs a request until it meets no draft.
func awaitDrafts(request func() error) error {
	for range maxDraftTries {
		if err := request(); err != errDraft {
			return err
		}
		time.Sleep(draftPause)
	}
	return unix.EAGAIN
}
