package audit

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/settings"
)

const (
	followEvery = 100 * time.Millisecond
	// headSize covers the timestamp of a file's first record, so the head identifies a part across rotations.
	headSize = 64
)

// stored is the content of identityFile.
type stored struct {
	Version int `json:"version"`
	Identity
}

// Trail is one container's audit directory.
type Trail struct {
	Identity
	Dir string

	size    int64
	changed time.Time
}

// TrailOf returns a container's trail, which need not exist yet.
func TrailOf(node settings.Node, identity Identity) Trail {
	return Trail{Identity: identity, Dir: filepath.Join(root(node), identity.Namespace, identity.Sandbox)}
}

// List returns the node's trails, latest first.
func List(node settings.Node) ([]Trail, error) {
	if _, err := os.ReadDir(root(node)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	all := list(node)
	for i, trail := range all {
		var s stored
		// A trail whose identity file is unreadable can still be found by its ID.
		if content, err := os.ReadFile(filepath.Join(trail.Dir, identityFile)); err == nil && json.Unmarshal(content, &s) == nil {
			all[i].Name, all[i].PodNamespace = s.Name, s.PodNamespace
		}
	}
	return all, nil
}

// list finds the trails with their sizes. It ignores errors, because another process may be pruning.
func list(node settings.Node) (all []Trail) {
	namespaces, _ := os.ReadDir(root(node))
	for _, namespace := range namespaces {
		sandboxes, _ := os.ReadDir(filepath.Join(root(node), namespace.Name()))
		for _, sandbox := range sandboxes {
			trail := TrailOf(node, Identity{Sandbox: sandbox.Name(), Namespace: namespace.Name()})
			files, _ := os.ReadDir(trail.Dir)
			for _, file := range files {
				if info, err := file.Info(); err == nil {
					const block = 4096
					trail.size += max(info.Size(), block)
					if info.ModTime().After(trail.changed) {
						trail.changed = info.ModTime()
					}
				}
			}
			all = append(all, trail)
		}
	}
	slices.SortFunc(all, func(a, b Trail) int { return b.changed.Compare(a.changed) })
	return all
}

// Truncated reports whether rotation may have dropped records.
func (t Trail) Truncated() bool {
	_, err := os.Stat(partPath(filepath.Join(t.Dir, logFile), parts-1))
	return err == nil
}

// Read passes each record to use, oldest first. It waits for more as long as follow returns true.
func (t Trail) Read(ctx context.Context, follow func() bool, use func(Record) error) error {
	var at Position
	for {
		more := follow()
		if err := t.readFrom(&at, use); err != nil || !more {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(followEvery):
		}
	}
}

// part is an open file of the log.
type part struct {
	*os.File
	head string
}

// readFrom passes the records after a position to use, and advances the position.
func (t Trail) readFrom(at *Position, use func(Record) error) error {
	// The scan goes from new to old, so that a concurrent rotation can repeat a part but never hide a part. It also means
	// that each part but the newest is complete.
	var all []part
	for age := range parts {
		f, err := os.Open(partPath(filepath.Join(t.Dir, logFile), age))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		defer f.Close() //nolint:errcheck // It is only read.
		start := make([]byte, headSize)
		n, _ := f.ReadAt(start, 0) // A part whose head is incomplete holds no record yet.
		head := strings.SplitAfter(string(start[:n]), "\n")[0]
		if (strings.HasSuffix(head, "\n") || n == headSize) && !slices.ContainsFunc(all, func(p part) bool { return p.head == head }) {
			all = slices.Insert(all, 0, part{f, head})
		}
	}
	first := slices.IndexFunc(all, func(p part) bool { return p.head == at.Head })
	if first < 0 && at.Head != "" {
		*at = Position{}
		if err := use(Record{
			Version: formatVersion, Time: time.Now().UTC(), Identity: t.Identity, Event: Dropped, Rule: "a part of the log was removed before its end was read",
		}); err != nil {
			return err
		}
	}
	for _, p := range all[max(first, 0):] {
		if p.head != at.Head {
			at.Head, at.Offset = p.head, 0
		}
		if err := p.read(&at.Offset, use); err != nil {
			return err
		}
	}
	return nil
}

// read passes the complete lines after offset to use, and advances offset past each record that use accepts.
func (p part) read(offset *int64, use func(Record) error) error {
	info, err := p.Stat()
	if err != nil {
		return err
	}
	lines := bufio.NewReader(io.NewSectionReader(p, *offset, max(info.Size()-*offset, 0)))
	for {
		line, err := lines.ReadBytes('\n')
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		var r Record
		if json.Unmarshal(line, &r) != nil {
			// A power loss can leave half a line.
			r = Record{Version: formatVersion, Event: Dropped, Count: 1, Rule: "a line of the log is damaged"}
		}
		if r.Version > formatVersion {
			return fmt.Errorf("%s has format version %d, and this release reads %d", p.Name(), r.Version, formatVersion)
		}
		if err := use(r); err != nil {
			return err
		}
		*offset += int64(len(line))
	}
}
