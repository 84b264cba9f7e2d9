package share

import (
	"path"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// Cover is a place in a share that the container mounts something else over.
type Cover struct {
	// Path is relative to the top of the share, and is "." if the whole share is covered.
	Path string
	// Target is the destination of the covering mount.
	Target string
	Kind   CoverKind
}

// CoverKind says what the server does about a Cover.
type CoverKind int

const (
	// Hiding keeps what is at the path from the guest, which gets only a mount point there.
	Hiding CoverKind = iota
	// Linked is a path that led to the mount point through a symbolic link. The guest cannot change the link, and a
	// file that the host puts in its place is hidden.
	Linked
	// Harmless is a mount point with nothing to hide. It stays reachable if the policy hides its path.
	Harmless
)

// Hidden is an entry of a policy's `hide`: an absolute path or pattern, or a pattern that starts with "**/".
type Hidden string

// IsPattern reports whether the entry is more than one path.
func (h Hidden) IsPattern() bool { return strings.ContainsAny(string(h), `*?[{\`) }

// InAnyBind reports whether the entry is a pattern for every bind mount, which leaves a container's root alone.
func (h Hidden) InAnyBind() bool { return !path.IsAbs(string(h)) }

// Base returns the path of an absolute entry, or the directory that has all matches of its pattern.
func (h Hidden) Base() string {
	if !h.IsPattern() {
		return string(h)
	}
	base, _ := doublestar.SplitPattern(string(h))
	return base
}

// Matches reports whether the entry names a clean path. It does not look at the directories above that path. A name
// such as "[id]" matches itself too.
func (h Hidden) Matches(name string) bool {
	return name == string(h) || h.IsPattern() && doublestar.MatchUnvalidated(string(h), name)
}
