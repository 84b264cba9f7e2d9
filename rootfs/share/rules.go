package share

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// Git is the Protect entry for every file in a bind mount that can make the host's git run code.
const Git = "git"

// Denial is a request that the server refused. The guest chooses the names in Path.
type Denial struct {
	// Path is the file's path in the container, or the share's path if the file has no name.
	Path string
	// Operation is create, mkdir, symlink, link, unlink, rmdir, rename, write, setattr or xattr. For a hidden file it can
	// also be lookup or read.
	Operation string
	// Rule is an entry of the Rules, "ro:" and the path of a read-only mount, or "mount:" and the path of a covering mount.
	Rule string
	// Hidden is set if the rule hides files, and unset if it protects them.
	Hidden bool
}

// Rules is what a policy says about files.
type Rules struct {
	// Protect is what the guest may read but not change. Each entry is Git or a clean absolute path in the container.
	Protect []string
	// Hide is what the guest may neither see nor change. Each entry is a Hidden.
	Hide []string
}

// NamesPaths reports whether any rule is for an absolute path, and so can apply outside the bind mounts of the host's folders.
func (r Rules) NamesPaths() bool {
	return slices.ContainsFunc(slices.Concat(r.Protect, r.Hide), path.IsAbs)
}

// Cover is a path in a share that the container mounts something else over.
type Cover struct {
	// Path is relative to the top of the share, and is "." if the whole share is covered.
	Path string
	// Target is the destination of the covering mount.
	Target string
	Kind   CoverKind
}

// CoverKind says how the server treats a Cover.
type CoverKind int

const (
	// Hiding hides the file at the path from the guest, which sees only a mount point there.
	Hiding CoverKind = iota
	// Linked is a path that led to the mount point through a symbolic link. The guest cannot change the link, and if the host
	// replaces the link with a file, that file is hidden.
	Linked
	// Harmless is a mount point with nothing to hide. It stays reachable if the policy hides its path.
	Harmless
)

// Hidden is an entry of a policy's `hide`: an absolute path or pattern, or a pattern that starts with "**/".
type Hidden string

// IsPattern reports whether the entry is a pattern, and not a plain path.
func (h Hidden) IsPattern() bool { return strings.ContainsAny(string(h), `*?[{\`) }

// InAnyBind reports whether the entry is a pattern for all bind mounts. Such a pattern does not apply to a container's root.
func (h Hidden) InAnyBind() bool { return !path.IsAbs(string(h)) }

// Base returns the path of an absolute entry or, for a pattern, the directory that contains all its matches.
func (h Hidden) Base() string {
	if !h.IsPattern() {
		return string(h)
	}
	base, _ := doublestar.SplitPattern(string(h))
	return base
}

// Matches reports whether the entry matches a clean path, ignoring the path's parents. "[id]" also matches itself.
func (h Hidden) Matches(name string) bool {
	return name == string(h) || h.IsPattern() && doublestar.MatchUnvalidated(string(h), name)
}

func (r Rules) check() error {
	for _, entry := range r.Protect {
		if entry != Git && (!path.IsAbs(entry) || !isClean(entry)) {
			return fmt.Errorf("cannot protect %q, which is neither %q nor a clean absolute path", entry, Git)
		}
	}
	for _, entry := range r.Hide {
		if !path.IsAbs(entry) && !strings.HasPrefix(entry, "**/") || !isClean(entry) || !doublestar.ValidatePattern(entry) {
			return fmt.Errorf("cannot hide %q, which is not a clean path or pattern that starts with / or **/", entry)
		}
	}
	return nil
}

func isClean(entry string) bool {
	return path.Clean(entry) == entry && !strings.Contains(entry, "\x00")
}

// Enforce replaces the rules, and returns once they are in force.
func (s *Server) Enforce(rules Rules) error {
	if err := rules.check(); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.enforce(Rules{Protect: slices.Clone(rules.Protect), Hide: slices.Clone(rules.Hide)})
}

// Settle returns once the shares that have been added are being served, under the current rules.
func (s *Server) Settle() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.enforce(s.rules)
}

// Protecting reports whether the rules protect or hide anything.
func (s *Server) Protecting() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.rules.Protect)+len(s.rules.Hide) > 0
}

func (s *Server) enforce(rules Rules) error {
	if err := s.ask(Message{Rules: &rules}, nil); err != nil {
		return err
	}
	s.rules = rules
	return nil
}
