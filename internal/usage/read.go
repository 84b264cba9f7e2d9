package usage

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"github.com/agentvm/agentvm/internal/settings"
)

// Read visits each record that overlaps the window once, whole: first the ledger's, and then the open ones. What
// cannot be read is an error beside the rest.
func Read(ctx context.Context, node settings.Node, window Window, visit func(Record)) error {
	// Checkpoints come first, so that a record that moves to the ledger meanwhile is not missed.
	s := storeOf(node)
	checkpoints, err := s.checkpoints(func(string) bool { return true })
	paths, listErr := (&ledger{dir: s.ledger}).files(window.Since)
	err = errors.Join(err, listErr)

	seen := recordSet{}
	offer := func(r Record) {
		if seen.add(r) && window.overlaps(r) {
			visit(r)
		}
	}
	for _, path := range paths {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		damage, readErr := readFile(path, offer)
		err = errors.Join(err, damage, readErr)
	}
	for _, c := range checkpoints {
		for _, r := range c.Records {
			r.Open = true
			offer(r)
		}
	}
	return err
}

// Live returns the latest checkpoint of each run that is being metered.
func Live(node settings.Node) ([]Checkpoint, error) {
	s := storeOf(node)
	locks, err := os.Open(s.recent)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer locks.Close() //nolint:errcheck // It is a directory.
	return s.checkpoints(func(run string) bool { return isHeld(locks, run) })
}

func (s store) checkpoints(wanted func(run string) bool) (found []Checkpoint, err error) {
	runs, err := s.runs()
	for _, run := range runs {
		if !wanted(run) {
			continue
		}
		c, loadErr := s.load(run)
		if err = errors.Join(err, loadErr); c.Records != nil {
			found = append(found, c)
		}
	}
	return found, err
}

// recordSet takes one bit for a record, since a report can cover millions.
type recordSet map[recordBlock]uint64

type recordBlock struct {
	run   string
	index uint
}

// add reports whether r is new.
func (s recordSet) add(r Record) bool {
	block, bit := recordBlock{r.Run, uint(r.Sequence) / 64}, uint64(1)<<(uint(r.Sequence)%64)
	before := s[block]
	s[block] |= bit
	return before&bit == 0
}
