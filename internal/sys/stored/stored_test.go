package stored

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestParseRef(t *testing.T) {
	for _, good := range []string{"a", "My_data.v2-x", "team-1/data", strings.Repeat("a", maxName)} {
		if r, err := ParseRef(good); err != nil || r.String() != good {
			t.Errorf("%q: %v, %v", good, r, err)
		}
	}
	for _, bad := range []string{
		"", ".", "..", ".a", "-a", "a b", "a\nb", "aéa", "/a", "a/", "a/b/c", "../a", "_/a", "Team/a", "a-/a", "a.b/a",
		strings.Repeat("a", maxName+1), strings.Repeat("a", maxNamespace+1) + "/a",
	} {
		if r, err := ParseRef(bad); err == nil {
			t.Errorf("%q was read as %#v", bad, r)
		}
	}
}

func publish(t *testing.T, top string, r Ref, content string, replace bool) error {
	scratch, done, err := Scratch(top)
	must(t, err)
	defer done()
	must(t, os.WriteFile(scratch+"/file", []byte(content), 0o600))
	return Publish(scratch, r.Dir(top), replace)
}

func TestPublishListRemove(t *testing.T) {
	top := t.TempDir() + "/state/things"
	want := []Ref{{"", "a"}, {"", "b"}, {"0", "z"}, {"a", "a"}}
	for _, r := range slices.Backward(want) {
		must(t, publish(t, top, r, "old", r.Name == "b"))
	}
	if got, err := List(top); err != nil || !slices.Equal(got, want) {
		t.Errorf("listed %v, %v", got, err)
	}
	dir := want[0].Dir(top)
	err := publish(t, top, want[0], "new", false)
	if content, _ := os.ReadFile(dir + "/file"); !errors.Is(err, fs.ErrExist) || string(content) != "old" {
		t.Errorf("without replace: %q, %v", content, err)
	}
	must(t, publish(t, top, want[0], "new", true))
	if content, _ := os.ReadFile(dir + "/file"); string(content) != "new" {
		t.Errorf("with replace: %q", content)
	}
	must(t, Remove(dir))
	if err := Remove(dir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a second removal: %v", err)
	}
	if files, _ := filepath.Glob(top + "/*/*"); len(files) != len(want)-1 {
		t.Errorf("left %v", files)
	}
}

func TestCollectSparesWorkInProgress(t *testing.T) {
	top := t.TempDir()
	busy, done, err := Scratch(top)
	must(t, err)
	defer done()
	dead := []string{top + "/" + scratchPrefix + "1", top + "/team/" + removedPrefix + "1"}
	for _, dir := range dead {
		must(t, os.MkdirAll(dir+"/inner", 0o700))
	}
	if refs, err := List(top); len(refs) > 0 || err != nil {
		t.Errorf("listed %v, %v", refs, err)
	}
	must(t, Collect(top))
	for _, dir := range append(dead, busy) {
		if _, err := os.Stat(dir); (err == nil) != (dir == busy) {
			t.Errorf("%s: %v", dir, err)
		}
	}
}

func TestReadJSON(t *testing.T) {
	path := t.TempDir() + "/a.json"
	var into struct{ N int }
	if err := ReadJSON(path, 1, &into); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file: %v", err)
	}
	for content, want := range map[string]string{
		``: "is damaged", `{"n":1}`: "is damaged", `{"version":1,"n":"x"}`: "is damaged", `{"version":2,"n":"x"}`: "has format version 2",
	} {
		must(t, os.WriteFile(path, []byte(content), 0o600))
		if err := ReadJSON(path, 1, &into); err == nil || !strings.Contains(err.Error(), path+" "+want) {
			t.Errorf("%s: %v", content, err)
		}
	}
	must(t, os.WriteFile(path, []byte(`{"version":1,"n":7}`), 0o600))
	if err := ReadJSON(path, 1, &into); err != nil || into.N != 7 {
		t.Errorf("read %v, %v", into, err)
	}
}
