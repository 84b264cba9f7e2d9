package usage

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/filelock"
)

// Recover moves to the ledger the records that meters left behind, because their shim died or the disk was full. Any process may
// call it at any time. Each meter calls it a second after its start, and then hourly.
func Recover(node settings.Node) error { return storeOf(node).recover() }

// Unfinished returns a checkpoint's path for each run that Recover would finish.
func Unfinished(node settings.Node) (paths []string, err error) {
	s := storeOf(node)
	_, runs, err := s.splitRuns()
	for _, run := range runs {
		// A meter that has just ended has removed its files.
		files := s.filesOf(run)
		if i := slices.IndexFunc(files, func(path string) bool { return unix.Access(path, unix.F_OK) == nil }); i >= 0 {
			paths = append(paths, files[i])
		}
	}
	return paths, err
}

func (s store) recover() error {
	_, runs, err := s.splitRuns()
	if len(runs) == 0 {
		return err
	}
	locks, openErr := s.openLocks()
	if openErr != nil {
		return openErr
	}
	defer locks.Close() //nolint:errcheck // It is a directory.
	// Two processes at once would both append the same record.
	if lockErr := filelock.Within(locks, lockTimeout); lockErr != nil {
		return errors.Join(err, lockErr)
	}
	var dead []string
	var left []Record
	for _, run := range runs {
		if c, loadErr := s.load(run); loadErr != nil {
			err = errors.Join(err, loadErr)
		} else {
			dead, left = append(dead, run), append(left, c.Records...)
		}
	}
	if appendErr := s.appendMissing(left); appendErr != nil {
		return errors.Join(err, appendErr)
	}
	for _, run := range dead {
		err = errors.Join(err, s.removeRun(run))
	}
	return err
}

// appendMissing appends records to the ledger, except those that reached it after their checkpoint was written.
func (s store) appendMissing(records []Record) error {
	if len(records) == 0 {
		return nil
	}
	missing, since := map[string]bool{}, time.Time{}
	for i, r := range records {
		missing[r.ID] = true
		if i == 0 || r.Start.Before(since) {
			since = r.Start
		}
	}
	l := ledger{dir: s.ledger}
	paths, err := l.files(since)
	if err != nil {
		return err
	}
	for _, path := range paths {
		// Damaged lines are for Read to report.
		_, err := readFile(path, func(r Record) {
			if missing[r.ID] {
				delete(missing, r.ID)
				l.addUnsynced(path)
			}
		})
		if err != nil {
			return err
		}
	}
	for _, r := range records {
		if !missing[r.ID] {
			continue
		}
		if err := l.append(r); err != nil {
			return err
		}
	}
	return l.sync()
}
