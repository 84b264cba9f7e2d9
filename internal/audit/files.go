package audit

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/filelock"
)

// parts is how many files a log has: NAME, and the older NAME.1, NAME.2 and so on.
const parts = 4

func partPath(path string, age int) string {
	if age == 0 {
		return path
	}
	return fmt.Sprintf("%s.%d", path, age)
}

// Rotating is a file that is rotated at a size limit. It never splits a write between parts.
type Rotating struct {
	path    string
	limit   int64
	header  []byte
	unlock  func()
	rotated func()

	file *os.File // nil from a rotation until the next part has been opened
	size int64
}

func (r *Rotating) open() (err error) {
	if r.file, err = os.OpenFile(r.path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err != nil {
		return err
	}
	if r.size, err = r.file.Seek(0, io.SeekEnd); err == nil {
		_, err = r.append(r.header)
	}
	return err
}

func (r *Rotating) Write(p []byte) (int, error) {
	if r.file != nil && r.size+int64(len(p)) > r.limit {
		for age := parts - 1; age > 0; age-- {
			if err := os.Rename(partPath(r.path, age-1), partPath(r.path, age)); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return 0, err
			}
		}
		_ = r.file.Close() // Each write has reported its own failure.
		r.file = nil
	}
	if r.file == nil {
		if err := r.open(); err != nil {
			return 0, err
		}
		r.rotated()
	}
	return r.append(p)
}

func (r *Rotating) append(p []byte) (int, error) {
	if _, err := r.file.Write(p); err != nil {
		return 0, errors.Join(err, r.file.Truncate(r.size))
	}
	r.size += int64(len(p))
	return len(p), nil
}

// Close closes the file, and allows the sandbox's directory to be pruned.
func (r *Rotating) Close() error {
	defer r.unlock()
	if r.file == nil {
		return nil
	}
	return r.file.Close()
}

// claim creates a sandbox's directory and locks it against prune. It retries if prune removes the directory meanwhile.
func claim(dir string) (unlock func(), err error) {
	for {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return nil, err
		}
		unlock, err := filelock.Existing(dir, filelock.Shared)
		if !errors.Is(err, fs.ErrNotExist) {
			return unlock, err
		}
	}
}

// pruneEvery spares most container starts the cost of scanning every log.
var pruneEvery = 10 * time.Second

// prune removes the logs of ended sandboxes, oldest first, until all logs fit the node's cap. Failures wait for the next run.
func prune(node settings.Node) {
	if info, err := os.Stat(root(node)); err != nil || time.Since(info.ModTime()).Abs() < pruneEvery {
		return
	}
	_ = os.Chtimes(root(node), time.Time{}, time.Now())
	all := list(node)
	var total int64
	for _, trail := range all {
		total += trail.size
	}
	for _, trail := range slices.Backward(all) {
		if total <= int64(node.AuditSize) {
			return
		}
		if unlock, err := filelock.Existing(trail.Dir, filelock.IfFree); err == nil {
			if os.RemoveAll(trail.Dir) == nil {
				total -= trail.size
			}
			unlock()
		}
	}
}
