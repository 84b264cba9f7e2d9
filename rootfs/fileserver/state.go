package fileserver

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"hash/crc32"
	"io"
	"math"
	"os"
)

// A saved state is the magic, the version, a header, records, and a CRC-32 of all of those. A number is a varint, and a string
// follows its length. The header is the guest's INIT request, the listings' seed, the last node ID and the next device index.
//
// The version also covers what the guest remembers about a server: the reply to INIT, and the positions in listings.
const (
	stateMagic   = "agentvm-fs\n"
	stateVersion = 1
)

// Each record starts with one of these kinds. A record refers only to nodes from earlier records, and a directory is placed once,
// before its entries, so there can be no cycle.
const (
	recordEnd       = iota
	recordNode      // ID, the ID of its share's top, kind, lookups, inode number
	recordShare     // node, name, target, whether it is a root
	recordName      // node, directory, name
	recordPath      // node, its path in the share
	recordUnnamed   // node, and what saveUnnamed writes
	recordExpired   // directory, and a name that only has to be looked up again
	recordHolds     // node, and its number of holds
	recordLock      // node, the flags of a SETLK, first and last byte, type
	recordWatched   // node that the guest watches
	recordUnchanged // node, and the size, mtime and path of a file that the guest was writing under a lock
)

// stateFormat is how a kind of saved state starts.
type stateFormat struct {
	magic   string
	version uint64
}

var sharesFormat = stateFormat{stateMagic, stateVersion}

func damaged(why string) error { return errors.New("the saved state is damaged: " + why) }

// stateWriter encodes a saved state. finish returns the first write error.
type stateWriter struct {
	to  io.Writer
	out *bufio.Writer
	sum hash.Hash32
}

func newStateWriter(to io.Writer, format stateFormat) *stateWriter {
	w := &stateWriter{to: to, sum: crc32.NewIEEE()}
	w.out = bufio.NewWriterSize(io.MultiWriter(to, w.sum), 64<<10)
	_, _ = w.out.WriteString(format.magic)
	w.numbers(format.version)
	return w
}

func (w *stateWriter) numbers(values ...uint64) {
	for _, value := range values {
		_, _ = w.out.Write(binary.AppendUvarint(w.out.AvailableBuffer(), value))
	}
}

func (w *stateWriter) bytes(data []byte) {
	w.numbers(uint64(len(data)))
	_, _ = w.out.Write(data)
}

func (w *stateWriter) text(s string) { w.bytes([]byte(s)) }

func (w *stateWriter) finish() error {
	w.numbers(recordEnd)
	if err := w.out.Flush(); err != nil {
		return err
	}
	_, err := w.to.Write(w.sum.Sum(nil))
	return err
}

// stateReader decodes a saved state. After its first error it returns zero values.
type stateReader struct {
	in  *bufio.Reader
	err error
}

// newStateReader checks the version and checksum. The checksum catches only accidents, so the contents stay untrusted.
func newStateReader(from *os.File, format stateFormat) (*stateReader, error) {
	info, err := from.Stat()
	if err != nil {
		return nil, err
	}
	size := max(info.Size()-crc32.Size, 0)
	r := &stateReader{in: bufio.NewReaderSize(io.NewSectionReader(from, 0, size), 64<<10)}
	if magic := r.exactly(uint64(len(format.magic))); string(magic) != format.magic {
		return nil, errors.Join(errors.New("this is not a file server's saved state"), r.err)
	}
	if version := r.number(); version != format.version {
		return nil, fmt.Errorf("the saved state has version %d, and this release reads %d", version, format.version)
	}
	sum := crc32.NewIEEE()
	if _, err := io.Copy(sum, io.NewSectionReader(from, 0, size)); err != nil {
		return nil, err
	}
	var saved [crc32.Size]byte
	if _, err := from.ReadAt(saved[:], size); err != nil {
		return nil, err
	}
	if binary.BigEndian.Uint32(saved[:]) != sum.Sum32() {
		return nil, damaged("its checksum differs")
	}
	return r, nil
}

// require records an error unless ok is true, and reports whether the reader is still free of errors.
func (r *stateReader) require(ok bool, why string) bool {
	if !ok && r.err == nil {
		r.err = damaged(why)
	}
	return r.err == nil
}

func (r *stateReader) number() uint64 { return r.upTo(math.MaxUint64) }

func (r *stateReader) upTo(limit uint64) uint64 {
	value, err := binary.ReadUvarint(r.in)
	if !r.require(err == nil, "a number cannot be read") || !r.require(value <= limit, "a number is too large") {
		return 0
	}
	return value
}

func (r *stateReader) exactly(size uint64) []byte {
	data := make([]byte, size)
	if _, err := io.ReadFull(r.in, data); !r.require(err == nil, "it ends early") {
		return nil
	}
	return data
}

func (r *stateReader) bytes(limit uint64) []byte { return r.exactly(r.upTo(limit)) }

func (r *stateReader) text(limit uint64) string { return string(r.bytes(limit)) }

// end checks that nothing follows the last record, and returns the reader's error.
func (r *stateReader) end() error {
	_, err := r.in.ReadByte()
	r.require(err != nil, "it goes on after its end")
	return r.err
}
