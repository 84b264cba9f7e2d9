package policy

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// Hide lists the path patterns that any layer hides.
func (s *Stack) Hide() []string { return s.union(func(p *Policy) []string { return p.Hide }) }

// hideEntry validates an entry of hide. It refuses entries that look as if they hide something, but would not.
func hideEntry(value string) (string, error) {
	entry := path.Clean(value)
	var fault string
	switch {
	case strings.HasPrefix(value, "!"):
		fault = "hide has no exceptions; list only what is to be hidden"
	case strings.HasPrefix(value, "~"), strings.HasPrefix(value, "$"):
		fault = "hide takes paths in the container, and expands neither ~ nor variables"
	case strings.ContainsRune(value, 0), slices.Contains(strings.Split(value, "/"), ".."):
		fault = "a path to hide may have no .. and no NUL"
	case !doublestar.ValidatePattern(entry):
		fault = `it is not a valid pattern; close each [ and {, or put a \ before it`
	case strings.Trim(entry, "/*.") == "" && !strings.Contains(entry, "*.") && !strings.Contains(entry, ".*"):
		fault = "that would hide every file"
	case !path.IsAbs(entry) && !strings.HasPrefix(entry, "**/"):
		fault = fmt.Sprintf("write an absolute path in the container, or %q for any directory of any bind mount", "**/"+entry)
	default:
		return entry, nil
	}
	return "", fmt.Errorf("%q: %s", value, fault)
}
