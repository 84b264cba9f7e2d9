package share

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// Git is the entry that stands for every file in a bind mount that makes the host's git run code.
const Git = "git"

// Denial is a request that the server refused. The guest chooses the names in Path.
type Denial struct {
	// Path is as the container sees it. It is the share's own if the file has no name there.
	Path string
	// Operation is create, mkdir, symlink, link, unlink, rmdir, rename, write, setattr or xattr. For a hidden file it can
	// also be lookup or read.
	Operation string
	// Rule is an entry of the Rules, "ro:" and the path of a read-only bind, or "mount:" and that of a covering mount.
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

// Settle returns once the shares that have been added are served, under the rules that are in force.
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
