package policy

import (
	"fmt"
	"strings"
	"testing"
)

func TestHiddenPathsOfAllLayersAddUp(t *testing.T) {
	var stack Stack
	for _, list := range []string{`["**/.env*", /w//keys/, "**/.*"]`, `["/w/*.{key,pem}", "**/.env*"]`} {
		p, err := Parse("p", []byte("version: 1\nhide: "+list))
		if err != nil {
			t.Fatal(err)
		}
		stack.Layers = append(stack.Layers, p)
	}
	if got := fmt.Sprint(stack.Hide()); got != "[**/.* **/.env* /w/*.{key,pem} /w/keys]" {
		t.Errorf("got %s", got)
	}
}

func TestHideRefusesWhatWouldNotHide(t *testing.T) {
	for entry, want := range map[string]string{
		`.env`: `or "**/.env" for any directory`, `./.env`: `or "**/.env"`, `"*.pem"`: `or "**/*.pem"`, `**/.env`: "needs quotes",
		`~/.ssh`: "expands neither", `$HOME/.ssh`: "expands neither", `"!**/.env.example"`: "no exceptions", `/w/*/../x`: "no ..",
		`"/w/[a"`: "not a valid pattern", `/`: "every file", `"**"`: "every file", `"/**/*"`: "every file",
	} {
		_, err := Parse("p", []byte("version: 1\nhide:\n  - "+entry))
		if err == nil || !strings.Contains(err.Error(), "line 3") || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", entry, err, want)
		}
	}
}
