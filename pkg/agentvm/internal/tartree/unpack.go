package tartree

import (
	"archive/tar"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"
)

const (
	// entryCost is what each entry counts towards the limit, beside its content. It bounds the number of empty files.
	entryCost = 4096
	maxPath   = 4096
)

// ErrTooLarge means that a stream exceeds Options.Limit.
var ErrTooLarge = errors.New("the data exceeds the size limit")

// Options control Unpack.
type Options struct {
	// Limit bounds the bytes that are written.
	Limit int64
	// TrustLinks follows the destination if it is a link to a directory, and creates the links that lead out of the copy.
	// Otherwise such a destination is refused, and such links are left out.
	TrustLinks bool
	// Owner receives all that is created. If it is nil, the files belong to this process.
	Owner *Owner
}

// Owner is a user and a group.
type Owner struct{ UID, GID int }

// Unpack makes destination a copy of what Pack has read, and creates its missing parents. It merges into an existing
// directory, and replaces existing files. It writes nothing outside destination, and never through a link below it.
func Unpack(r io.Reader, destination string, o Options) error {
	u := &unpacker{Options: o, stream: tar.NewReader(r)}
	top, err := u.next()
	if err == io.EOF {
		return io.ErrUnexpectedEOF
	} else if err != nil {
		return err
	}
	if top.Name != "." || top.Typeflag == tar.TypeSymlink {
		return errors.New("the archive does not start with a file or a directory")
	}
	if destination, err = filepath.Abs(destination); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(destination), 0o755); err != nil {
		return err
	}
	if top.Typeflag == tar.TypeDir {
		return u.unpackTree(destination, top)
	}
	if u.root, err = os.OpenRoot(filepath.Dir(destination)); err != nil {
		return err
	}
	defer u.root.Close() //nolint:errcheck // It is only a handle.
	if err := u.addFile(filepath.Base(destination), top); err != nil {
		return err
	}
	if _, err := u.next(); err != io.EOF {
		return cmp.Or(err, errors.New("the archive continues after its only file"))
	}
	return nil
}

type unpacker struct {
	Options
	stream *tar.Reader
	root   *os.Root
}

// next reads a header, and charges the entry to the limit.
func (u *unpacker) next() (*tar.Header, error) {
	h, err := u.stream.Next()
	switch {
	case err != nil:
		return nil, err
	case len(h.Name) > maxPath || !filepath.IsLocal(h.Name) || filepath.Clean(h.Name) != h.Name:
		return nil, fmt.Errorf("the archive contains the invalid name %.100q", h.Name)
	case h.Typeflag != tar.TypeReg && h.Typeflag != tar.TypeDir && h.Typeflag != tar.TypeSymlink:
		return nil, fmt.Errorf("the archive's entry %.100q is not a file, a directory or a symbolic link", h.Name)
	case h.Size < 0 || h.Size > u.Limit-entryCost:
		return nil, ErrTooLarge
	}
	u.Limit -= entryCost + h.Size
	return h, nil
}

func permissions(h *tar.Header) fs.FileMode { return fs.FileMode(h.Mode).Perm() }

func (u *unpacker) unpackTree(destination string, top *tar.Header) (err error) {
	mkdirErr := os.Mkdir(destination, permissions(top))
	if mkdirErr != nil && !errors.Is(mkdirErr, fs.ErrExist) {
		return mkdirErr
	}
	if u.root, err = os.OpenRoot(destination); err != nil {
		return err
	}
	defer u.root.Close() //nolint:errcheck // It is only a handle.
	if !u.TrustLinks {
		// A guest that shares the parent directory could have planted a link.
		opened, _ := u.root.Stat(".")
		named, _ := os.Lstat(destination)
		if !os.SameFile(opened, named) { // It is false if either call has failed.
			return fmt.Errorf("%s is a symbolic link: name the directory itself", destination)
		}
	}
	if mkdirErr == nil {
		err = u.chown(".")
	}
	// Each entry must be in lastDir or in one of its ancestors. All of those are known to be real directories, not links.
	for lastDir := "."; err == nil; {
		var h *tar.Header
		if h, err = u.next(); err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		switch parent := filepath.Dir(h.Name); {
		case parent != "." && !strings.HasPrefix(lastDir+"/", parent+"/"):
			err = fmt.Errorf("the archive's entry %.100q does not follow its directory", h.Name)
		case h.Typeflag == tar.TypeDir:
			lastDir, err = h.Name, u.addDir(h)
		case h.Typeflag == tar.TypeReg:
			err = u.addFile(h.Name, h)
		case u.TrustLinks || staysInside(h):
			err = u.replace(h.Name, func(temporary string) error { return u.root.Symlink(h.Linkname, temporary) })
		}
	}
	return err
}

// staysInside reports whether a link leads to a path in the tree. A ".." after a name is refused, because the name may be a link.
func staysInside(link *tar.Header) bool {
	rest := link.Linkname
	for strings.HasPrefix(rest, "../") {
		rest = rest[len("../"):]
	}
	climbsLater := rest != ".." && strings.Contains("/"+rest+"/", "/../")
	return !climbsLater && !filepath.IsAbs(link.Linkname) && filepath.IsLocal(filepath.Join(filepath.Dir(link.Name), link.Linkname))
}

func (u *unpacker) addDir(h *tar.Header) error {
	err := u.root.Mkdir(h.Name, permissions(h))
	if err == nil {
		return u.chown(h.Name)
	}
	if existing, statErr := u.root.Lstat(h.Name); statErr == nil && existing.IsDir() {
		return nil
	}
	return err
}

func (u *unpacker) addFile(name string, h *tar.Header) error {
	return u.replace(name, func(temporary string) error {
		f, err := u.root.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, permissions(h))
		if err != nil {
			return err
		}
		_, err = io.Copy(f, u.stream)
		return errors.Join(err, f.Close(), u.root.Chtimes(temporary, time.Time{}, h.ModTime))
	})
}

// replace creates a file or link under a temporary name, and then renames it. So a failure keeps the old file, and nothing is
// written through an old link. It never replaces a directory.
func (u *unpacker) replace(name string, create func(temporary string) error) error {
	if existing, err := u.root.Lstat(name); err == nil && existing.IsDir() {
		return fmt.Errorf("%q is a directory, which a file cannot replace", filepath.Join(u.root.Name(), name))
	}
	temporary := filepath.Join(filepath.Dir(name), ".agentvm-copy-"+rand.Text())
	err := create(temporary)
	if err == nil {
		err = u.chown(temporary)
	}
	if err == nil {
		err = u.root.Rename(temporary, name)
	}
	if err != nil {
		_ = u.root.Remove(temporary) // It may not have been created.
	}
	return err
}

func (u *unpacker) chown(name string) error {
	if u.Owner == nil {
		return nil
	}
	return u.root.Lchown(name, u.Owner.UID, u.Owner.GID)
}
