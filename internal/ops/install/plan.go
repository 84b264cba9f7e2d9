package install

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/atomicfile"
	"github.com/agentvm/agentvm/internal/sys/filelock"
)

// plan is the changes of one run. Its paths are the node's own, without Root, unless they come from at or inside.
type plan struct {
	Options
	receipt receipt
	steps   []step
	notes   []string
	// undo takes back, last first, what the steps have done so far.
	undo []func() error
	// unlock lets the next run in. A dry run takes no lock.
	unlock func()
	// reloadDocker is set if its file changes.
	reloadDocker bool
	// hasDaemon is set once a daemon is found that can use the runtime.
	hasDaemon bool
}

// step is a change. One with no words is a detail of the one before it.
type step struct {
	words string
	do    func() error
}

func newPlan(options Options) (p *plan, err error) {
	p = &plan{Options: options, unlock: func() {}}
	if p.Root, err = filepath.Abs(cmp.Or(p.Root, "/")); err == nil {
		p.Root, err = filepath.EvalSymlinks(p.Root)
	}
	if err != nil {
		return nil, err
	}
	if p.Prefix == "" {
		p.Prefix = prefixes[max(0, slices.IndexFunc(prefixes, func(prefix string) bool { return p.exists(receiptPath(prefix)) }))]
	}
	if p.Prefix = filepath.Clean(p.Prefix); !filepath.IsAbs(p.Prefix) {
		return nil, fmt.Errorf("the prefix %s must be an absolute path", p.Prefix)
	}
	if p.Config, err = filepath.Abs(cmp.Or(p.Config, settings.DefaultPath)); err != nil {
		return nil, err
	}
	if !p.DryRun {
		if err := p.takeLock(); err != nil {
			return nil, err
		}
	}
	if p.receipt, err = readReceipt(p.at(receiptPath(p.Prefix))); err != nil {
		p.unlock()
		return nil, err
	}
	return p, nil
}

// takeLock keeps a second run out. The machine's own lock is a file that no other user can open and hold.
func (p *plan) takeLock() (err error) {
	if p.live() {
		p.unlock, err = filelock.Try("/run/agentvm-install.lock")
	} else {
		p.unlock, err = filelock.Existing(p.Root, filelock.IfFree)
	}
	if errors.Is(err, unix.EWOULDBLOCK) {
		return errors.New("another install or uninstall is running")
	}
	return err
}

// live reports whether the tree is that of the running machine.
func (p *plan) live() bool { return p.Root == "/" }

// at follows every link in a path, without leaving the root.
func (p *plan) at(path string) string {
	resolved, err := securejoin.SecureJoin(p.Root, path)
	if err != nil {
		return filepath.Join(p.Root, path) // Whatever opens it will say what is wrong.
	}
	return resolved
}

// inside is like at, but does not follow the last name.
func (p *plan) inside(path string) string {
	return filepath.Join(p.at(filepath.Dir(path)), filepath.Base(path))
}

func (p *plan) exists(path string) bool {
	_, err := os.Stat(p.at(path))
	return !errors.Is(err, fs.ErrNotExist)
}

// read returns nothing for a file that is not there.
func (p *plan) read(path string) (string, error) {
	content, err := os.ReadFile(p.at(path))
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return string(content), err
}

func (p *plan) glob(pattern string) []string {
	matches, _ := filepath.Glob(filepath.Join(p.Root, pattern)) // A bad pattern matches nothing.
	for i, match := range matches {
		matches[i] = filepath.Join("/", strings.TrimPrefix(match, p.Root))
	}
	return matches
}

// findProgram looks on this PATH and on the usual one of a daemon. It returns nothing if the program is on neither.
func (p *plan) findProgram(name string) string {
	dirs := append(filepath.SplitList(os.Getenv("PATH")), "/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
	if filepath.IsAbs(name) {
		dirs = []string{"/"}
	}
	for _, dir := range dirs {
		if path := filepath.Join(dir, name); filepath.IsAbs(dir) && unix.Access(p.at(path), unix.X_OK) == nil {
			return path
		}
	}
	return ""
}

func (p *plan) add(words string, do func() error) { p.steps = append(p.steps, step{words, do}) }

func (p *plan) note(format string, args ...any) {
	p.notes = append(p.notes, fmt.Sprintf(format, args...))
}

func (p *plan) say(format string, args ...any) { _, _ = fmt.Fprintf(p.Out, format+"\n", args...) }

// do says what it does, and in a dry run only says it.
func (p *plan) do(s step) error {
	if p.DryRun {
		if s.words != "" {
			p.say("would %s", s.words)
		}
		return nil
	}
	if s.words != "" {
		p.say("%s", s.words)
	}
	return s.do()
}

// apply takes all the steps or none.
func (p *plan) apply(ctx context.Context) error {
	if len(p.steps) == 0 {
		p.say("no file needs a change")
	}
	for _, s := range p.steps {
		err := ctx.Err()
		if err == nil {
			err = p.do(s)
		}
		if err == nil {
			continue
		}
		var failures error
		for _, undo := range slices.Backward(p.undo) {
			failures = errors.Join(failures, undo())
		}
		if failures != nil {
			return fmt.Errorf("%w\nand not all changes could be taken back: %w", err, failures)
		}
		return fmt.Errorf("%w\nall changes were taken back", err)
	}
	for _, note := range p.notes {
		p.say("note: %s", note)
	}
	return nil
}

// The operations below take paths from at or inside, and can be taken back.

// makeDir ignores the umask, since a sandbox's processes are not root.
func (p *plan) makeDir(dir string) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := p.makeDir(filepath.Dir(dir)); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	p.undo = append(p.undo, func() error { return os.Remove(dir) })
	return os.Chmod(dir, 0o755)
}

// change runs a function that replaces or removes what is at path, and notes how to put that back.
func (p *plan) change(path string, replace func() error) error {
	if err := p.makeDir(filepath.Dir(path)); err != nil {
		return err
	}
	restore := func() error { return os.Remove(path) }
	if target, err := os.Readlink(path); err == nil {
		restore = func() error { return replaceLink(path, target) }
	} else if info, err := os.Stat(path); err == nil {
		content, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		restore = func() error { return atomicfile.Write(path, bytes.NewReader(content), info.Mode()) }
	}
	if err := replace(); err != nil {
		return err
	}
	p.undo = append(p.undo, restore)
	return nil
}

func (p *plan) write(path string, content []byte, mode fs.FileMode) error {
	return p.change(path, func() error { return atomicfile.Write(path, bytes.NewReader(content), mode) })
}

func (p *plan) remove(path string) error {
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return p.change(path, func() error { return os.Remove(path) })
}

func replaceLink(path, target string) error {
	part := filepath.Join(filepath.Dir(path), ".new-"+filepath.Base(path))
	defer os.Remove(part) //nolint:errcheck // It is gone once it has been renamed.
	if err := errors.Join(os.RemoveAll(part), os.Symlink(target, part)); err != nil {
		return err
	}
	return os.Rename(part, path)
}
