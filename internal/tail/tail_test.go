package tail

import (
	"fmt"
	"strings"
	"testing"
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
