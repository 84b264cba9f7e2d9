package wire

import (
	"encoding/binary"
	"fmt"
	"io"
)

// FilesChannel carries the kernel's FUSE messages as they are. Each starts with its own length.
const (
	// MaxFileIO is the most data in one read or write.
	MaxFileIO = 256 << 10
	// MaxFileMessage leaves room for the headers.
	MaxFileMessage = MaxFileIO + 4096
)

// ReadFileMessage reads one message into buf. A message below least bytes or beyond buf is an error.
func ReadFileMessage(r io.Reader, buf []byte, least int) ([]byte, error) {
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
