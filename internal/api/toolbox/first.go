package toolbox

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// First is the program of the first process, which nothing in the sandbox can remove or change.
	First = "/proc/1/exe"
)

// moveToMemory runs the steward again from a copy. A sandbox cannot be saved while it uses a file of the host's.
func moveToMemory() error {
	fd, err := unix.MemfdCreate(processName, unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	program, err := os.Open(self)
	if err != nil {
		return err
	}
	inMemory := os.NewFile(uintptr(fd), processName)
	if _, err := io.Copy(inMemory, program); err != nil {
		return err
	}
	return errors.Join(syscall.Exec(fmt.Sprint("/proc/self/fd/", fd), []string{processName, modeReap}, os.Environ()), inMemory.Close())
}

// reap lets the kernel collect orphans, until SIGTERM. A stray `killall` with another signal does not end the sandbox.
func reap() error {
	signal.Ignore(syscall.SIGCHLD, syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGABRT)
	terminated := make(chan os.Signal, 1)
	signal.Notify(terminated, syscall.SIGTERM)
	<-terminated
	return nil
}

// ready lasts until the host gives up.
func (c *call) ready() (Reply, error) {
	// The last VM may have died during an upload.
	parts, _ := filepath.Glob(filepath.Join(c.DataDir, partPrefix+"*")) // The pattern is valid.
	for _, part := range parts {
		_ = os.Remove(part) // It only takes space.
	}
	for {
		if program, _ := os.Readlink(First); strings.HasPrefix(program, "/memfd:"+processName) {
			return Reply{}, nil
		}
		time.Sleep(5 * time.Millisecond)
	}
}

func (c *call) forked() (Reply, error) {
	if os.Getppid() != 0 {
		return Reply{}, errors.New("this is no exec in a sandbox")
	}
	// An exec's parent is outside the PID namespace.
	for _, pid := range childrenByParent()[0] {
		if pid != 1 && pid != os.Getpid() {
			_ = syscall.Kill(pid, syscall.SIGHUP) // It may have exited since.
		}
	}
	return Reply{}, nil
}
