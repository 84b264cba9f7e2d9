package vm

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"testing"
)

func TestAnswerToNoCallEndsTheConnection(t *testing.T) {
	frame := []byte{0, 0, 0, 2, 0, 0, 0, 1, 2, 0, 'h', 'i'}
	host, guest := net.Pipe()
	defer func() { _ = host.Close() }()
	go func() { _, _ = guest.Write(bytes.Repeat(frame, 1000)) }()
	conn := newControlConn(0)
	conn.replace(host)
	conn.unanswered.Add(2)
	if got, err := io.ReadAll(conn); err == nil || !bytes.Equal(got, bytes.Repeat(frame, 2)) {
		t.Errorf("read %q, and then %v", got, err)
	}
}

func FuzzControl(f *testing.F) {
	f.Add([]byte{0, 0, 0, 1, 0, 0, 0, 1, 2, 0, 'x', 0, 0, 0, 0, 0, 0, 0, 3, 2, 0})
	f.Add([]byte{0xff, 0xff, 0xff, 0xff, 0, 0, 0, 1, 2, 0, 'x'})
	f.Fuzz(func(t *testing.T, frames []byte) {
		host, guest := net.Pipe()
		defer func() { _ = host.Close() }()
		go func() { _, _ = guest.Write(frames); _ = guest.Close() }()
		conn := newControlConn(0)
		conn.replace(host)
		conn.unanswered.Add(1)
		got, _ := io.ReadAll(conn)
		if len(frames) > maxAnswer && bytes.HasSuffix(got, tooLong) {
			return
		}
		if !bytes.HasPrefix(frames, got) || len(got) > 0 && len(got) > frameHeader+int(binary.BigEndian.Uint32(got)) {
			t.Errorf("%q came of %q", got, frames)
		}
	})
}

func TestHalfAnAnswerEndsWithItsSession(t *testing.T) {
	frame := []byte{0, 0, 0, 2, 0, 0, 0, 1, 2, 0, 'h', 'i'}
	conn := newControlConn(0)
	conn.unanswered.Add(2)
	go func() {
		for _, sent := range [][]byte{frame[:11], frame} {
			host, guest := net.Pipe()
			conn.replace(host)
			_, _ = guest.Write(sent)
		}
		_ = conn.Close()
	}()
	if got, _ := io.ReadAll(conn); !bytes.Equal(got, frame) {
		t.Errorf("read %q", got)
	}
}
