package agent

import (
	"io"
	"sync"
	"time"
)

const (
	// maxHeld is how much output can wait for a barrier before the process does.
	maxHeld = 4 << 20
	// minPause is the least time between two barriers for the same output.
	minPause = 10 * time.Millisecond
)

// heldOutput delivers output only once the host has the files that were closed before it was written. It collects the output
// meanwhile, so that the process need not wait.
type heldOutput struct {
	to      io.Writer
	barrier interface {
		isOpen() bool
		wait()
	}

	mu      sync.Mutex // guards the fields below
	changed sync.Cond
	held    []byte
	// releasing is true while a goroutine delivers the held output, and draining while the process's exit waits for that.
	releasing, draining bool
	err                 error
}

// Write is not called concurrently.
func (h *heldOutput) Write(p []byte) (int, error) {
	h.mu.Lock()
	for len(h.held) >= maxHeld && h.err == nil {
		h.changed.Wait()
	}
	if h.err == nil && !h.releasing && h.barrier.isOpen() {
		h.mu.Unlock()
		return h.to.Write(p)
	}
	defer h.mu.Unlock()
	if h.err != nil {
		return 0, h.err
	}
	if h.held = append(h.held, p...); !h.releasing {
		h.releasing = true
		go h.release()
	}
	return len(p), nil
}

func (h *heldOutput) release() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for len(h.held) > 0 && h.err == nil {
		batch := h.held
		h.held = nil
		h.changed.Broadcast()
		h.mu.Unlock()
		began := time.Now()
		h.barrier.wait()
		cost := time.Since(began)
		_, err := h.to.Write(batch)
		h.mu.Lock()
		h.err = err
		h.pause(min(max(cost, minPause), time.Second))
	}
	h.releasing = false
	h.changed.Broadcast()
}

// pause leaves the CPU to a workload that prints as it writes its files, and so makes for fewer and larger rounds.
func (h *heldOutput) pause(length time.Duration) {
	over := false
	defer time.AfterFunc(length, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		over = true
		h.changed.Broadcast()
	}).Stop()
	for !over && !h.draining && len(h.held) < maxHeld/2 {
		h.changed.Wait()
	}
}

// drain waits until nothing is held.
func (h *heldOutput) drain() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.draining = true
	h.changed.Broadcast()
	for h.releasing {
		h.changed.Wait()
	}
	h.draining = false
}
