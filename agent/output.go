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

// output copies a pipe or terminal to a stream, and can say how much had been written when its process exited.
// Waiting for EOF would not do, because the process may have left children that keep the pipe open.
type output struct {
	from *os.File
	to   *joint
	// terminal makes the output end with the process, as under runc. Clients wait for that.
	terminal bool

	settling sync.Once
	settled  chan uint64
}

func startOutput(from *os.File, to *joint, terminal bool) *output {
	o := &output{from: from, to: to, terminal: terminal, settled: make(chan uint64, 1)}
	go o.copy()
	return o
}

// settle returns a count that covers everything written so far, without waiting for the host to read it.
// It may be called once.
func (o *output) settle() uint64 {
	if o == nil {
		return 0
	}
	o.to.overdraw(maxBacklog + 2*outputBuffer)
	_ = o.from.SetReadDeadline(time.Unix(1, 0)) // This fails only after the copy has ended, which settles too.
	return <-o.settled
}

func (o *output) copy() {
	var total uint64
	report := func() { o.settling.Do(func() { o.settled <- o.to.count() }) }
	defer report()
	defer o.to.closeWrite()

	buf := make([]byte, outputBuffer)
	send := func(n int) bool {
		n, err := o.to.Write(buf[:n])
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
		_ = o.from.SetReadDeadline(time.Time{}) // If the file has been closed, the next read says so.
		for limit := total + maxBacklog; total < limit; {
			if n := o.readNow(buf); n <= 0 || !send(n) {
				break
			}
		}
		if report(); o.terminal {
			return
		}
	}
}

// readNow reads what is there, without waiting for more.
func (o *output) readNow(buf []byte) (n int) {
	if raw, err := o.from.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = syscall.Read(int(fd), buf) })
	}
	return n
}
