// Package fuselink is what passes on wire.FilesChannel: the kernel's FUSE messages as they are, each starting with its
// own length. It stands apart from package wire so that the file server links no ttrpc.
package fuselink

import (
	"encoding/binary"
	"fmt"
	"io"
)

const (
	// MaxIO is the most data in one read or write.
	MaxIO = 256 << 10
	// MaxMessage leaves room for the headers.
	MaxMessage = MaxIO + 4096

	// RequestHeader is the size of fuse_in_header: a length, an opcode, the request's number, a node and the caller.
	RequestHeader = 40
	// ReplyHeader is the size of fuse_out_header: a length, a status, and the request's number, which is 0 in a notice.
	ReplyHeader = 16
)

// ReadMessage reads one message into buf. A message below least bytes or beyond buf is an error.
func ReadMessage(r io.Reader, buf []byte, least int) ([]byte, error) {
	if _, err := io.ReadFull(r, buf[:4]); err != nil {
		return nil, err
	}
	size := int(binary.NativeEndian.Uint32(buf))
	if size < least || size > len(buf) {
		return nil, fmt.Errorf("a FUSE message claims to have %d bytes", size)
	}
	_, err := io.ReadFull(r, buf[4:size])
	return buf[:size], err
}

// AppendHeader starts a message to the guest, whose body will have size bytes.
func AppendHeader(buf []byte, size int, status int32, unique uint64) []byte {
	buf = binary.NativeEndian.AppendUint32(buf, uint32(ReplyHeader+size))
	buf = binary.NativeEndian.AppendUint32(buf, uint32(status))
	return binary.NativeEndian.AppendUint64(buf, unique)
}

// Request is a message from the guest's kernel, of at least RequestHeader bytes.
type Request []byte

// Opcode is what it asks for.
func (r Request) Opcode() Opcode { return Opcode(binary.NativeEndian.Uint32(r[4:])) }

// Unique is the number that its reply must have.
func (r Request) Unique() uint64 { return binary.NativeEndian.Uint64(r[8:]) }

// Node is what it is about.
func (r Request) Node() uint64 { return binary.NativeEndian.Uint64(r[16:]) }

// Body is what follows the header.
func (r Request) Body() []byte { return r[RequestHeader:] }
