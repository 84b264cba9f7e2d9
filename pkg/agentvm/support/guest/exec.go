package guest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/api/toolbox"
)

// exitStatus passes a command's status to Main.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

func isUnknownCommand(err error) bool { return errors.Is(err, exec.ErrNotFound) }

// setUp enters the command's directory, and returns the path of its program.
func setUp(r request) (program string, err error) {
	if len(r.args) == 0 {
		return "", errors.New("the command is empty")
	}
	if err := errors.Join(os.Chdir(r.path), os.Setenv("PWD", r.path)); err != nil {
		return "", err
	}
	// The command may open /dev/stdout again, which needs permission on the pipe.
	for _, f := range []*os.File{os.Stdin, os.Stdout, os.Stderr} {
		if info, statErr := f.Stat(); statErr == nil && info.Mode()&fs.ModeNamedPipe != 0 {
			err = errors.Join(err, r.user.Own(f))
		}
	}
	program, lookErr := exec.LookPath(r.args[0])
	if errors.Is(lookErr, exec.ErrDot) {
		lookErr = nil // A shell would run it too.
	}
	return program, errors.Join(err, lookErr)
}

func replace(r request) error {
	program, err := setUp(r)
	if err != nil {
		return err
	}
	if err := errors.Join(r.user.Own(os.Stdin), r.user.Become()); err != nil {
		return err
	}
	return fmt.Errorf("%s: %w", r.args[0], syscall.Exec(program, r.args, os.Environ()))
}

// supervise stays as the command's subreaper, so that KillSignal also reaches descendants that have left its session.
func supervise(r request) error {
	signals := make(chan os.Signal, 64)
	signal.Notify(signals)
	program, err := setUp(r)
	if err := errors.Join(err, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)); err != nil {
		return err
	}
	command, err := os.StartProcess(program, r.args, &os.ProcAttr{
		Files: []*os.File{os.Stdin, os.Stdout, os.Stderr}, Sys: &syscall.SysProcAttr{Setsid: true, Credential: r.user.Credential},
	})
	if err != nil {
		return err
	}
	exited, gone := make(chan int, 1), make(chan struct{})
	go reap(command.Pid, exited, gone)
	for {
		select {
		case status := <-exited:
			return exitStatus(status)
		case sig := <-signals:
			switch sig {
			case KillSignal:
				toolbox.KillDescendants(gone)
			case syscall.SIGCHLD, syscall.SIGURG: // These are about this process. Go's scheduler sends SIGURG.
			default:
				_ = command.Signal(sig) // It may have exited.
			}
		}
	}
}

// reap sends the command's status to exited, and closes gone when no descendant is left.
func reap(command int, exited chan<- int, gone chan<- struct{}) {
	defer close(gone)
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WALL, nil)
		if err == syscall.ECHILD {
			return
		}
		if pid == command {
			exited <- toolbox.ExitCode(status)
		}
	}
}
