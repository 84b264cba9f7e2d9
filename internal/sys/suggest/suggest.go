// Package suggest finds what someone who mistyped a name probably meant.
package suggest

import (
	"cmp"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// Nearest returns the valid name that is closest to typed. valid must not be empty.
func Nearest(typed string, valid []string) string {
	typed = strings.ToLower(typed[:min(len(typed), 128)])
	return slices.MinFunc(valid, func(a, b string) int {
		return cmp.Or(levenshtein.ComputeDistance(typed, a)-levenshtein.ComputeDistance(typed, b), strings.Compare(a, b))
	})
}

// IsTypo reports whether typed is at most two edits away from valid, and at most one character shorter.
func IsTypo(typed, valid string) bool {
	return len(typed) >= len(valid)-1 && len(typed) <= len(valid)+2 && levenshtein.ComputeDistance(typed, valid) <= 2
}
