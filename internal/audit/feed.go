package audit

import (
	"bufio"
	"errors"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"time"

	"github.com/agentvm/agentvm/internal/settings"
)

// headSize reaches past the time of a file's first record, and so tells the parts of a log apart.
const headSize = 64

// Feed reads the logs of all the node's sandboxes, each record once. As JSON it is where it has got to.
type Feed struct {
	Positions map[string]Position `json:"positions"`
}

// Position is the end of what has been read of one log.
type Position struct {
	Head   string `json:"head"`
	Offset int64  `json:"offset"`
	// Size and Changed are those of the trail when it was read.
	Size    int64     `json:"size"`
	Changed time.Time `json:"changed"`
}

// Next passes each new record to use, and reports whether the feed has moved. A log that cannot be read does not
// hold up the others.
func (f *Feed) Next(node settings.Node, use func(Record) error) (moved bool, err error) {
	next := map[string]Position{}
	for _, trail := range slices.Backward(list(node)) {
		key := filepath.Join(trail.Namespace, trail.Sandbox)
		at := f.Positions[key]
		if at.Size != trail.size || !at.Changed.Equal(trail.changed) {
			readErr := trail.readFrom(&at, use)
			// A file's time is coarse, so a write that comes just after this one may not change it.
			if err = errors.Join(err, readErr); readErr == nil && time.Since(trail.changed).Abs() > time.Second {
				at.Size, at.Changed = trail.size, trail.changed
			}
		}
		next[key] = at
	}
	moved = !maps.Equal(next, f.Positions)
	f.Positions = next
	return moved, err
}

func (t Trail) readFrom(at *Position, use func(Record) error) error {
	all, err := t.openNewer(nil)
	heads := make([]string, len(all))
	for i, p := range all {
		defer p.close()
		head := make([]byte, headSize)
		if _, err := p.file.ReadAt(head, 0); err == nil {
			heads[i] = string(head)
		}
	}
	if err != nil {
		return err
	}
	first := 0
	if at.Head != "" {
		if first = slices.Index(heads, at.Head); first < 0 {
			first, *at = 0, Position{}
			err = use(Record{
				Version: formatVersion, Time: time.Now().UTC(), Identity: t.Identity, Event: Dropped, Rule: "a part of the log was removed before its end was read",
			})
		}
	}
	for i := first; i < len(all) && err == nil; i++ {
		if heads[i] == "" {
			continue
		} else if heads[i] != at.Head {
			at.Head, at.Offset = heads[i], 0
		}
		p, start := all[i], at.Offset
		section := io.NewSectionReader(p.file, start, max(p.info.Size()-start, 0))
		p.lines = bufio.NewReader(section)
		err = p.read(func(r Record) error {
			if err := use(r); err != nil {
				return err
			}
			taken, err := section.Seek(0, io.SeekCurrent)
			at.Offset = start + taken - int64(p.lines.Buffered())
			return err
		})
	}
	return err
}
