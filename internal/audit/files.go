package audit

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/settings"
)

// parts is how many files a log has: NAME, and then NAME.1 and on, which are older.
const parts = 4

func partPath(path string, age int) string {
	if age == 0 {
		return path
	}
	return fmt.Sprintf("%s.%d", path, age)
}

// Rotating is a file that keeps only its latest writes, and never splits one.
type Rotating struct {
	path    string
	limit   int64
	header  []byte
	hold    *os.File
	rotated func()

	file *os.File // nil from a rotation until the next part has been opened
	size int64
}

func (r *Rotating) open() (err error) {
	if r.file, err = os.OpenFile(r.path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err != nil {
		return err
	}
	if r.size, err = r.file.Seek(0, unix.SEEK_END); err == nil {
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

// Close lets the sandbox's files be pruned.
func (r *Rotating) Close() error {
	err := r.hold.Close()
	if r.file != nil {
		err = errors.Join(err, r.file.Close())
	}
	return err
}

// claim makes a sandbox's directory, and locks it against prune.
func claim(dir string) (*os.File, error) {
	for {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return nil, err
		}
		hold, err := lockDir(dir, unix.LOCK_SH)
		if !errors.Is(err, fs.ErrNotExist) {
			return hold, err
		}
	}
}

func lockDir(dir string, how int) (*os.File, error) {
	f, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	var st unix.Stat_t
	if err = errors.Join(unix.Flock(int(f.Fd()), how), unix.Fstat(int(f.Fd()), &st)); err == nil && st.Nlink == 0 {
		err = fs.ErrNotExist
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// pruneEvery keeps the cost of looking at every log off most starts.
var pruneEvery = 10 * time.Second

// prune removes the logs of ended sandboxes, oldest first, until the node's fit its cap. What it cannot remove now is
// tried the next time.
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
		if hold, err := lockDir(trail.Dir, unix.LOCK_EX|unix.LOCK_NB); err == nil {
			if os.RemoveAll(trail.Dir) == nil {
				total -= trail.size
			}
			_ = hold.Close()
		}
	}
}
