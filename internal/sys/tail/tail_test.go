package tail

import (
	"fmt"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
)

func TestBufferKeepsOnlyTheEndAndOnlyAsText(t *testing.T) {
	b := New()
	for range 1000 {
		_, _ = fmt.Fprintln(b, strings.Repeat("x", 5000))
	}
	_, _ = fmt.Fprint(b, "\n\x1b[2Jlast\rword\u202e\n")
	lines := b.Lines()
	if len(b.String()) > kept || lines[len(lines)-1] != `\x1b[2Jlast\rword\u202e` {
		t.Errorf("got %q", lines)
	}
}

func FuzzPrintable(f *testing.F) {
	for _, seed := range []string{"plain é", "\x1b]0;title\a\x9b2J\u009b", "a\nb\r\u2028\u202e\x00\xff", strings.Repeat("\U000e0001", 200)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		b := New()
		_, _ = b.Write([]byte(text))
		for _, line := range append(b.Lines(), Printable(text)) {
			acts := func(r rune) bool { return unicode.In(r, unicode.C, unicode.Zl, unicode.Zp) }
			if len(line) > maxLine+16 || !utf8.ValidString(line) || strings.ContainsFunc(line, acts) {
				t.Errorf("%q became %q", text, line)
			}
		}
	})
}
