package main

import (
	"bufio"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"
)

const (
	chunkSize = 64 << 10
	heartbeat = 2 * time.Second
)

type kind int

const (
	// From the machine.
	kindRun   kind = iota + 1
	kindStdin      // no data means end of file
	kindSignal
	// From the lab.
	kindAlive
	kindWantStdin // one chunk at a time, so that unread input never holds up a signal
	kindStdout
	kindStderr
	kindExit
)

// message is gob-encoded because arguments and environment need not be UTF-8.
type message struct {
	Kind    kind
	Data    []byte
	Number  int
	Command *command
}

type command struct {
	Args, Env []string
	Dir       string
}

// link carries messages over the lab's one serial port.
type link struct {
	mu  sync.Mutex
	enc *gob.Encoder // guarded by mu
	dec *gob.Decoder
}

func newLink(rw io.ReadWriter) *link {
	return &link{enc: gob.NewEncoder(rw), dec: gob.NewDecoder(bufio.NewReaderSize(rw, chunkSize))}
}

// send reports no error, because receive notices a broken link too.
func (l *link) send(m message) {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.enc.Encode(m)
}

func (l *link) receive() (m message, err error) {
	err = l.dec.Decode(&m)
	return m, err
}

type stdio struct {
	in       io.Reader
	out, err io.Writer
}

// drive is the machine's end of the link. It asks the lab to run cmd, and returns the exit status.
func drive(conn net.Conn, cmd command, std stdio, signals <-chan os.Signal, watchdog time.Duration) (int, error) {
	l := newLink(conn)
	started := false
	for {
		// The deadline restarts for each read, so that a slow reader of our output does not trip the watchdog.
		if err := conn.SetReadDeadline(time.Now().Add(watchdog)); err != nil {
			return 0, err
		}
		m, err := l.receive()
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return 0, fmt.Errorf("it gave no sign of life for %v", watchdog)
		} else if err != nil {
			return 0, fmt.Errorf("it stopped (%w)", err)
		}
		switch m.Kind {
		case kindAlive:
			if !started {
				started = true
				go func() {
					l.send(message{Kind: kindRun, Command: &cmd})
					for s := range signals {
						l.send(message{Kind: kindSignal, Number: int(s.(syscall.Signal))})
					}
				}()
			}
		case kindWantStdin:
			go func() {
				buf := make([]byte, chunkSize)
				n, _ := io.ReadAtLeast(std.in, buf, 1)
				l.send(message{Kind: kindStdin, Data: buf[:n]})
			}()
		case kindStdout:
			_, err = std.out.Write(m.Data)
		case kindStderr:
			_, err = std.err.Write(m.Data)
		case kindExit:
			return m.Number, nil
		}
		if err != nil {
			return 0, fmt.Errorf("passing its output on: %w", err)
		}
	}
}

type outputWriter struct {
	link *link
	kind kind
}

func (w outputWriter) Write(p []byte) (int, error) {
	w.link.send(message{Kind: w.kind, Data: p})
	return len(p), nil
}

// serve is the lab's end of the link. It runs one command, and returns when the link breaks.
func serve(port io.ReadWriter) error {
	l := newLink(port)
	done := make(chan struct{})
	defer close(done)
	go func() {
		for {
			l.send(message{Kind: kindAlive})
			select {
			case <-done:
				return
			case <-time.After(heartbeat):
			}
		}
	}()

	m, err := l.receive()
	if err != nil {
		return err
	}
	cmd := exec.Command(m.Command.Args[0], m.Command.Args[1:]...)
	cmd.Env, cmd.Dir = m.Command.Env, m.Command.Dir
	cmd.Stdout, cmd.Stderr = outputWriter{l, kindStdout}, outputWriter{l, kindStderr}
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() {
		_ = cmd.Wait() // ProcessState holds the outcome.
		l.send(message{Kind: kindExit, Number: shellStatus(cmd.ProcessState)})
	}()

	l.send(message{Kind: kindWantStdin})
	for {
		m, err := l.receive()
		switch {
		case err != nil:
			return err
		case m.Kind == kindSignal:
			_ = cmd.Process.Signal(syscall.Signal(m.Number)) // it may have exited
		case len(m.Data) == 0:
			_ = stdin.Close()
		default:
			go func() {
				if _, err := stdin.Write(m.Data); err == nil {
					l.send(message{Kind: kindWantStdin})
				}
			}()
		}
	}
}

func shellStatus(state *os.ProcessState) int {
	if status := state.Sys().(syscall.WaitStatus); status.Signaled() {
		return 128 + int(status.Signal())
	}
	return state.ExitCode()
}
