package resources

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"syscall"

	"github.com/agentvm/agentvm/internal/host/users"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/lean"
	"github.com/agentvm/agentvm/internal/sys/tail"
)

// Anchor is the host process whose PID stands for a container: see cmd/agentvm-anchor.
type Anchor interface {
	PID() int
	// NextSignal waits for a signal that someone sends to the process. It fails once the process has ended.
	NextSignal() (syscall.Signal, error)
	// Close ends the process. It can be repeated.
	Close()
}

type anchor struct {
	cmd     *exec.Cmd
	signals *os.File
	exited  chan struct{}
}

// StartAnchor returns once the process is in the sandbox's network namespace and has changed its root directory to root.
func (s *Set) StartAnchor(root string) (Anchor, error) {
	signals, far, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	stderr := tail.New()
	cmd := exec.Command(settings.LibFile("agentvm-anchor"), root, strconv.Itoa(s.plan.Users.UID(users.Anchor)))
	cmd.Stdout, cmd.Stderr, cmd.Dir, cmd.Env = far, stderr, "/", lean.Env(1)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	// Its input closes when this process ends, however that happens.
	if _, err = cmd.StdinPipe(); err == nil {
		err = s.launch(cmd)
	}
	if err := errors.Join(err, far.Close()); err != nil {
		return nil, errors.Join(fmt.Errorf("start the task's process: %w", err), signals.Close())
	}
	a := &anchor{cmd: cmd, signals: signals, exited: make(chan struct{})}
	go func() {
		defer close(a.exited)
		_ = cmd.Wait() // It only ever ends by being killed.
	}()
	if _, err := a.NextSignal(); err != nil {
		a.Close()
		return nil, fmt.Errorf("start the task's process: %s", stderr)
	}
	return a, nil
}

func (a *anchor) PID() int { return a.cmd.Process.Pid }

func (a *anchor) NextSignal() (syscall.Signal, error) {
	var b [1]byte
	_, err := io.ReadFull(a.signals, b[:])
	return syscall.Signal(b[0]), err
}

func (a *anchor) Close() {
	_ = a.cmd.Process.Kill() // It may have exited.
	<-a.exited
	_ = a.signals.Close()
}
