// Package sparse copies and stores files that are mostly holes, in time and space proportional to their data.
package sparse

import (
	"bytes"
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// chunkSize is the granularity at which runs of zeros are detected.
const chunkSize = 64 << 10

var zeros [chunkSize]byte

// chunks reads the parts of a file that are not holes.
func chunks(f *os.File, visit func(offset int64, chunk []byte, isZero bool) error) error {
	buf := make([]byte, chunkSize)
	for end := int64(0); ; {
		start, err := f.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		}
		if err == nil {
			end, err = f.Seek(start, unix.SEEK_HOLE)
		}
		for ; err == nil && start < end; start += chunkSize {
			chunk := buf[:min(chunkSize, end-start)]
			if _, err = f.ReadAt(chunk, start); err == nil {
				err = visit(start, chunk, bytes.Equal(chunk, zeros[:len(chunk)]))
			}
		}
		if err != nil {
			return err
		}
	}
}

// Copy copies from into the empty file to. The two files share their blocks if the filesystem supports reflinks.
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

// CopyFile is like Copy, but takes paths and creates the target. It fails if ctx is cancelled first.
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

// Punch turns a range of a file into a hole.
func Punch(f *os.File, start, end int64) error {
	if start >= end {
		return nil
	}
	return unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, start, end-start)
}

// Dig turns a file's runs of zeros into holes. The content stays the same even if Dig fails partway.
func Dig(f *os.File) error {
	var start, end int64 // the current run of zeros, including the holes inside it
	err := chunks(f, func(offset int64, chunk []byte, isZero bool) (err error) {
		if !isZero {
			err, start = Punch(f, start, end), end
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
	return Punch(f, start, end)
}

// Used returns the disk space that the files occupy. A missing file counts as zero.
func Used(paths ...string) (bytes int64) {
	for _, path := range paths {
		var stat unix.Stat_t
		if unix.Stat(path, &stat) == nil {
			bytes += stat.Blocks * 512
		}
	}
	return bytes
}
