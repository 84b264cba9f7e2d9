package agent

import (
	"bytes"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// heldRig is the barrier and the client of a heldOutput. Each wait at the barrier lasts until the test calls pass.
type heldRig struct {
	*testing.T
	*heldOutput
	open   atomic.Bool
	passes chan struct{}

	clientMu  sync.Mutex
	delivered bytes.Buffer
	failure   error
}

type heldClient struct{ *heldRig }

func (c heldClient) Write(p []byte) (int, error) {
	c.clientMu.Lock()
	defer c.clientMu.Unlock()
	if c.failure != nil {
		return 0, c.failure
	}
	return c.delivered.Write(p)
}

func (r *heldRig) isOpen() bool { return r.open.Load() }
func (r *heldRig) wait()        { <-r.passes }
func (r *heldRig) pass()        { r.passes <- struct{}{} }

func testHeld(t *testing.T, test func(*heldRig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &heldRig{T: t, passes: make(chan struct{})}
		r.heldOutput = &heldOutput{to: heldClient{r}, barrier: r}
		r.changed.L = &r.mu
		test(r)
		r.drain()
	})
}

func (r *heldRig) print(text string) {
	if n, err := io.WriteString(r.heldOutput, text); n != len(text) || err != nil {
		r.Errorf("wrote %d of %d bytes: %v", n, len(text), err)
	}
}

func (r *heldRig) expect(when, want string) {
	r.Helper()
	synctest.Wait()
	r.clientMu.Lock()
	defer r.clientMu.Unlock()
	if got := r.delivered.String(); got != want {
		r.Errorf("%s, the client has %.40q, want %.40q", when, got, want)
	}
}

func TestOutputWaitsForABarrierThatBeganAfterIt(t *testing.T) {
	testHeld(t, func(r *heldRig) {
		r.print("1")
		r.expect("during the first barrier", "")
		r.open.Store(true) // Later output still must not overtake what is held.
		r.print("2")
		r.print("3")
		r.pass()
		r.expect("after the first barrier", "1")
		r.pass()
		r.expect("after the second barrier", "123")
		time.Sleep(time.Second)
		r.print("4")
		r.expect("with no file to wait for", "1234")
	})
}

func TestProcessWaitsOnceTooMuchOutputIsHeld(t *testing.T) {
	testHeld(t, func(r *heldRig) {
		most := string(make([]byte, maxHeld))
		r.print("1")
		synctest.Wait()
		r.print(most)
		var written atomic.Bool
		go func() { r.print("2"); written.Store(true) }()
		if synctest.Wait(); written.Load() {
			r.Error("more than the limit is held")
		}
		r.pass()
		if synctest.Wait(); !written.Load() {
			r.Error("the process waits for a pause between barriers")
		}
		r.pass()
		r.pass()
		r.expect("in the end", "1"+most+"2")
	})
}

func TestDrainWaitsForTheBarrierButNotForAPause(t *testing.T) {
	testHeld(t, func(r *heldRig) {
		r.print("1")
		synctest.Wait()
		r.print("2")
		var drained atomic.Bool
		go func() { r.drain(); drained.Store(true) }()
		began := time.Now()
		r.pass()
		if r.expect("after the first barrier", "1"); drained.Load() {
			r.Error("the exit has overtaken the output")
		}
		r.pass()
		if r.expect("after the second barrier", "12"); !drained.Load() || time.Since(began) > 0 {
			r.Errorf("after %s of the test's own clock, drained is %t", time.Since(began), drained.Load())
		}
	})
}

func TestClientsFailureReachesTheProcess(t *testing.T) {
	testHeld(t, func(r *heldRig) {
		r.failure = io.ErrClosedPipe
		r.print("1")
		r.pass()
		synctest.Wait()
		if _, err := r.Write([]byte("2")); err != io.ErrClosedPipe {
			r.Errorf("the next write got %v", err)
		}
	})
}
