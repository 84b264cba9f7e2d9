package agentvm

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"reflect"
	"sync"

	"github.com/agentvm/agentvm/internal/sandbox/stdio"
)

// streams copies between a Cmd's reader and writers and the pipes that the core uses.
type streams struct {
	// fail cancels the command.
	fail context.CancelCauseFunc
	// input and outputs are this side's ends of the pipes. Each may be nil.
	input   *os.File
	outputs [2]*os.File
	copying sync.WaitGroup

	mu  sync.Mutex
	err error // guarded by mu
}

// opener returns the function by which the core opens a command's streams.
func (s *streams) opener(c *Cmd) func(context.Context) (*stdio.IO, error) {
	return func(context.Context) (_ *stdio.IO, err error) {
		var stdin *os.File
		if c.Stdin != nil {
			if stdin, s.input, err = os.Pipe(); err != nil {
				return nil, err
			}
		}
		opened := stdio.FromFiles(stdin, nil, nil, c.Terminal != nil)
		if err := s.openOutputs(opened, c.Stdout, c.Stderr); err != nil {
			opened.Close()
			return nil, err
		}
		return opened, nil
	}
}

// openOutputs passes the pipes by path, as FIFOs. The core then sees that a client is attached, and does not count the sandbox as idle.
func (s *streams) openOutputs(opened *stdio.IO, stdout, stderr io.Writer) error {
	if stdout != nil && reflect.ValueOf(stdout).Comparable() && stdout == stderr {
		stdout = &lockedWriter{to: stdout}
		stderr = stdout
	}
	var paths [2]string
	for i, to := range []io.Writer{stdout, stderr} {
		if to == nil {
			to = io.Discard
		}
		r, w, err := os.Pipe()
		if err != nil {
			return err
		}
		defer w.Close() //nolint:errcheck // The core opens the pipe again.
		s.outputs[i], paths[i] = r, fmt.Sprint("/proc/self/fd/", w.Fd())
		s.copying.Go(func() { s.copyOutput(to, r) })
	}
	return opened.OpenOutputs(paths[0], paths[1], false)
}

func (s *streams) copyOutput(to io.Writer, from *os.File) {
	defer from.Close() //nolint:errcheck // It is only read.
	buffer := make([]byte, 32<<10)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			return // The output has ended, or abort has closed it.
		}
		// After a failure the pipe is still drained, because unread output would delay the report of the exit.
		if _, err := to.Write(buffer[:n]); err != nil {
			s.report(err)
			to = io.Discard
		}
	}
}

// copyInput starts to send the command's input, until ctx ends or dead is closed.
func (s *streams) copyInput(ctx context.Context, from io.Reader, dead <-chan struct{}) {
	if from == nil {
		return
	}
	go func() {
		buffer := make([]byte, 32<<10)
		for {
			select {
			case <-dead:
				return
			case <-ctx.Done():
				return
			default:
			}
			n, readErr := from.Read(buffer)
			if _, err := s.input.Write(buffer[:n]); err != nil {
				return // A command need not read all of its input.
			}
			if readErr == io.EOF {
				_ = s.input.Close() // Nothing is buffered.
				return
			} else if readErr != nil {
				s.report(readErr) // The pipe stays open, so that the command cannot mistake this for the end of its input.
				return
			}
		}
	}()
}

func (s *streams) report(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil {
		s.err = err
	}
	s.fail(err)
}

// failure returns the first error of the reader or a writer.
func (s *streams) failure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// wait returns once the outputs have been copied to their end.
func (s *streams) wait() {
	s.copying.Wait()
	_ = s.input.Close() // It may be nil or closed.
}

// abort drops the output that has not been copied yet, and then waits.
func (s *streams) abort() {
	_, _ = s.outputs[0].Close(), s.outputs[1].Close() // They may be nil or closed.
	s.wait()
}

// limitedBuffer keeps a guest from filling the program's memory.
type limitedBuffer struct {
	data  bytes.Buffer
	limit int64
}

func (b *limitedBuffer) Write(p []byte) (int, error) {
	n, _ := b.data.Write(p[:min(int64(len(p)), b.limit-int64(b.data.Len()))]) // It never fails.
	if n < len(p) {
		return n, ErrTooLarge
	}
	return n, nil
}

// tailBuffer keeps the last bytes that were written.
type tailBuffer struct{ data []byte }

func (b *tailBuffer) Write(p []byte) (int, error) {
	const kept = 32 << 10
	b.data = append(b.data, p...)
	b.data = b.data[max(0, len(b.data)-kept):]
	return len(p), nil
}

// lockedWriter lets two streams share a writer.
type lockedWriter struct {
	mu sync.Mutex
	to io.Writer // guarded by mu
}

func (w *lockedWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.to.Write(p)
}
