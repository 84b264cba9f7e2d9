package layout

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	fencedCode  = regexp.MustCompile("(?ms)^ *```.*?^ *```")
	inlineCode  = regexp.MustCompile("`[^`]*`")
	headingLine = regexp.MustCompile(`(?m)^#+ +(.+)$`)
	linkTarget  = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	notInAnchor = regexp.MustCompile(`[^\pL\pN _-]`)
)

// readProse returns a Markdown file without its code blocks, in which text can look like a heading or a link.
func readProse(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return fencedCode.ReplaceAllString(string(text), "")
}

// anchorsOf returns the anchor that GitHub gives each heading. A repeated heading gets a numbered anchor.
func anchorsOf(prose string) (anchors []string) {
	seen := map[string]int{}
	for _, heading := range headingLine.FindAllStringSubmatch(prose, -1) {
		anchor := strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(heading[1]), ""), " ", "-")
		repeats := seen[anchor]
		seen[anchor]++
		if repeats > 0 {
			anchor = fmt.Sprint(anchor, "-", repeats)
		}
		anchors = append(anchors, anchor)
	}
	return anchors
}

// relativeLinks returns the targets of the links and images that point into the repository.
func relativeLinks(prose string) (targets []string) {
	for _, link := range linkTarget.FindAllStringSubmatch(inlineCode.ReplaceAllString(prose, ""), -1) {
		if !strings.Contains(link[1], ":") {
			targets = append(targets, link[1])
		}
	}
	return targets
}

func pagesMatching(t *testing.T, pattern string) []string {
	t.Helper()
	pages, err := filepath.Glob(pattern)
	if err != nil || len(pages) == 0 {
		t.Fatalf("no page matches %s: %v", pattern, err)
	}
	return pages
}

func TestEveryLinkAndAnchorInTheManualResolves(t *testing.T) {
	for _, page := range slices.Concat(pagesMatching(t, "../../*.md"), pagesMatching(t, "../../docs/*.md")) {
		for _, link := range relativeLinks(readProse(t, page)) {
			file, anchor, _ := strings.Cut(link, "#")
			target := page
			if file != "" {
				target = filepath.Join(filepath.Dir(page), file)
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s links to %s: %v", page, link, err)
			} else if anchor != "" && !slices.Contains(anchorsOf(readProse(t, target)), anchor) {
				t.Errorf("%s links to %s, but that page has no such heading", page, link)
			}
		}
	}
}

func TestIndexLinksToEveryPageOfTheManual(t *testing.T) {
	links := relativeLinks(readProse(t, "../../docs/README.md"))
	for _, page := range pagesMatching(t, "../../docs/*.md") {
		if name := filepath.Base(page); name != "README.md" && !slices.Contains(links, name) {
			t.Errorf("docs/README.md does not link to %s", name)
		}
	}
}
