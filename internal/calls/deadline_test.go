package calls

import (
	"context"
	"errors"
	"net"
	"testing"
	"time"
)

func TestCallEndsAtItsDeadlineIfThePeerDoesNotRead(t *testing.T) {
	near, far := net.Pipe()
	defer far.Close() //nolint:errcheck // It is in memory.
	peer := NewPeer(near)
	go peer.Serve(nil)
	// The first call blocks in its write, and the second waits for the first.
	for range 2 {
		failed := make(chan error, 1)
		go func() {
			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
			defer cancel()
			_, err := Method[string, int]("Count").Call(ctx, peer, "words")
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
