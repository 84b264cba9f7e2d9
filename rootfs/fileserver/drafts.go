package fileserver

import (
	"errors"
	"maps"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Many host programs rewrite a file by filling a temporary file beside it, the draft, and renaming the draft into place. Nothing
// marks a file as a draft, so the guest waits for every new file beside a hidden or protected file until it could have been
// renamed.
const (
	// A file may be a draft for draftTime after it was created, or until renameTime after it was closed.
	draftTime  = time.Second
	renameTime = 200 * time.Millisecond
	// A waiting request is retried every draftPause, up to maxDraftTries times.
	draftPause    = 10 * time.Millisecond
	maxDraftTries = int(3 * draftTime / draftPause)
	// maxDrafts bounds the recorded releases. A file without a release waits for all of draftTime.
	maxDrafts = 4096
)

// errDraft makes a request start again after a pause. It is returned before the request has changed anything.
var errDraft = errors.New("the file may be the draft of a hidden or protected file")

// draftRelease is the time at which a new file stops counting as a draft, if that is before draftTime has passed.
type draftRelease struct {
	birthTime int64
	at        time.Time
}

// isNew reports whether a file was created within draftTime. It is false on a filesystem without birth times.
func isNew(st *unix.Statx_t) bool {
	return st.Mask&unix.STATX_BTIME != 0 && time.Since(time.Unix(0, nanos(st.Btime))).Abs() < draftTime
}

// noteDraft shortens the wait for a file that the host has closed, and ends the wait for a file that the host has renamed. The
// guest can cause neither event for a draft.
func (fs *filesystem) noteDraft(dir *node, name string, mask uint32) {
	if mask&(unix.IN_CLOSE_WRITE|unix.IN_MOVED_TO) == 0 || !fs.mayHide(dir, "") && !fs.guarded(dir) {
		return
	}
	st := fs.statEntry(dir, name)
	if !isRegular(st) || !isNew(st) {
		return
	}
	now := time.Now()
	if len(fs.draftReleases) >= maxDrafts {
		maps.DeleteFunc(fs.draftReleases, func(_ inode, r draftRelease) bool { return now.Sub(r.at) > draftTime })
	}
	r := draftRelease{nanos(st.Btime), now}
	if mask&unix.IN_MOVED_TO == 0 {
		r.at = now.Add(renameTime)
	}
	// An empty file may only reserve the name, as with mktemp, and be filled later.
	if old := fs.draftReleases[inodeOf(st)]; st.Size > 0 && len(fs.draftReleases) < maxDrafts && (old.birthTime != r.birthTime || r.at.Before(old.at)) {
		fs.draftReleases[inodeOf(st)] = r
	}
}

// draftRule returns the rule of a hidden file if, judging by its name, a visible file is a copy of it. For any other new file
// beside a hidden file, it returns errDraft. n is nil if the visible file has no node.
func (fs *filesystem) draftRule(s visibility, n *node, st *unix.Statx_t) (string, error) {
	if !isRegular(st) || s.rest == "" || s.rest == "." || s.share.Root && s.hider == nil {
		return "", nil
	}
	name := path.Base(s.rest)
	var bySed, waits bool
	if n == nil || n.guestStamp == (stamp{}) {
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

// ruleOfOriginal returns the rule of the hidden file in directory v for which name would be a backup or swap file.
func (v visibility) ruleOfOriginal(name string) string {
	for _, original := range originalsOf(name) {
		if rule := v.enter(original, nil).rule; rule != "" {
			return rule
		}
	}
	return ""
}

// looksLikeDraft reports whether a file that the host created is named like a draft of sed, and whether it is too new to judge. A
// draft of sed has no time limit, because sed may run for any length of time.
func (fs *filesystem) looksLikeDraft(e *servedShare, name string, st *unix.Statx_t) (bySed, waits bool) {
	r := fs.draftReleases[inodeOf(st)]
	return isSedDraftName(name) && nanos(st.Ctime) >= e.since.Add(-draftTime).UnixNano(),
		isNew(st) && (r.birthTime != nanos(st.Btime) || time.Now().Before(r.at))
}

// ruleForDraft keeps the guest from changing the draft of a protected file. n is nil if the draft has no node.
func (g *guard) ruleForDraft(e *servedShare, at inodeName, n *node, st *unix.Statx_t) (string, error) {
	rule := g.draftDirs[at.dir]
	if rule == "" || !isRegular(st) || n != nil && n.guestStamp != (stamp{}) {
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

func (fs *filesystem) openParent(s visibility) (parent visibility, fd int, err error) {
	if parent, err = fs.topVisibility(s.share); err != nil {
		return parent, -1, err
	}
	fd, err = openAt(s.share.top.fd, path.Dir(s.rest), unix.O_PATH, 0)
	return parent.descend(path.Dir(s.rest), nil), fd, err
}

// hiddenFileIn returns the rule of a hidden file in a directory.
func (fs *filesystem) hiddenFileIn(dir visibility, fd int) (string, error) {
	entries, err := fs.children(fd)
	for _, entry := range entries {
		if rule := dir.enter(entry.Name, nil).rule; rule != "" && entry.Mode != unix.S_IFDIR {
			return rule, nil
		}
	}
	return "", err
}

// originalsOf returns the names for which an editor would create a backup or swap file with this name.
func originalsOf(name string) []string {
	if original, ok := strings.CutSuffix(name, "~"); ok && validName(original) {
		return []string{original}
	}
	if len(name) > 2 && name[0] == '#' && name[len(name)-1] == '#' {
		return []string{name[1 : len(name)-1]}
	}
	// Vim puts a dot in front, unless the name starts with a dot already.
	if ext := path.Ext(name); name[0] == '.' && len(name) > len(ext)+1 && len(ext) == len(".swp") && strings.HasPrefix(ext, ".sw") {
		original := strings.TrimSuffix(name, ext)
		return []string{original, original[1:]}
	}
	return nil
}

// isSedDraftName reports whether a name is one that GNU sed gives its drafts.
func isSedDraftName(name string) bool {
	random, ok := strings.CutPrefix(name, "sed")
	return ok && len(random) == 6 && !strings.ContainsFunc(random, func(r rune) bool {
		return (r < '0' || r > '9') && (r < 'a' || r > 'z') && (r < 'A' || r > 'Z')
	})
}

// awaitDrafts retries a request for as long as it returns errDraft, up to maxDraftTries times.
func awaitDrafts(request func() error) error {
	for range maxDraftTries {
		if err := request(); err != errDraft {
			return err
		}
		time.Sleep(draftPause)
	}
	return unix.EAGAIN
}
