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

// plan collects the changes of one install or uninstall. Its paths exclude Root until resolve or resolveParent adds it.
type plan struct {
	Options
	receipt receipt
	steps   []step
	notes   []string
	// undo holds the functions that roll back the completed steps. They run in reverse order.
	undo []func() error
	// unlock releases the install lock. A dry run takes no lock.
	unlock func()
	// reloadDocker is set if Docker's configuration changes.
	reloadDocker bool
	// hasDaemon is set once a daemon is found that can use the runtime.
	hasDaemon bool
}

// step is one change. A step without a description is part of the previous step, and is not printed.
type step struct {
	description string
	do          func() error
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
	p.Prefix = filepath.Clean(p.Prefix)
	if !filepath.IsAbs(p.Prefix) {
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
	if p.receipt, err = readReceipt(p.resolve(receiptPath(p.Prefix))); err != nil {
		p.unlock()
		return nil, err
	}
	return p, nil
}

// takeLock excludes concurrent runs. On a live machine it locks a root-only file, because any user could hold a lock on "/".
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

// live reports whether the plan changes the running machine, and not a directory tree.
func (p *plan) live() bool { return p.Root == "/" }

// resolve returns the real location of path below Root. It follows symlinks without leaving Root.
func (p *plan) resolve(path string) string {
	resolved, err := securejoin.SecureJoin(p.Root, path)
	if err != nil {
		return filepath.Join(p.Root, path) // Opening the path will report the error.
	}
	return resolved
}

// resolveParent is like resolve, but does not follow a symlink in the last element.
func (p *plan) resolveParent(path string) string {
	return filepath.Join(p.resolve(filepath.Dir(path)), filepath.Base(path))
}

func (p *plan) exists(path string) bool {
	_, err := os.Stat(p.resolve(path))
	return !errors.Is(err, fs.ErrNotExist)
}

// read returns a file's content, or "" if the file does not exist.
func (p *plan) read(path string) (string, error) {
	content, err := os.ReadFile(p.resolve(path))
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

// findProgram searches PATH and the usual PATH of a daemon. It returns "" if the program is on neither.
func (p *plan) findProgram(name string) string {
	dirs := append(filepath.SplitList(os.Getenv("PATH")), "/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
	if filepath.IsAbs(name) {
		dirs = []string{"/"}
	}
	for _, dir := range dirs {
		if path := filepath.Join(dir, name); filepath.IsAbs(dir) && unix.Access(p.resolve(path), unix.X_OK) == nil {
			return path
		}
	}
	return ""
}

func (p *plan) add(description string, do func() error) {
	p.steps = append(p.steps, step{description, do})
}

func (p *plan) note(format string, args ...any) {
	p.notes = append(p.notes, fmt.Sprintf(format, args...))
}

func (p *plan) printf(format string, args ...any) { _, _ = fmt.Fprintf(p.Out, format+"\n", args...) }

// do prints a step's description and runs it. In a dry run it only prints.
func (p *plan) do(s step) error {
	if p.DryRun && s.description != "" {
		p.printf("would %s", s.description)
	} else if s.description != "" {
		p.printf("%s", s.description)
	}
	if p.DryRun {
		return nil
	}
	return s.do()
}

// apply runs all steps. If a step fails, it rolls back the earlier steps.
func (p *plan) apply(ctx context.Context) error {
	if len(p.steps) == 0 {
		p.printf("no file needs a change")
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
		p.printf("note: %s", note)
	}
	return nil
}

// The operations below take resolved paths, and register how to undo themselves.

// makeDir creates dir and its parents with mode 0755 whatever the umask, because a sandbox's processes do not run as root.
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

// change calls replace, which overwrites or removes path, and registers how to restore the previous file or link.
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
	defer os.Remove(part) //nolint:errcheck // After the rename there is nothing to remove.
	if err := errors.Join(os.RemoveAll(part), os.Symlink(target, part)); err != nil {
		return err
	}
	return os.Rename(part, path)
}
