package machine

import (
	"bytes"
	"io"
	"net"
	"testing"
)

func TestAnswerToNoCallEndsTheConnection(t *testing.T) {
	frame := []byte{0, 0, 0, 2, 0, 0, 0, 1, 2, 0, 'h', 'i'}
	host, guest := net.Pipe()
	defer func() { _ = host.Close() }()
	go func() { _, _ = guest.Write(bytes.Repeat(frame, 1000)) }()
	conn := &controlConn{Conn: host}
	conn.owed.Add(2)
	if got, err := io.ReadAll(conn); err == nil || !bytes.Equal(got, bytes.Repeat(frame, 2)) {
		t.Errorf("read %q, and then %v", got, err)
	}
}
