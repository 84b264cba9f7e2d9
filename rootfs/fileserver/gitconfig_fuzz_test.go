package fileserver

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var gitConfigSeeds = []string{
	// Case and spacing.
	"[core]\n\thooksPath = hooks\n",
	"[CoRe]HOOKSPATH=Hooks",
	"[user][core] bare\n fsmonitor\t=\t./watch  \t\n",
	// Quotes and escapes.
	"[core]\nhooksPath = \" a # b \"c\"\" d\n",
	"[core]\nhooksPath = a\\tb\\nc\\bd\\\\e\\\"f\n",
	"[core]\nhooksPath = \"\" a \"\"\n",
	// Continuation lines.
	"[core]\nhooksPath = ho\\\noks \\\n  more\nworktree = \"a\\\nb\"\n",
	"[a]\nb = c\\\\\n[core]\nhooksPath = hooks\n",
	// Comments, which a backslash does not continue.
	"# \\\n[core] ; \"\nhooksPath = a;b\\\nworktree = c#d\n",
	// Subsections and includes.
	"[include]\npath = ../shared\n[includeIf \"gitdir:~/a]b\\\"c/\"]\npath = ~/work\n",
	"[Remote.Origin]\nurl = a\n[a.b \"c.d\"]\ne = f\n",
	// Byte order marks and carriage returns.
	"\ufeff[core]\r\n\thooksPath = ho\\\r\noks\r\r\n\rworktree = \"a\rb\"\r",
	// Text that git rejects, after it has read some or none.
	"[", "[a \"", "\\\n", "=\x00;#", "a = b\n[core]\nhooksPath = hooks\nc = \"d\n", "\xef\xbb[core]\nhooksPath = hooks\n",
	// A backslash at the end of the file continues the line with nothing.
	"[core]\nhooksPath = hooks\\",
	// Before 2.45, git reads unquoted white space inside a value as spaces.
	"[core]\nhooksPath = a\tb\rc\n",
	// A carriage return can separate a section from its subsection.
	"[includeIf\r\"onbranch:main\"]path = more\n",
	// A NUL ends a value or a key, so a subsection can supply the variable's name.
	"[core]\nhooksPath = hooks\x00ignored\n",
	"[core \"hookspath\x00\"]\nignored = hooks\n",
	"[includeIf \"gitdir:/.p\\ath\x00\"]\nignored = more\n",
}

// FuzzGitConfig checks that parseGitConfig finds every value that git finds. A missed value could name a hook that stays
// writable, while an extra value only protects more. Includes are compared as variables, because the guard follows them all.
func FuzzGitConfig(f *testing.F) {
	if !slices.Equal(readWithGit(f, gitConfigSeeds[0]), []setting{{"core.hookspath", "hooks"}}) {
		f.Fatal("git did not list the variable of a plain config file")
	}
	for _, seed := range gitConfigSeeds {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		ours := parseGitConfig(text)
		for _, want := range readWithGit(t, text) {
			if !slices.Contains(ours, want) {
				t.Errorf("git reads %q from %q, but the server reads only %q", want, text, ours)
			}
		}
	})
}

// readWithGit returns the non-empty variables that git lists for a config file, up to the first line that it rejects.
func readWithGit(t testing.TB, text string) (settings []setting) {
	file := filepath.Join(t.TempDir(), "config")
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	git := exec.Command("git", "config", "--file", file, "--no-includes", "--list", "-z")
	git.Dir, git.Env = filepath.Dir(file), []string{"GIT_CONFIG_NOSYSTEM=1"}
	out, err := git.Output()
	if _, rejected := errors.AsType[*exec.ExitError](err); err != nil && !rejected {
		t.Fatal(err)
	}
	for entry := range strings.SplitSeq(string(out), "\x00") {
		key, value, _ := strings.Cut(entry, "\n")
		// The only subsection that matters to the guard is an include's condition, such as "gitdir:…". Keys leave it out.
		parts := strings.Split(strings.ToLower(key), ".")
		if value != "" && (len(parts) == 2 || len(parts) > 2 && strings.Contains(parts[1], ":")) {
			settings = append(settings, setting{parts[0] + "." + parts[len(parts)-1], value})
		}
	}
	return settings
}
