package toolbox

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// uploadAttribute holds the size, time and name that a file had when it was uploaded. Its number is the format's version.
	uploadAttribute = "user.agentvm.upload.1"
	partPrefix      = ".agentvm-upload-"
)

func stamp(name string, info fs.FileInfo) string {
	return fmt.Sprint(info.Size(), " ", info.ModTime().UnixNano(), " ", name)
}

func (c *call) describe(name string, info fs.FileInfo) File {
	want := stamp(name, info)
	got := make([]byte, len(want))
	n, err := unix.Getxattr(path.Join(c.DataDir, name), uploadAttribute, got)
	return File{Path: []byte(name), Size: info.Size(), Modified: info.ModTime(), Uploaded: err == nil && string(got[:n]) == want}
}

// inData runs do as the user, confined to DataDir, and turns its error into a Failure.
func (c *call) inData(do func(root *os.Root, name string) (Reply, error)) (Reply, error) {
	if err := c.account.Become(); err != nil {
		return Reply{}, err
	}
	root, err := os.OpenRoot(c.DataDir)
	if err != nil {
		return Reply{}, err
	}
	defer root.Close() //nolint:errcheck // It is only a handle.
	reply, err := do(root, string(c.Path))
	if _, isFailure := errors.AsType[*Failure](err); err == nil || isFailure {
		return reply, err
	}
	whole := path.Join(c.DataDir, string(c.Path))
	errno, _ := errors.AsType[syscall.Errno](err)
	_, escapeErr := root.Lstat("..") // Package os does not export the error for a path that leaves a root.
	switch {
	case errno == syscall.ENOENT, errno == syscall.ENOTDIR && c.Op != OpWrite:
		return reply, fail(NotFound, "%q", whole)
	case errors.Is(err, errors.Unwrap(escapeErr)):
		return reply, fail(Invalid, "%q has a link that is absolute, or leads out of %s", whole, c.DataDir)
	case errno == syscall.ENOTDIR, errno == syscall.EEXIST, errno == syscall.EISDIR, errno == syscall.ELOOP,
		errno == syscall.ENAMETOOLONG, errno == syscall.EACCES:
		return reply, fail(Invalid, "%q: %v", whole, errno)
	}
	return reply, err
}

func (c *call) regular(name string, info fs.FileInfo, err error) (Reply, error) {
	if err != nil {
		return Reply{}, err
	}
	if !info.Mode().IsRegular() {
		return Reply{}, fail(NotFound, "%q is no regular file", path.Join(c.DataDir, name))
	}
	return Reply{Files: []File{c.describe(name, info)}}, nil
}

func (c *call) statIn(root *os.Root, name string) (Reply, error) {
	info, err := root.Stat(name)
	return c.regular(name, info, err)
}

func (c *call) stat() (Reply, error) { return c.inData(c.statIn) }

func (c *call) remove() (Reply, error) {
	return c.inData(func(root *os.Root, name string) (Reply, error) {
		if _, err := c.statIn(root, name); err != nil {
			return Reply{}, err
		}
		return Reply{}, root.Remove(name)
	})
}

func (c *call) read() (Reply, error) {
	return c.inData(func(root *os.Root, name string) (Reply, error) {
		f, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0) // A FIFO would wait for a writer.
		if err != nil {
			return Reply{}, err
		}
		info, err := f.Stat()
		c.afterReply = func() error {
			_, err := io.CopyN(os.Stdout, f, info.Size())
			return err
		}
		return c.regular(name, info, err)
	})
}

func (c *call) write() (Reply, error) {
	return c.inData(func(root *os.Root, name string) (Reply, error) {
		old, err := root.Stat(name)
		if err == nil && old.IsDir() {
			return Reply{}, syscall.EISDIR
		}
		part := partPrefix + rand.Text()
		discard := func() { _ = root.Remove(part) } // It is gone once it has been renamed.
		onSignal(discard, syscall.SIGTERM, syscall.SIGHUP)
		defer discard()
		f, err := root.OpenFile(part, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
		if err != nil {
			return Reply{}, err
		}
		if err = receive(f, name); err == nil && old != nil {
			err = f.Chmod(old.Mode().Perm())
		}
		if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
			return Reply{}, err
		}
		if err := root.MkdirAll(path.Dir(name), 0o755); err != nil {
			return Reply{}, err
		}
		if err := root.Rename(part, name); err != nil {
			return Reply{}, err
		}
		return c.statIn(root, name)
	})
}

// receive fills f from the standard input, and marks it as uploaded.
func receive(f *os.File, name string) error {
	for {
		_, data, err := ReadFrame(os.Stdin, maxMessage)
		if err != nil {
			return fmt.Errorf("the upload was cut short: %w", err)
		}
		if len(data) == 0 {
			break
		}
		if _, err := f.Write(data); err != nil {
			return err
		}
	}
	info, err := f.Stat()
	if err != nil {
		return err
	}
	return unix.Fsetxattr(int(f.Fd()), uploadAttribute, []byte(stamp(name, info)), 0)
}

func (c *call) list() (Reply, error) {
	return c.inData(func(root *os.Root, dir string) (reply Reply, err error) {
		if info, err := root.Stat(dir); err != nil {
			return reply, err
		} else if !info.IsDir() {
			return reply, fail(Invalid, "%q is not a directory", path.Join(c.DataDir, dir))
		}
		c.walk(dir, &reply, func(string, fs.FileInfo) bool { return true })
		return reply, nil
	})
}

// walk adds the wanted files below dir to a reply. It follows no link, and skips entries that cannot be read.
func (c *call) walk(dir string, to *Reply, wanted func(name string, info fs.FileInfo) bool) (full bool) {
	entries, _ := os.ReadDir(path.Join(c.DataDir, dir))
	var below []string
	for _, entry := range entries {
		name := path.Join(dir, entry.Name())
		if entry.IsDir() && !strings.HasPrefix(entry.Name(), ".") {
			below = append(below, name)
		}
		if !entry.Type().IsRegular() || strings.HasPrefix(entry.Name(), partPrefix) {
			continue
		}
		if info, err := entry.Info(); err == nil && wanted(name, info) {
			if len(to.Files) >= c.MaxFiles {
				to.Truncated = true
				return true
			}
			to.Files = append(to.Files, c.describe(name, info))
		}
	}
	// Subdirectories come last, so that a large tree does not crowd out the files beside it.
	for _, name := range below {
		if c.walk(name, to, wanted) {
			return true
		}
	}
	return false
}
