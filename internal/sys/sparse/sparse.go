// Package sparse copies and stores files that are mostly holes, at the cost of their data alone.
package sparse

import (
	"bytes"
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// chunkSize is the unit in which zeros are told from data.
const chunkSize = 64 << 10

var zeros [chunkSize]byte

// extents visits the parts of a file that are not holes.
func extents(f *os.File, visit func(start, end int64) error) error {
	for end := int64(0); ; {
		start, err := f.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		}
		if err == nil {
			end, err = f.Seek(start, unix.SEEK_HOLE)
		}
		if err == nil {
			err = visit(start, end)
		}
		if err != nil {
			return err
		}
	}
}

// chunks reads the parts of a file that are not holes.
func chunks(f *os.File, visit func(offset int64, chunk []byte, isZero bool) error) error {
	buf := make([]byte, chunkSize)
	return extents(f, func(start, end int64) error {
		for ; start < end; start += chunkSize {
			chunk := buf[:min(chunkSize, end-start)]
			if _, err := f.ReadAt(chunk, start); err != nil {
				return err
			}
			if err := visit(start, chunk, bytes.Equal(chunk, zeros[:len(chunk)])); err != nil {
				return err
			}
		}
		return nil
	})
}

// Copy fills an empty file. The two share their blocks where the filesystem can do that.
func Copy(to, from *os.File) error {
	if unix.IoctlFileClone(int(to.Fd()), int(from.Fd())) == nil {
		return nil
	}
	info, err := from.Stat()
	if err != nil {
		return err
	}
	if err := to.Truncate(info.Size()); err != nil {
		return err
	}
	return chunks(from, func(offset int64, chunk []byte, isZero bool) (err error) {
		if !isZero {
			_, err = to.WriteAt(chunk, offset)
		}
		return err
	})
}

// CopyFile is Copy into a new file. It fails if ctx ends first.
func CopyFile(ctx context.Context, to, from string, mode os.FileMode) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close() //nolint:errcheck // It is only read.
	defer context.AfterFunc(ctx, func() { _ = source.Close() })()
	target, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	return errors.Join(Copy(target, source), target.Chmod(mode), target.Close())
}

// Punch makes a part of a file a hole.
func Punch(f *os.File, start, end int64) error {
	if start >= end {
		return nil
	}
	return unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, start, end-start)
}

// Dig turns a file's zeros into holes. The file reads the same however far that gets.
func Dig(f *os.File) error {
	var start, end int64 // of a run of zeros, with the holes between them
	punch := func() error { return Punch(f, start, end) }
	err := chunks(f, func(offset int64, chunk []byte, isZero bool) (err error) {
		if !isZero {
			err, start = punch(), end
			return err
		}
		if start == end {
			start = offset
		}
		end = offset + int64(len(chunk))
		return nil
	})
	if err != nil {
		return err
	}
	return punch()
}

// Used is how much of the disk the files take. Any that is missing takes none.
func Used(paths ...string) (bytes int64) {
	for _, path := range paths {
		var stat unix.Stat_t
		if unix.Stat(path, &stat) == nil {
			bytes += stat.Blocks * 512
		}
	}
	return bytes
}
