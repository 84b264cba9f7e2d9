package fileserver

import (
	"slices"
	"testing"
)

// A guest may have written a repository's config before it was protected. Nothing that follows a setting hides it.
func FuzzGitConfig(f *testing.F) {
	for _, seed := range []string{"[", "[a \"", "[a]b=\"c\\", "\\\n", "=\x00;#", "[includeIf \"gitdir:]\"]\npath"} {
		f.Add(seed)
	}
	const known = "[core]\n\thooksPath = hooks\n"
	want := parseGitConfig(known)
	f.Fuzz(func(t *testing.T, rest string) {
		got := parseGitConfig(known + rest)
		if len(want) != 1 || !slices.Contains(got, want[0]) {
			t.Errorf("got %v", got)
		}
	})
}
