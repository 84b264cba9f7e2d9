// Package transcript formats the result of a run as one text, for a model to read.
package transcript

import (
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/api/backend"
)

// Join concatenates the non-empty parts, starting each on a new line.
func Join(parts ...string) string {
	var text strings.Builder
	for _, part := range parts {
		if part != "" && text.Len() > 0 && !strings.HasSuffix(text.String(), "\n") {
			text.WriteByte('\n')
		}
		text.WriteString(part)
	}
	return text.String()
}

// Code returns the text that a notebook would show below the cell.
func Code(r backend.CodeResult) string {
	parts := []string{r.Stdout, r.Stderr, r.Value}
	if e := r.Error; e != nil {
		parts = append(parts, e.Traceback...)
		summary := strings.TrimSuffix(e.Name+": "+e.Value, ": ")
		if !slices.ContainsFunc(e.Traceback, func(line string) bool { return strings.Contains(line, summary) }) {
			parts = append(parts, summary)
		}
	}
	return Join(parts...)
}
