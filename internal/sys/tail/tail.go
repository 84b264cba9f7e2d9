// Package tail keeps the end of untrusted output, in a form that is safe to log and display.
package tail

import (
	"strconv"
	"strings"
	"sync"
	"unicode"
)

const (
	kept    = 8 << 10
	maxLine = 1 << 10
)

// Buffer is a writer that never blocks and keeps the last few kilobytes.
type Buffer struct {
	mu    sync.Mutex
	bytes []byte // guarded by mu
	wrote chan struct{}
}

// New returns an empty Buffer.
func New() *Buffer {
	return &Buffer{wrote: make(chan struct{}, 1)}
}

func (b *Buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.bytes = append(b.bytes, p[max(0, len(p)-kept):]...)
	b.bytes = b.bytes[max(0, len(b.bytes)-kept):]
	select {
	case b.wrote <- struct{}{}:
	default:
	}
	return len(p), nil
}

// Wrote returns a channel that signals new output. Several writes may produce a single signal.
func (b *Buffer) Wrote() <-chan struct{} { return b.wrote }

// Lines returns the lines that are not blank, each passed through Printable.
func (b *Buffer) Lines() (lines []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for line := range strings.Lines(string(b.bytes)) {
		if line = strings.TrimSpace(line); line != "" {
			lines = append(lines, Printable(line))
		}
	}
	return lines
}

// String returns all of Lines on one line.
func (b *Buffer) String() string {
	return strings.Join(b.Lines(), "; ")
}

// Printable truncates text to about 1 KiB, and escapes the characters that a terminal or a log would interpret.
func Printable(text string) string {
	var out strings.Builder
	for _, r := range text {
		switch {
		case out.Len() >= maxLine:
			return out.String() + "…"
		case unicode.IsPrint(r):
			out.WriteRune(r)
		default:
			out.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return out.String()
}
