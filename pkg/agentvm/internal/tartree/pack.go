// Package tartree copies a file or a directory tree as a tar stream. Either end may be a hostile guest.
//
// The first entry of a stream is named ".", and is the file or directory itself. The contents of a directory follow it, depth
// first. A stream carries directories, regular files and symbolic links, with their permissions and the times of the files.
package tartree

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"syscall"
	"time"
)

// readFlags keep an open from waiting, if a FIFO has taken the place of a file.
const readFlags = os.O_RDONLY | syscall.O_NONBLOCK | syscall.O_NOCTTY

// Pack writes the file or directory at source. It follows source if that is a symbolic link, and no link below it. It
// leaves out devices, sockets and FIFOs.
func Pack(w io.Writer, source string) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	p := packer{Writer: tar.NewWriter(w)}
	switch {
	case info.IsDir():
		if p.root, err = os.OpenRoot(source); err != nil {
			return err
		}
		defer p.root.Close() //nolint:errcheck // It is only read.
		err = p.add(".")
	case info.Mode().IsRegular():
		var f *os.File
		if f, err = os.OpenFile(source, readFlags, 0); err == nil {
			err = p.addOpened(".", f)
		}
	default:
		err = fmt.Errorf("%s is neither a regular file nor a directory", source)
	}
	if err != nil {
		return err
	}
	return p.Close()
}

type packer struct {
	*tar.Writer
	// root confines the walk, even if a guest that shares the directory swaps a file for a link.
	root *os.Root
}

func (p packer) add(name string) error {
	info, err := p.root.Lstat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil // It was removed during the walk.
	case err != nil:
		return err
	case info.Mode()&fs.ModeSymlink != 0:
		target, err := p.root.Readlink(name)
		if err != nil {
			return err
		}
		return p.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target})
	case !info.IsDir() && !info.Mode().IsRegular():
		return nil
	}
	f, err := p.root.OpenFile(name, readFlags, 0)
	if err != nil {
		return err
	}
	return p.addOpened(name, f)
}

// addOpened writes a file or a directory, and closes f.
func (p packer) addOpened(name string, f *os.File) error {
	defer f.Close() //nolint:errcheck // It is only read.
	info, err := f.Stat()
	if err != nil {
		return err
	}
	header := &tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime().Truncate(time.Second)}
	if !info.IsDir() || p.root == nil {
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
	}
	if err := p.WriteHeader(header); err != nil {
		return err
	}
	if header.Typeflag == tar.TypeReg {
		if _, err := io.CopyN(p, f, header.Size); err != nil {
			return fmt.Errorf("copy %s: %w", f.Name(), err)
		}
		return nil
	}
	entries, err := f.Readdirnames(0)
	if err != nil {
		return err
	}
	slices.Sort(entries)
	for _, entry := range entries {
		if err := p.add(path.Join(name, entry)); err != nil {
			return err
		}
	}
	return nil
}
