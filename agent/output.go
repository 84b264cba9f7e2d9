package agent

import (
	"errors"
	"os"
	"sync"
	"syscall"
	"time"
)

const (
	outputBuffer = 32 << 10
	// maxBacklog is the most that an unprivileged process can make a pipe hold.
	maxBacklog = 1 << 20
)

// output copies a pipe or terminal to a stream, and reports how much had been written when the process exited. It cannot wait for
// EOF, because the process may have left children that keep the pipe open.
type output struct {
	from *os.File
	to   *endpoint
	held heldOutput // in front of to
	// terminal makes the output end when the process exits, as under runc. Clients wait for that end.
	terminal bool

	reportOnce sync.Once
	flushed    chan uint64
	// lastWords holds the message that flush adds.
	lastWords chan string
}

func startOutput(from *os.File, to *endpoint, terminal bool, b barrier) *output {
	o := &output{from: from, to: to, terminal: terminal, flushed: make(chan uint64, 1), lastWords: make(chan string, 1)}
	o.held.to, o.held.barrier, o.held.changed.L = to, b, &o.held.mu
	go o.copy()
	return o
}

// flush queues everything written so far and then a message, and returns the total, without waiting for the host to read it. Call it
// only once.
func (o *output) flush(message string) uint64 {
	if o == nil {
		return 0
	}
	o.lastWords <- message
	o.to.extendWindow(maxBacklog + 2*maxHeld + 4*outputBuffer + len(message))
	_ = o.from.SetReadDeadline(time.Unix(1, 0)) // This fails only after copy has ended, which also reports the total.
	return <-o.flushed
}

func (o *output) copy() {
	var total uint64
	report := func() { o.reportOnce.Do(func() { o.flushed <- o.to.count() }) }
	defer report()
	defer o.to.closeWrite()
	defer o.held.drain()

	buf := make([]byte, outputBuffer)
	send := func(n int) bool {
		n, err := o.held.Write(buf[:n])
		total += uint64(n)
		return err == nil
	}
	for {
		n, err := o.from.Read(buf)
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			if err != nil || !send(n) {
				return
			}
			continue
		}
		// flush has set the deadline to interrupt the read. If the file has been closed since, the next read reports it.
		_ = o.from.SetReadDeadline(time.Time{})
		for limit := total + maxBacklog; total < limit; {
			if n := readNow(o.from, buf); n <= 0 || !send(n) {
				break
			}
		}
		if message := <-o.lastWords; message != "" {
			_, _ = o.held.Write([]byte(message)) // The next write fails too.
		}
		o.held.drain()
		report()
		if o.terminal {
			return
		}
	}
}

// readNow reads the available data, without waiting for more.
func readNow(from *os.File, buf []byte) (n int) {
	_ = withFD(from, func(fd int) (err error) { // After an error, n is not positive.
		n, err = syscall.Read(fd, buf)
		return err
	})
	return n
}
