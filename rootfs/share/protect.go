package share

import (
	"fmt"
	"path"
	"strings"
)

// Git is the entry that stands for every file in a bind mount that makes the host's git run code.
const Git = "git"

// Denial is a change that the server refused. The guest chooses the names in Path.
type Denial struct {
	// Path is as the container sees it. It is the share's own if the file has no name there.
	Path string
	// Operation is create, mkdir, symlink, link, unlink, rmdir, rename, write, setattr or xattr.
	Operation string
	// Rule is the entry given to Protect, or "ro:" and the path of a read-only bind.
	Rule string
}

// Protect replaces what the guest may read but not change, and returns once that is in force. Each entry is Git or a
// clean absolute path in the container.
func (s *Server) Protect(entries []string) error {
	for _, entry := range entries {
		if entry != Git && (!path.IsAbs(entry) || path.Clean(entry) != entry || strings.Contains(entry, "\x00")) {
			return fmt.Errorf("cannot protect %q, which is neither %q nor a clean absolute path", entry, Git)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.protect(entries)
}

// Settle returns once the shares that have been added are served, under the protection that is in force.
func (s *Server) Settle() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.protect(s.protected)
}

// Protecting reports whether anything is protected.
func (s *Server) Protecting() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.protected) > 0
}

func (s *Server) protect(entries []string) error {
	entries = append([]string{}, entries...)
	if err := s.ask(Message{Protect: &entries}, nil); err != nil {
		return err
	}
	s.protected = entries
	return nil
}
