package layout

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// testFunctions has the name of each test and fuzz target, whatever its build tags.
func testFunctions(t *testing.T) map[string]bool {
	found, declaration := map[string]bool{}, regexp.MustCompile(`(?m)^func ((?:Test|Fuzz)\w+)\(`)
	if err := filepath.WalkDir("../..", func(path string, _ fs.DirEntry, err error) error {
		if path == "../../build" {
			return fs.SkipDir
		}
		if err != nil || !strings.HasSuffix(path, "_test.go") {
			return err
		}
		source, err := os.ReadFile(path)
		for _, match := range declaration.FindAllSubmatch(source, -1) {
			found[string(match[1])] = true
		}
		return err
	}); err != nil {
		t.Fatal(err)
	}
	return found
}

func TestManualNamesOnlyTestsThatExistAndEveryFuzzTarget(t *testing.T) {
	exists, inSecurity := testFunctions(t), map[string]bool{}
	pages, _ := filepath.Glob("../../docs/*.md")
	for _, page := range pages {
		text, err := os.ReadFile(page)
		if err != nil {
			t.Fatal(err)
		}
		for _, match := range regexp.MustCompile("`((?:Test|Fuzz)[A-Z]\\w*)`").FindAllStringSubmatch(string(text), -1) {
			if !exists[match[1]] {
				t.Errorf("%s names %s, which does not exist", filepath.Base(page), match[1])
			}
			inSecurity[match[1]] = inSecurity[match[1]] || filepath.Base(page) == "security.md"
		}
	}
	if len(inSecurity) == 0 {
		t.Error("the manual names no test")
	}
	for name := range exists {
		if strings.HasPrefix(name, "Fuzz") && !inSecurity[name] {
			t.Errorf("security.md does not list %s", name)
		}
	}
}
