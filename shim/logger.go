package shim

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// logger is a program that takes a process's output, by containerd's protocol for binary:// URIs.
type logger struct {
	process *os.Process
	exited  chan struct{}
	grace   time.Duration
}

// startLogger returns the pipes for stdout and stderr, once the program is ready for them.
func startLogger(ctx context.Context, uri *url.URL, env []string, grace time.Duration) (l *logger, outputs [2]*os.File, err error) {
	cmd := exec.Command(uri.Path)
	for key, values := range uri.Query() {
		cmd.Args = append(cmd.Args, key, values[0])
	}
	cmd.Env = env

	// Its descriptors 3 and 4 are the outputs. It closes 5 when it is ready, and in version 2 writes a byte first.
	var ours, theirs [3]*os.File
	defer func() {
		closeAll(ours[2])
		if err != nil {
			closeAll(ours[:]...)
			l.stop()
			l, err = nil, fmt.Errorf("start the logger %s: %w", uri.Path, err)
		}
	}()
	var errs [3]error
	theirs[0], ours[0], errs[0] = os.Pipe()
	theirs[1], ours[1], errs[1] = os.Pipe()
	ours[2], theirs[2], errs[2] = os.Pipe()
	cmd.ExtraFiles = theirs[:]
	if err = errors.Join(errs[:]...); err == nil {
		err = cmd.Start()
	}
	closeAll(theirs[:]...)
	if err != nil {
		return nil, outputs, err
	}
	l = &logger{process: cmd.Process, exited: make(chan struct{}), grace: grace}
	go func(exited chan struct{}) {
		defer close(exited)
		_ = cmd.Wait() // Its status concerns no client.
	}(l.exited)

	defer context.AfterFunc(ctx, func() { closeAll(ours[2]) })()
	switch _, err := ours[2].Read(make([]byte, 1)); {
	case ctx.Err() != nil:
		return l, outputs, context.Cause(ctx)
	case err == io.EOF && uri.Scheme == "binary-v2":
		return l, outputs, errors.New("it did not say that it was ready")
	}
	return l, [2]*os.File(ours[:2]), nil
}

// stop waits for a logger whose pipes are closed, and signals it if it does not exit.
func (l *logger) stop() {
	if l == nil {
		return
	}
	for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		select {
		case <-l.exited:
			return
		case <-time.After(l.grace):
			_ = l.process.Signal(sig) // It may have exited since.
		}
	}
	<-l.exited
}

// closeAll closes pipes, some of which may be nil or closed already.
func closeAll(files ...*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}
