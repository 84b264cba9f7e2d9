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
	"time"

	"github.com/agentvm/agentvm/internal/settings"
)

const followEvery = 100 * time.Millisecond

// stored is the content of identityFile.
type stored struct {
	Version int `json:"version"`
	Identity
}

// Trail is the files of one container.
type Trail struct {
	Identity
	Dir string

	size    int64
	changed time.Time
}

// TrailOf returns where a container's files are, or will be.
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
		// Without its name a trail can still be found by its ID.
		if content, err := os.ReadFile(filepath.Join(trail.Dir, identityFile)); err == nil && json.Unmarshal(content, &s) == nil {
			all[i].Name, all[i].PodNamespace = s.Name, s.PodNamespace
		}
	}
	return all, nil
}

// list passes over what another process is removing.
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
	var current *part
	defer func() { current.close() }()
	for {
		more := follow()
		// The current part is read after the newer ones are opened, so that it is known to be complete.
		newer, err := t.openNewer(current)
		for _, next := range append([]*part{current}, newer...) {
			if next != current {
				current.close()
				current = next
			}
			if err == nil {
				err = current.read(use)
			}
		}
		if err != nil || !more {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(followEvery):
		}
	}
}

// part is an open file of the log. Its methods accept nil.
type part struct {
	file    *os.File
	info    fs.FileInfo
	lines   *bufio.Reader
	partial []byte
}

// openNewer opens the parts that are newer than known, oldest first. Going from new to old sees each of them even
// during a rotation, though some twice.
func (t Trail) openNewer(known *part) (newer []*part, err error) {
	for age := range parts {
		f, err := os.Open(partPath(filepath.Join(t.Dir, logFile), age))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return newer, err
		}
		p := &part{file: f, lines: bufio.NewReader(f)}
		if p.info, err = f.Stat(); err != nil || p.is(known) {
			p.close()
			return newer, err
		}
		if slices.ContainsFunc(newer, p.is) {
			p.close()
		} else {
			newer = slices.Insert(newer, 0, p)
		}
	}
	return newer, nil
}

func (p *part) is(other *part) bool { return other != nil && os.SameFile(p.info, other.info) }

func (p *part) close() {
	if p != nil {
		_ = p.file.Close() // It is only read.
	}
}

func (p *part) read(use func(Record) error) error {
	for p != nil {
		rest, err := p.lines.ReadBytes('\n')
		if p.partial = append(p.partial, rest...); err == io.EOF {
			break
		} else if err != nil {
			return err
		}
		var r Record
		if json.Unmarshal(p.partial, &r) != nil {
			// A power loss can leave half a line.
			r = Record{Version: formatVersion, Event: Dropped, Count: 1, Rule: "a line of the log is damaged"}
		}
		if p.partial = p.partial[:0]; r.Version > formatVersion {
			return fmt.Errorf("%s has format version %d, and this release reads %d", p.file.Name(), r.Version, formatVersion)
		}
		if err := use(r); err != nil {
			return err
		}
	}
	return nil
}
