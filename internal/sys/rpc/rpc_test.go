package rpc

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

const (
	echo      Method[string, string]      = "Echo"
	largeEcho LargeMethod[string, string] = "LargeEcho"
	dataFrame                             = 3
)

func pipe(t *testing.T) (near, far net.Conn) {
	near, far = net.Pipe()
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	return near, far
}

func handlersOf(handle func(string) (string, error)) Handlers {
	h := Handlers{}
	echo.Handle(h, handle)
	largeEcho.Handle(h, handle)
	return h
}

func connect(t *testing.T, handle func(string) (string, error)) *Client {
	near, far := pipe(t)
	go ServeConn(far, handlersOf(handle))
	return NewClient(near)
}

func frame(id uint32, kind byte, body []byte) []byte {
	return slices.Concat(binary.BigEndian.AppendUint32(nil, uint32(len(body))), binary.BigEndian.AppendUint32(nil, id), []byte{kind, 0}, body)
}

func echoRequest(id uint32) []byte {
	payload, _ := proto.Marshal(wrapperspb.Bytes([]byte(`"a"`)))
	body, _ := proto.Marshal(&ttrpc.Request{Service: service, Method: string(echo), Payload: payload})
	return frame(id, requestFrame, body)
}

// lineCounter counts what ttrpc logs.
type lineCounter struct{ atomic.Int64 }

func (c *lineCounter) Write(p []byte) (int, error) {
	c.Add(1)
	return len(p), nil
}

func countLog(t *testing.T) *lineCounter {
	lines, before := &lineCounter{}, log.L.Logger.Out
	log.L.Logger.SetOutput(lines)
	t.Cleanup(func() { log.L.Logger.SetOutput(before) })
	return lines
}

func TestErrorKeepsItsClassAndMessage(t *testing.T) {
	for _, c := range []struct {
		sent, class error
		message     string
	}{
		{errdefs.ErrNotFound.WithMessage("no such key"), errdefs.ErrNotFound, "no such key"},
		{fmt.Errorf("save: %w", errdefs.ErrFailedPrecondition), errdefs.ErrFailedPrecondition, "save: failed precondition"},
		{errors.New("a bad \xff name"), errdefs.ErrUnknown, "a bad \ufffd name"},
	} {
		client := connect(t, func(string) (string, error) { return "", c.sent })
		_, small := echo.Call(t.Context(), client, "")
		_, large := largeEcho.Call(t.Context(), client, "")
		for _, err := range []error{small, large} {
			if !errors.Is(err, c.class) || err.Error() != c.message {
				t.Errorf("%q arrived as %v", c.sent, err)
			}
		}
	}
}

func TestCallEndsAtItsDeadlineIfThePeerDoesNotRead(t *testing.T) {
	near, _ := pipe(t)
	client := NewClient(near)
	// The first call blocks in its write. Later calls wait for that write, and the last ones for a slot.
	for i := range maxCalls + 2 {
		call := func(ctx context.Context) (string, error) { return echo.Call(ctx, client, "words") }
		if i == 1 || i == 2 {
			call = func(ctx context.Context) (string, error) { return largeEcho.Call(ctx, client, "words") }
		}
		failed := make(chan error, 1)
		go func() {
			ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
			defer cancel()
			_, err := call(ctx)
			failed <- err
		}()
		select {
		case err := <-failed:
			if !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("the error is %v", err)
			}
		case <-time.After(10 * time.Second):
			t.Fatal("the call hangs")
		}
	}
}

func TestDeadOrLyingPeerGivesErrClosed(t *testing.T) {
	for name, answer := range map[string][]byte{
		"no answer":        nil,
		"half an answer":   frame(1, responseFrame, make([]byte, 20))[:15],
		"stray responses":  bytes.Repeat(frame(7, responseFrame, nil), 100),
		"a data frame":     frame(1, dataFrame, nil),
		"a call in return": echoRequest(3),
	} {
		t.Run(name, func(t *testing.T) {
			logged := countLog(t)
			near, far := pipe(t)
			go func() {
				_, _ = far.Read(make([]byte, 1024))
				_, _ = far.Write(answer)
				_ = far.Close()
			}()
			client := NewClient(near)
			for range 2 {
				if _, err := echo.Call(t.Context(), client, "a"); !errors.Is(err, ErrClosed) || logged.Load() > 0 {
					t.Errorf("the error is %v, with %d log lines", err, logged.Load())
				}
			}
		})
	}
}

func TestLateResponseIsNotLogged(t *testing.T) {
	logged := countLog(t)
	synctest.Test(t, func(t *testing.T) {
		client := connect(t, func(text string) (string, error) {
			time.Sleep(time.Minute)
			return text, nil
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := echo.Call(ctx, client, "first"); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("the error is %v", err)
		}
		if got, err := echo.Call(t.Context(), client, "second"); got != "second" || logged.Load() > 0 {
			t.Errorf("got %q, with %d log lines: %v", got, logged.Load(), err)
		}
	})
}

func TestClientStaysWithinTheServersLimit(t *testing.T) {
	client := connect(t, func(text string) (string, error) {
		time.Sleep(50 * time.Millisecond)
		return text, nil
	})
	var calls sync.WaitGroup
	for i := range 4 * maxCalls {
		calls.Go(func() {
			if got, err := echo.Call(t.Context(), client, fmt.Sprint(i)); got != fmt.Sprint(i) {
				t.Errorf("call %d got %q: %v", i, got, err)
			}
		})
	}
	calls.Wait()
}

func TestServerDropsAPeerThatBreaksTheRules(t *testing.T) {
	var flood []byte
	for i := range uint32(2 * maxCalls) {
		flood = append(flood, echoRequest(2*i+1)...)
	}
	for name, c := range map[string]struct {
		input    []byte
		handlers int64
	}{
		"too many calls":  {flood, maxCalls},
		"a reused stream": {slices.Concat(echoRequest(1), echoRequest(1), echoRequest(3)), 1},
		"a data frame":    {slices.Concat(echoRequest(1), frame(1, dataFrame, []byte{0}), echoRequest(3)), 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			near, far := pipe(t)
			go func() { _, _ = near.Write(c.input) }()
			var started atomic.Int64
			ServeConn(far, handlersOf(func(string) (string, error) {
				started.Add(1)
				<-t.Context().Done()
				return "", nil
			}))
			synctest.Wait()
			if started.Load() != c.handlers {
				t.Errorf("%s: %d handlers ran", name, started.Load())
			}
		})
	}
}

func TestLargeMethodCarriesUpTo32MiB(t *testing.T) {
	client := connect(t, func(text string) (string, error) {
		if text == "more" {
			return strings.Repeat("a", maxLarge+partSize), nil
		}
		return text, nil
	})
	const quotes = 2
	for _, size := range []int{quotes, partSize - 1, partSize, partSize + 1, maxLarge, quotes} {
		text := strings.Repeat("0123456", size/7+1)[:size-quotes]
		if got, err := largeEcho.Call(t.Context(), client, text); err != nil || got != text {
			t.Errorf("%d bytes came back as %d: %v", size, len(got)+quotes, err)
		}
	}
	if _, err := largeEcho.Call(t.Context(), client, "more"); err == nil {
		t.Error("a response over the limit passed")
	}
}

// The shim reads these frames from a gateway, which a guest may have taken over. Each request gets at most one response.
func FuzzServe(f *testing.F) {
	for _, seed := range [][]byte{
		nil, echoRequest(3), echoRequest(1), echoRequest(4), frame(1, dataFrame, []byte{0}), frame(3, requestFrame, []byte("\xff")),
		frame(3, requestFrame, nil), frame(1, responseFrame, nil), echoRequest(3)[:12], {0xff, 0, 0, 0, 0, 0, 0, 3, requestFrame, 0},
	} {
		f.Add(slices.Concat(echoRequest(1), seed))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		logged := countLog(t)
		synctest.Test(t, func(t *testing.T) {
			near, far := pipe(t)
			go ServeConn(far, handlersOf(func(text string) (string, error) { return text, nil }))
			go func() { _, _ = near.Write(input) }()
			_ = near.SetReadDeadline(time.Now().Add(time.Second))
			output, _ := io.ReadAll(near)
			for answered := map[uint32]bool{}; len(output) >= headerSize; {
				id := binary.BigEndian.Uint32(output[4:])
				if output[8] != responseFrame || answered[id] || !bytes.Contains(input, append(output[4:8:8], requestFrame)) {
					t.Fatalf("%x was answered by %x", input, output)
				}
				answered[id] = true
				output = output[min(len(output), headerSize+int(binary.BigEndian.Uint32(output))):]
			}
			if logged.Load() > 1 {
				t.Errorf("%x caused %d log lines", input, logged.Load())
			}
		})
	})
}
