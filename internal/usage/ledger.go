package usage

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/agentvm/agentvm/internal/sys/filelock"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const (
	// A file is named for the hour in which it is written, so the files of past hours never change.
	dayLayout, fileLayout = time.DateOnly, "15.jsonl"
	// lockTimeout keeps a stopped writer from holding up the exit of other containers.
	lockTimeout = 500 * time.Millisecond
)

// ledger stores the finished records of all sandboxes. A complete line is never changed or removed.
type ledger struct {
	dir      string
	unsynced []string
}

// append adds a record. A failure leaves no complete line, so it is safe to retry.
func (l *ledger) append(r Record) error {
	line, err := json.Marshal(r)
	if err != nil {
		return err
	}
	// Readers rely on no record ending after its file's hour, even if the clock has been set back.
	hour := time.Now().UTC()
	if r.End.After(hour) {
		hour = r.End
	}
	path := filepath.Join(l.dir, hour.Format(dayLayout), hour.Format(fileLayout))
	if err := stored.MakeDir(filepath.Dir(path)); err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer f.Close() //nolint:errcheck // sync reports what the write could not.
	if err := filelock.Within(f, lockTimeout); err != nil {
		return err
	}
	end, err := dropTornLine(f)
	if err != nil {
		return err
	}
	if _, err := f.WriteAt(append(line, '\n'), end); err != nil {
		return errors.Join(err, f.Truncate(end))
	}
	l.addUnsynced(path)
	return nil
}

// dropTornLine cuts off what follows the last newline, and returns the size.
func dropTornLine(f *os.File) (int64, error) {
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return 0, err
	}
	end, buffer := size, make([]byte, 4096)
	for found := false; end > 0 && !found; {
		chunk := buffer[:min(end, int64(len(buffer)))]
		end -= int64(len(chunk))
		if _, err := f.ReadAt(chunk, end); err != nil {
			return 0, err
		}
		i := bytes.LastIndexByte(chunk, '\n')
		end, found = end+int64(i+1), i >= 0
	}
	if end == size {
		return end, nil
	}
	return end, f.Truncate(end)
}

func (l *ledger) addUnsynced(path string) {
	if !slices.Contains(l.unsynced, path) {
		l.unsynced = append(l.unsynced, path, filepath.Dir(path))
	}
}

// sync makes what has been appended durable.
func (l *ledger) sync() error {
	for _, path := range l.unsynced {
		if err := stored.Sync(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	l.unsynced = nil
	return nil
}

// files returns the files that can contain a record that ends at since or later, oldest first.
func (l *ledger) files(since time.Time) (paths []string, err error) {
	days, err := namesIn(l.dir)
	for _, day := range days {
		if t, other := time.Parse(dayLayout, day); other != nil || !t.AddDate(0, 0, 1).After(since) {
			continue
		}
		names, listErr := namesIn(filepath.Join(l.dir, day))
		err = errors.Join(err, listErr)
		for _, name := range names {
			if t, other := time.Parse(dayLayout+"/"+fileLayout, day+"/"+name); other == nil && t.Add(time.Hour).After(since) {
				paths = append(paths, filepath.Join(l.dir, day, name))
			}
		}
	}
	return paths, err
}

// readFile visits the records of one file. It skips damaged lines, and reports the first as damage.
func readFile(path string, visit func(Record)) (damage, err error) {
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil // It has just been archived.
	} else if err != nil {
		return nil, err
	}
	defer f.Close() //nolint:errcheck // It is only read.
	reader := bufio.NewReader(f)
	for number := 1; ; number++ {
		line, err := reader.ReadBytes('\n')
		if err == io.EOF {
			return damage, nil // The record of an unfinished line is still in a checkpoint.
		} else if err != nil {
			return damage, err
		}
		var r Record
		switch err := json.Unmarshal(line, &r); {
		case r.Version != formatVersion && r.Version != 0:
			damage = cmp.Or(damage, stored.CheckVersion(fmt.Sprintf("line %d of %s", number, path), r.Version, formatVersion))
		case err != nil || r.Version == 0 || r.Run == "" || r.End.Before(r.Start):
			damage = cmp.Or(damage, fmt.Errorf("line %d of %s is damaged, and is left out", number, path))
		default:
			visit(r)
		}
	}
}

func namesIn(dir string) (names []string, err error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names, err
}
