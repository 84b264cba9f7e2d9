package treesync

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"strings"
)

const (
	// chunkSize is the most data in one message.
	chunkSize = 128 << 10
	// maxFrame leaves room for two paths, the data and the extended attributes.
	maxFrame = 512 << 10
	// MaxPath bounds a path, and a file with a longer one is not exchanged. A program can make a path longer than the kernel's
	// PATH_MAX by changing its directory on the way, but no client can then read the file.
	MaxPath = 64 << 10
	maxName = 255
)

// ErrMalformed is the failure of a message that no honest peer sends.
var ErrMalformed = errors.New("a malformed write-back message")

// Encoder writes messages. A message is its length as four bytes, and then each field as a varint or as a length and bytes.
type Encoder struct {
	to  io.Writer
	buf []byte
	err error
}

// NewEncoder returns an encoder, which buffers small messages until Flush.
func NewEncoder(to io.Writer) *Encoder { return &Encoder{to: to} }

// Send queues a message. Flush reports any failure.
func (e *Encoder) Send(m Message) {
	start := len(e.buf)
	b := append(e.buf, 0, 0, 0, 0)
	for _, n := range [...]int64{
		int64(m.Op), int64(m.Flags), m.Offset, int64(m.Attr.Mode), int64(m.Attr.UID), int64(m.Attr.GID), m.Attr.Size,
		m.Attr.Modified.Sec, m.Attr.Modified.Nsec, m.Attr.Changed, int64(len(m.Attr.Xattrs)),
	} {
		b = binary.AppendVarint(b, n)
	}
	for _, x := range m.Attr.Xattrs {
		b = appendBytes(appendBytes(b, x.Name), x.Value)
	}
	e.buf = appendBytes(appendBytes(appendBytes(b, m.Path), m.Target), m.Data)
	binary.BigEndian.PutUint32(e.buf[start:], uint32(len(e.buf)-start-4))
	if len(e.buf) >= chunkSize {
		e.write()
	}
}

func appendBytes[T string | []byte](to []byte, value T) []byte {
	return append(binary.AppendVarint(to, int64(len(value))), value...)
}

func (e *Encoder) write() {
	if e.err == nil && len(e.buf) > 0 {
		_, e.err = e.to.Write(e.buf)
	}
	e.buf = e.buf[:0]
}

// Flush writes the queued messages, and frees the buffer. After a failure, nothing more is written.
func (e *Encoder) Flush() error {
	e.write()
	e.buf = nil
	return e.err
}

// Decoder reads messages, and trusts none of them.
type Decoder struct {
	from *bufio.Reader
	buf  []byte
}

// NewDecoder returns a decoder.
func NewDecoder(from io.Reader) *Decoder { return &Decoder{from: bufio.NewReader(from)} }

// Next returns a message whose paths stay inside the tree. Its Data is valid until the next call.
func (d *Decoder) Next() (m Message, err error) {
	var header [4]byte
	if _, err := io.ReadFull(d.from, header[:]); err != nil {
		return m, err
	}
	size := int(binary.BigEndian.Uint32(header[:]))
	if size > maxFrame {
		return m, ErrMalformed
	}
	if size > cap(d.buf) {
		d.buf = make([]byte, size)
	}
	f := fields{rest: d.buf[:size]}
	if _, err := io.ReadFull(d.from, f.rest); err != nil {
		return m, err
	}
	m.Op, m.Flags, m.Offset = Op(f.number(0, math.MaxUint8)), Flags(f.number(0, math.MaxUint16)), f.number(0, math.MaxInt64)
	a := &m.Attr
	a.Mode, a.UID, a.GID = uint32(f.number(0, math.MaxUint16)), uint32(f.number(0, math.MaxUint32-1)), uint32(f.number(0, math.MaxUint32-1))
	a.Size, a.Modified.Sec, a.Modified.Nsec = f.number(0, math.MaxInt64), f.number(math.MinInt64, math.MaxInt64), f.number(0, 1e9-1)
	a.Changed = f.number(math.MinInt64, math.MaxInt64)
	for count := f.number(0, maxFrame); count > 0 && !f.bad; count-- {
		x := Xattr{string(f.bytes(maxName)), append([]byte(nil), f.bytes(maxFrame)...)}
		a.Xattrs, f.bad = append(a.Xattrs, x), f.bad || !isExchanged(x.Name)
	}
	m.Path, m.Target, m.Data = string(f.bytes(MaxPath)), string(f.bytes(MaxPath)), f.bytes(chunkSize)
	if m.Op == Commit || m.Op == Ack {
		d.buf = nil // The exchange is over, and the next may be far away.
	}
	if f.bad || len(f.rest) > 0 || !m.hasValidPaths() {
		return Message{}, ErrMalformed
	}
	return m, nil
}

// fields is the unread part of a message.
type fields struct {
	rest []byte
	bad  bool
}

func (f *fields) number(least, most int64) int64 {
	n, size := binary.Varint(f.rest)
	if size <= 0 || n < least || n > most {
		f.bad = true
		return 0
	}
	f.rest = f.rest[size:]
	return n
}

func (f *fields) bytes(most int64) (value []byte) {
	size := f.number(0, most)
	if size > int64(len(f.rest)) {
		f.bad = true
		return nil
	}
	value, f.rest = f.rest[:size], f.rest[size:]
	return value
}

func (m *Message) hasValidPaths() bool {
	switch m.Op {
	case Begin, Commit, Ack, Pending, Data, Hole, End, EndList:
		return m.Path == ""
	case Attrs, List, WantList:
		return m.Path == "" || isPath(m.Path)
	case Dir, File, Node, Remove, Want:
		return isPath(m.Path)
	case Link, Rename:
		return isPath(m.Path) && isPath(m.Target)
	case Entry:
		return isName(m.Path)
	}
	return false
}

func isName(name string) bool {
	return name != "" && name != "." && name != ".." && len(name) <= maxName && !strings.ContainsAny(name, "/\x00")
}

func isPath(path string) bool {
	for name := range strings.SplitSeq(path, "/") {
		if !isName(name) {
			return false
		}
	}
	return true
}
