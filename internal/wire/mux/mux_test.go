package mux

import (
	"bytes"
	"context"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"
)

func echoes(t *testing.T, host *Session, text []byte) net.Conn {
	t.Helper()
	near, far := net.Pipe()
	if err := host.Open(far); err != nil {
		t.Fatal(err)
	}
	go func() { _, _ = near.Write(text) }()
	got := make([]byte, len(text))
	if _, err := io.ReadFull(near, got); err != nil || !bytes.Equal(got, text) {
		t.Fatalf("the echo of %d bytes differs: %v", len(text), err)
	}
	return near
}

func TestConnectionsShareThePortUntilAReset(t *testing.T) {
	hostEnd, guestEnd := net.Pipe()
	defer func() { _ = hostEnd.Close() }()
	go func() {
		_ = Serve(guestEnd, func(conn net.Conn) {
			_, _ = io.Copy(conn, conn)
		})
	}()
	host := NewHost(hostEnd)
	first := echoes(t, host, bytes.Repeat([]byte("long"), recordSize))
	echoes(t, host, []byte("short"))
	if err := host.Reset(t.Context()); err != nil {
		t.Fatal(err)
	}
	if _, err := first.Read(make([]byte, 1)); err != io.EOF {
		t.Errorf("a connection from before the reset: %v", err)
	}
	echoes(t, host, []byte("after"))
}

func TestNewHostMayUseTheNumbersFromBeforeAReset(t *testing.T) {
	s := newSession(nil)
	old, _ := net.Pipe()
	s.conns[1] = old
	s.dropAll()
	fresh, _ := net.Pipe()
	s.conns[1] = fresh
	s.pump(1, old) // A guest can be saved before this has noticed the reset.
	if s.lookup(1) != fresh {
		t.Error("the end of the old connection closed the new one")
	}
}

func TestOversizedRecordEndsTheSession(t *testing.T) {
	port := struct {
		io.Reader
		io.Writer
	}{bytes.NewReader([]byte{kindData, 0, 0, 0, 1, 0xff, 0xff, 0xff, 0xff}), io.Discard}
	if err := newSession(port).run(); err == nil || err == io.EOF {
		t.Errorf("got %v", err)
	}
}

func TestGuestThatDoesNotReadHoldsUpNoCaller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		port, guest := net.Pipe()
		defer func() { _ = guest.Close() }()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := NewHost(port).Reset(ctx); err != context.DeadlineExceeded {
			t.Errorf("the reset gave %v", err)
		}
	})
	port, guest := net.Pipe()
	s := NewHost(port)
	near, far := net.Pipe()
	if err := s.Open(far); err != nil {
		t.Fatal(err)
	}
	_ = guest.Close()
	if _, err := near.Read(make([]byte, 1)); err != io.EOF {
		t.Errorf("the connection outlasts the port: %v", err)
	}
	if <-s.done; s.Open(far) == nil {
		t.Error("a connection was opened after the end")
	}
}

// A guest can open no connection to the host, and can write only to one that is open.
func FuzzGuest(f *testing.F) {
	for kind := range byte(6) {
		f.Add([]byte{kindData, 0, 0, 0, 1, 0, 0, 0, 2, 'h', 'i', kind, 0, 0, 0, 2, 0, 0, 0, 1, '!'})
	}
	f.Fuzz(func(t *testing.T, records []byte) {
		s := newSession(struct {
			io.Reader
			io.Writer
		}{bytes.NewReader(records), io.Discard})
		near, far := net.Pipe()
		s.conns[1] = far
		go func() { _ = s.run() }()
		got, _ := io.ReadAll(near)
		if <-s.done; len(got) > max(0, len(records)-headerSize) || len(s.conns) > 0 {
			t.Errorf("%q came of %q, and %d connections are left", got, records, len(s.conns))
		}
	})
}
