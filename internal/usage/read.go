package usage

import (
	"context"
	"errors"

	"github.com/agentvm/agentvm/internal/settings"
)

// Read visits each record that overlaps the window once, unclipped: first the ledger's records, and then the open records. It
// continues past unreadable data, and returns those errors at the end.
func Read(ctx context.Context, node settings.Node, window Window, visit func(Record)) error {
	// Checkpoints come first, so that a record that moves to the ledger meanwhile is not missed.
	s := storeOf(node)
	checkpoints, err := s.checkpoints(s.runs())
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
	live, _, err := s.splitRuns()
	return s.checkpoints(live, err)
}

// checkpoints loads the runs' checkpoints, and adds its errors to listErr.
func (s store) checkpoints(runs []string, listErr error) (found []Checkpoint, err error) {
	err = listErr
	for _, run := range runs {
		c, loadErr := s.load(run)
		err = errors.Join(err, loadErr)
		if c.Records != nil {
			found = append(found, c)
		}
	}
	return found, err
}

// recordSet is a set of records. It uses one bit for each, because a report can cover millions.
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
