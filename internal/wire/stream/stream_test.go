package stream

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func connect(a, b *Stream) {
	near, far := net.Pipe()
	a.Attach(near)
	b.Attach(far)
}

// lossy drops whatever is written after its budget, as a snapshot drops what is in flight, and then says so.
type lossy struct {
	net.Conn
	budget *atomic.Int64
	broke  chan<- struct{}
}

func (l lossy) Write(p []byte) (int, error) {
	left := l.budget.Add(-int64(len(p)))
	if left >= 0 {
		return l.Conn.Write(p)
	}
	if left+int64(len(p)) >= 0 {
		_, _ = l.Conn.Write(p[:left+int64(len(p))])
		l.broke <- struct{}{}
	}
	return len(p), nil
}

func TestNoByteIsLostOrRepeatedAcrossBrokenConnections(t *testing.T) {
	for seed := range uint64(5) {
		random := rand.New(rand.NewPCG(seed, 0))
		sent := make([]byte, 3*Window)
		_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(sent)
		a, b := New(), New()
		got := make(chan []byte)
		for _, s := range []*Stream{a, b} {
			go func() { _, _ = s.Write(sent); s.CloseWrite() }()
			go func() { all, _ := io.ReadAll(s); got <- all }()
		}
		for done := 0; done < 2; {
			near, far := net.Pipe()
			budget, broke := new(atomic.Int64), make(chan struct{}, 1)
			budget.Store(random.Int64N(2 * Window))
			a.Attach(lossy{near, budget, broke})
			b.Attach(lossy{far, budget, broke})
			select {
			case <-broke:
			case all := <-got:
				if done++; !bytes.Equal(all, sent) {
					t.Fatalf("seed %d: %d bytes arrived, and they are not the %d that were sent", seed, len(all), len(sent))
				}
			}
		}
		_ = errors.Join(a.Close(), b.Close())
	}
}

func TestWriterWaitsForAReaderThatIsAWindowBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := New(), New()
		connect(a, b)
		var finished atomic.Bool
		go func() { _, _ = a.Write(make([]byte, Window+1)); finished.Store(true) }()
		if synctest.Wait(); finished.Load() {
			t.Error("the writer ran past the window")
		}
		_, _ = io.CopyN(io.Discard, b, Window)
		if synctest.Wait(); !finished.Load() {
			t.Error("the writer is still waiting")
		}
		_ = a.Close()
		<-b.Done()
		if rest, err := io.ReadAll(b); len(rest) != 1 || !errors.Is(err, ErrClosed) {
			t.Errorf("after the close, the peer read %d bytes and %v", len(rest), err)
		}
	})
}

// script is a peer that sends fixed bytes and ignores what it gets.
type script struct {
	io.Reader
	closed chan struct{}
	once   *atomic.Bool
}

func (script) Write(p []byte) (int, error) { return len(p), nil }

func (s script) Close() error {
	if s.once.CompareAndSwap(false, true) {
		close(s.closed)
	}
	return nil
}

func play(frames []byte) *Stream {
	s, peer := New(), script{bytes.NewReader(frames), make(chan struct{}), new(atomic.Bool)}
	s.Attach(peer)
	<-peer.closed
	return s
}

func TestPeerThatBreaksTheRulesEndsTheStream(t *testing.T) {
	var flood []byte
	for offset := uint64(0); offset <= Window; offset += maxPayload {
		flood = appendFrame(flood, kindData, offset, make([]byte, maxPayload))
	}
	for name, frames := range map[string][]byte{
		"more than the window":   flood,
		"a gap":                  appendFrame(nil, kindData, 1, []byte("x")),
		"an oversized frame":     appendFrame(nil, kindData, 0, make([]byte, maxPayload+1)),
		"an ack of unsent bytes": appendFrame(nil, kindAck, 1, nil),
		"an unknown kind":        appendFrame(nil, 99, 0, nil),
	} {
		if _, err := play(frames).Write([]byte("x")); !errors.Is(err, ErrProtocol) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func FuzzPeer(f *testing.F) {
	f.Add(appendFrame(appendFrame(nil, kindData, 0, []byte("hello")), kindEOF, 5, nil))
	f.Add(appendFrame(appendFrame(nil, kindData, 0, []byte("hello")), kindData, 2, []byte("llo there")))
	f.Add(appendFrame(nil, kindAck, 1<<63, nil))
	f.Fuzz(func(t *testing.T, frames []byte) {
		s := play(frames)
		_ = s.Close()
		if got, _ := io.ReadAll(s); len(got) > min(len(frames), Window) {
			t.Errorf("%d bytes came out of %d", len(got), len(frames))
		}
	})
}

func tcpPair(t *testing.T) (near, far *net.TCPConn) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err == nil {
		near, err = net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	}
	if err == nil {
		far, err = listener.AcceptTCP()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _, _ = listener.Close(), near.Close(), far.Close() })
	return near, far
}

func TestSpliceKeepsEveryByteAndAHalfClose(t *testing.T) {
	client, hostEnd := tcpPair(t)
	guestEnd, server := tcpPair(t)
	host, guest := New(), New()
	connect(host, guest)
	go host.Splice(hostEnd, time.Hour)
	go guest.Splice(guestEnd, time.Hour)
	sent := bytes.Repeat([]byte("0123456789"), Window)
	go func() { _, _ = client.Write(sent); _ = client.CloseWrite() }()
	go func() { all, _ := io.ReadAll(server); _, _ = server.Write(all); _ = server.Close() }()
	if got, err := io.ReadAll(client); err != nil || !bytes.Equal(got, sent) {
		t.Errorf("%d of %d bytes came back: %v", len(got), len(sent), err)
	}
	<-host.Done()
	<-guest.Done()
}

func TestSpliceEndsWhenTheClientHasGoneAndTheServerIsSilent(t *testing.T) {
	client, hostEnd := tcpPair(t)
	host, guest := New(), New()
	connect(host, guest)
	_ = client.Close()
	host.Splice(hostEnd, time.Millisecond)
	<-guest.Done()
}
