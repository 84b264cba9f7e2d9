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

// First is the path of the init process's program, which nothing in the sandbox can remove or change.
const First = "/proc/1/exe"

// moveToMemory executes a copy of the program in memory, because a sandbox cannot be saved while it uses a file on the host.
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

// RaiseOOMScore makes the kernel kill this process and its children for memory before the init process, whose exit would end
// the sandbox.
func RaiseOOMScore() { _ = os.WriteFile("/proc/self/oom_score_adj", []byte("500"), 0) }

// AwaitInit returns once the init process runs from memory. The host enforces the timeout.
func AwaitInit() {
	for {
		if program, _ := os.Readlink(First); strings.HasPrefix(program, "/memfd:"+processName) {
			return
		}
		time.Sleep(5 * time.Millisecond)
	}
}

func (c *call) ready() (Reply, error) {
	// The last VM may have died during an upload.
	parts, _ := filepath.Glob(filepath.Join(c.DataDir, partPrefix+"*")) // The pattern is valid.
	for _, part := range parts {
		_ = os.Remove(part) // It only takes space.
	}
	AwaitInit()
	return Reply{}, nil
}

func (c *call) forked() (Reply, error) {
	if os.Getppid() != 0 {
		return Reply{}, errors.New("this is not an exec in a sandbox")
	}
	// An exec's parent is outside the PID namespace.
	for _, pid := range childrenByParent()[0] {
		if pid != 1 && pid != os.Getpid() {
			_ = syscall.Kill(pid, syscall.SIGHUP) // It may have exited since.
		}
	}
	return Reply{}, nil
}
