package driver

import (
	"slices"
	"strings"
)

// lastWords picks the lines of a VMM's output that most likely name the cause of its end.
func lastWords(lines []string) string {
	// A kernel's panic says little without the fault before it, and where that happened.
	for _, marks := range [][]string{{"agent:"}, {"Oops", "] RIP: ", "] pc : ", "Kernel panic"}, {"rror"}} {
		var found []string
		for _, mark := range marks {
			if i := slices.IndexFunc(lines, func(line string) bool { return strings.Contains(line, mark) }); i >= 0 {
				found = append(found, lines[i])
			}
		}
		if len(found) > 0 {
			return strings.Join(slices.Compact(found), "; ")
		}
	}
	if len(lines) == 0 {
		return "it printed nothing"
	}
	return strings.Join(lines[max(0, len(lines)-2):], "; ")
}
