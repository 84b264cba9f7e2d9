package driver

import (
	"slices"
	"strings"
)

// likelyCause picks the lines of a VMM's output that most likely explain its exit.
func likelyCause(lines []string) string {
	// A kernel panic says little without the preceding oops and its instruction pointer.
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
