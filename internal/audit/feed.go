package audit

import (
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"time"

	"github.com/agentvm/agentvm/internal/settings"
)

// Feed reads the logs of all the node's sandboxes, each record once. Save it as JSON to resume later.
type Feed struct {
	Positions map[string]Position `json:"positions"`
}

// Position is how far a Feed has read one log.
type Position struct {
	Head   string `json:"head"`
	Offset int64  `json:"offset"`
	// Size and Changed are the trail's size and modification time when it was read.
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
			err = errors.Join(err, readErr)
			// File times are coarse, so a write just after this read may leave the time unchanged.
			if readErr == nil && time.Since(trail.changed).Abs() > time.Second {
				at.Size, at.Changed = trail.size, trail.changed
			}
		}
		next[key] = at
	}
	moved = !maps.Equal(next, f.Positions)
	f.Positions = next
	return moved, err
}
