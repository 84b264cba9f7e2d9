package stdio

import (
	"context"
	"fmt"
	"io"
	"math"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// maxStall is how long an exit waits for a client that has stopped reading the end of the output.
const maxStall = 30 * time.Second

// output copies a stream to the client, and counts the bytes copied. The methods that IO calls on any output accept nil.
type output struct {
	to *os.File
	// hold is this process's reader on a FIFO. It keeps the output buffered for a client that attaches later.
	hold *os.File
	// writeMu is held during each write, and holdMu guards hold.
	writeMu, holdMu sync.Mutex

	mu           sync.Mutex // guards the fields below
	changed      sync.Cond
	copying      bool
	copied       uint64
	finalMessage string
}

func newOutput(to *os.File) *output {
	o := &output{to: to}
	o.changed.L = &o.mu
	return o
}

func openOutput(path string, create bool) (o *output, err error) {
	o = newOutput(nil)
	flags := os.O_WRONLY | os.O_APPEND
	if create {
		flags |= os.O_CREATE
	}
	if isFIFO(path) {
		o.hold, err = os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	}
	if err == nil {
		o.to, err = os.OpenFile(path, flags, 0o644)
	}
	return o, err
}

func (o *output) update(change func()) {
	o.mu.Lock()
	defer o.mu.Unlock()
	change()
	o.changed.Broadcast()
}

func (o *output) start(from io.Reader) {
	o.update(func() { o.copying = true })
	go func() {
		_, _ = io.Copy(o, from) // The end of the stream and its loss are the same to the client.
		var message string
		o.update(func() { message = o.finalMessage })
		_, _ = o.to.WriteString(message)
		o.drain(context.Background())
		o.close()
		o.update(func() { o.copying = false })
	}()
}

// Write discards what the client can no longer accept, as when a logger has died, so that the process does not block.
func (o *output) Write(p []byte) (int, error) {
	o.writeMu.Lock()
	_, _ = o.to.Write(p)
	o.writeMu.Unlock()
	o.update(func() { o.copied += uint64(len(p)) })
	return len(p), nil
}

// await waits until the client has received count bytes, or the stream has ended, or ctx ends.
func (o *output) await(ctx context.Context, count uint64) (complete bool) {
	if o == nil {
		return true
	}
	defer context.AfterFunc(ctx, func() { o.update(func() {}) })()
	o.mu.Lock()
	for o.copying && o.copied < count && ctx.Err() == nil {
		o.changed.Wait()
	}
	complete = o.copied >= count
	o.mu.Unlock()
	o.drain(ctx)
	return complete
}

// drain waits while a client is reading what is left in a FIFO. containerd's client closes its end as soon as it
// hears of the exit, and would lose the rest. The kernel has no event for a pipe that becomes empty.
func (o *output) drain(ctx context.Context) {
	wasFIFO := o.closeHold()
	if !wasFIFO {
		return
	}
	before, moved := 0, time.Now()
	for pause := 100 * time.Microsecond; ctx.Err() == nil && time.Since(moved) < maxStall; pause = min(2*pause, 50*time.Millisecond) {
		left := o.unread()
		if left == 0 {
			return
		}
		if left != before {
			before, moved = left, time.Now()
		}
		time.Sleep(pause)
	}
}

// closeHold closes this process's reader, and reports whether the output is a FIFO.
func (o *output) closeHold() bool {
	o.holdMu.Lock()
	defer o.holdMu.Unlock()
	_ = o.hold.Close() // It may be nil, or closed already.
	return o.hold != nil
}

// isBroken reports whether a FIFO has no reader.
func isBroken(fd uintptr) bool {
	n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd)}}, 0)
	return n > 0
}

// hasReader reports whether a client has the FIFO open. It closes hold during the check, so it must exclude writes. A blocked
// write means that the client is not reading, which counts as no reader.
func (o *output) hasReader() (has bool) {
	if o == nil || !o.writeMu.TryLock() {
		return false
	}
	defer o.writeMu.Unlock()
	o.holdMu.Lock()
	defer o.holdMu.Unlock()
	if raw, err := o.to.SyscallConn(); err == nil && o.hold.Close() == nil {
		_ = raw.Control(func(fd uintptr) {
			has = !isBroken(fd)
			if again, err := os.OpenFile(fmt.Sprint("/proc/self/fd/", fd), os.O_RDONLY|unix.O_NONBLOCK, 0); err == nil {
				o.hold = again
			}
		})
	}
	return has
}

// unread counts the bytes in the FIFO, or none if it has no reader.
func (o *output) unread() (count int) {
	if raw, err := o.to.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if !isBroken(fd) {
				count, _ = unix.IoctlGetInt(int(fd), unix.TIOCINQ)
			}
		})
	}
	return count
}

func (o *output) setFinalMessage(message string) {
	if o != nil {
		o.update(func() { o.finalMessage = message })
	}
}

func (o *output) finish(ctx context.Context) {
	o.await(ctx, math.MaxUint64)
	o.close()
}

func (o *output) close() {
	if o != nil {
		_ = o.to.Close()
		o.closeHold()
	}
}
