package cli

import (
	"encoding/csv"
	"strings"
	"testing"
	"unicode"

	"github.com/agentvm/agentvm/internal/audit"
)

// Text from a container is one cell of a CSV, which is no formula, and stays on its line of a table or an audit log.
func FuzzShownText(f *testing.F) {
	for _, seed := range []string{"=1+1", " @SUM(A1)", "\t-1", "\r+1", "a\",=1\n", "\x1b[2J\u009b\u202e\xff"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var file strings.Builder
		_ = csv.NewWriter(&file).WriteAll([][]string{{"first", csvCell(text)}})
		rows, err := csv.NewReader(strings.NewReader(file.String())).ReadAll()
		if err != nil || len(rows) != 1 || len(rows[0]) != 2 || strings.IndexAny(strings.TrimSpace(rows[0][1]), "=+-@") == 0 {
			t.Errorf("%q is read as %q, %v", text, rows, err)
		}
		for _, shown := range []string{csvCell(text), tableCell(text), readable(audit.Record{Target: text, Detail: text, Rule: text, Protocol: text})} {
			if strings.ContainsFunc(shown, func(r rune) bool { return unicode.In(r, unicode.C, unicode.Zl, unicode.Zp) }) {
				t.Errorf("%q is shown as %q", text, shown)
			}
		}
	})
}
