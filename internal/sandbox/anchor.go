package sandbox

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"syscall"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/lean"
	"github.com/agentvm/agentvm/internal/sys/tail"
)

// Anchor is the host process whose PID stands for a container: see cmd/agentvm-anchor.
type Anchor struct {
	cmd     *exec.Cmd
	signals *os.File
	exited  chan struct{}
}

// StartAnchor returns once the process is in the sandbox's network namespace and has root as its root.
func (s *Sandbox) StartAnchor(root string) (*Anchor, error) {
	signals, far, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	complaint := tail.New()
	cmd := exec.Command(settings.LibFile("agentvm-anchor"), root, strconv.Itoa(anchorUsers+os.Getpid()))
	cmd.Stdout, cmd.Stderr, cmd.Dir, cmd.Env = far, complaint, "/", lean.Env(1)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	// Its input closes when this process ends, however that happens.
	if _, err = cmd.StdinPipe(); err == nil {
		err = s.Launch(cmd)
	}
	if err := errors.Join(err, far.Close()); err != nil {
		return nil, errors.Join(fmt.Errorf("start the task's process: %w", err), signals.Close())
	}
	a := &Anchor{cmd: cmd, signals: signals, exited: make(chan struct{})}
	go func() {
		defer close(a.exited)
		_ = cmd.Wait() // It only ever ends by being killed.
	}()
	if _, err := a.NextSignal(); err != nil {
		a.Close()
		return nil, fmt.Errorf("start the task's process: %s", complaint)
	}
	return a, nil
}

// PID is the process's ID.
func (a *Anchor) PID() int { return a.cmd.Process.Pid }

// NextSignal waits for a signal that someone sent to the process. It fails once the process has ended.
func (a *Anchor) NextSignal() (syscall.Signal, error) {
	var b [1]byte
	_, err := io.ReadFull(a.signals, b[:])
	return syscall.Signal(b[0]), err
}

// Close ends the process. It can be repeated.
func (a *Anchor) Close() {
	_ = a.cmd.Process.Kill() // It may have exited.
	<-a.exited
	_ = a.signals.Close()
}
