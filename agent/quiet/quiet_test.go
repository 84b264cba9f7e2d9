package quiet

import (
	"bytes"
	"errors"
	"io"
	"os"
	"syscall"
	"testing"
)

func pipe(t *testing.T) (ends [2]*os.File, quiet [2]File) {
	var err error
	if ends[0], ends[1], err = os.Pipe(); err != nil {
		t.Fatal(err)
	}
	for i, end := range ends {
		t.Cleanup(func() { _ = end.Close() })
		if quiet[i].Raw, err = end.SyscallConn(); err != nil {
			t.Fatal(err)
		}
	}
	return ends, quiet
}

func TestMoreThanAPipeHoldsArrivesWhole(t *testing.T) {
	ends, quiet := pipe(t)
	sent := bytes.Repeat([]byte("0123456"), 100_000)
	go func() {
		if n, err := quiet[1].Write(sent); n != len(sent) || err != nil {
			t.Errorf("wrote %d bytes: %v", n, err)
		}
		_ = ends[1].Close()
	}()
	if got, err := io.ReadAll(quiet[0]); err != nil || !bytes.Equal(got, sent) {
		t.Errorf("read %d of %d bytes: %v", len(got), len(sent), err)
	}
}

func TestClosingEndsAReadAndFailsAWrite(t *testing.T) {
	ends, quiet := pipe(t)
	go func() { _ = ends[0].Close() }()
	if _, err := quiet[0].Read(make([]byte, 1)); err == nil || err == io.EOF {
		t.Errorf("the read ended with %v", err)
	}
	if _, err := quiet[1].Write(make([]byte, 1<<20)); !errors.Is(err, syscall.EPIPE) {
		t.Errorf("the write ended with %v", err)
	}
}
