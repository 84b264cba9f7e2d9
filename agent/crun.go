package agent

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/agentvm/agentvm/agent/volumes"
	"github.com/agentvm/agentvm/internal/wire"
)

const (
	crunPath = "/usr/bin/crun"
	stateDir = "/run/crun"
)

// crun runs the OCI runtime.
type crun struct {
	reaper  *reaper
	scratch atomic.Uint64
}

// tempPath returns a name for a file that lasts for one call.
func (c *crun) tempPath() string {
	return "/tmp/" + strconv.FormatUint(c.scratch.Add(1), 10)
}

func bundleOf(id string) string { return wire.BundlesDir + "/" + id }

func namespacesOf(id string) string { return bundleOf(id) + "/" + wire.NamespacesLink }

func (c *crun) create(r *wire.CreateRequest, stdio *stdio) (*child, error) {
	id := r.GetContainer()
	if err := os.MkdirAll(bundleOf(id), 0o711); err != nil {
		return nil, err
	}
	if err := os.WriteFile(bundleOf(id)+"/config.json", r.GetSpec(), 0o600); err != nil {
		return nil, err
	}
	var first *child
	if err := withSubpaths(r.GetSubpaths(), func() (err error) {
		first, err = c.spawn(id, stdio, "create", "--bundle", bundleOf(id))
		return err
	}); err != nil {
		return nil, err
	}
	return first, os.Symlink("/proc/"+strconv.Itoa(first.pid)+"/ns", namespacesOf(id))
}

// withSubpaths has them in place while mount gives a container its own copies.
func withSubpaths(subpaths []*wire.Subpath, mount func() error) error {
	for _, subpath := range subpaths {
		if err := volumes.Stage(subpath); err != nil {
			return err
		}
		defer volumes.Unstage(subpath)
	}
	return mount()
}

// start does by itself all that `crun start` would, which saves a process on every start: it releases the first
// process, which waits for a byte on a FIFO.
func (c *crun) start(id string) error {
	path := stateDir + "/" + id + "/exec.fifo"
	fifo, err := syscall.Open(path, syscall.O_WRONLY|syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0)
	if err != nil {
		return c.run(nil, "start", id) // It knows why.
	}
	unlinkErr := syscall.Unlink(path)
	_, err = syscall.Write(fifo, []byte{0})
	return errors.Join(unlinkErr, err, syscall.Close(fifo))
}

func (c *crun) exec(id string, spec []byte, stdio *stdio) (process *child, err error) {
	err = c.withFile(spec, func(path string) error {
		process, err = c.spawn(id, stdio, "exec", "--detach", "--process", path)
		return err
	})
	return process, err
}

func (c *crun) update(id string, resources []byte) error {
	return c.withFile(resources, func(path string) error {
		return c.run(nil, "update", "--resources", path, id)
	})
}

func (c *crun) delete(id string) error {
	return errors.Join(c.run(nil, "delete", "--force", id), os.RemoveAll(bundleOf(id)))
}

func (c *crun) withFile(content []byte, use func(path string) error) error {
	path := c.tempPath()
	defer os.Remove(path) //nolint:errcheck // It is absent if it could not be written.
	if err := os.WriteFile(path, content, 0o600); err != nil {
		return err
	}
	return use(path)
}

// spawn runs a command that leaves a process behind in the container, and adopts that process.
func (c *crun) spawn(id string, stdio *stdio, args ...string) (*child, error) {
	pidFile := c.tempPath()
	defer os.Remove(pidFile) //nolint:errcheck // It is absent if crun failed.
	args = append(args, "--pid-file", pidFile)
	if stdio.console != nil {
		args = append(args, "--console-socket", stdio.console.Addr().String())
	}
	return c.reaper.adopt(func() (int, error) {
		if err := c.run(stdio.child[:], append(args, id)...); err != nil {
			return 0, err
		}
		pid, err := os.ReadFile(pidFile)
		if err != nil {
			return 0, err
		}
		return strconv.Atoi(strings.TrimSpace(string(pid)))
	})
}

// run waits for crun. Its standard files become the container's, so its own errors come through a log.
func (c *crun) run(files []*os.File, args ...string) error {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close() //nolint:errcheck // Nothing is buffered.
	fds := []uintptr{null.Fd(), null.Fd(), null.Fd()}
	for i, f := range files {
		if f != nil {
			fds[i] = f.Fd()
		}
	}
	log := c.tempPath()
	defer os.Remove(log) //nolint:errcheck // It is absent if crun could not start.

	argv := append([]string{"crun", "--root", stateDir, "--cgroup-manager", "cgroupfs", "--log", log}, args...)
	process, err := c.reaper.adopt(func() (int, error) {
		return syscall.ForkExec(crunPath, argv, &syscall.ProcAttr{Files: fds})
	})
	if err != nil {
		return fmt.Errorf("run crun: %w", err)
	}
	<-process.exited
	if process.status == 0 {
		return nil
	}
	text, _ := os.ReadFile(log)
	return fmt.Errorf("OCI runtime %s failed: %s", args[0], runcWords.Replace(lastLogMessage(string(text), process.status)))
}

// runcWords has the phrases by which Docker chooses between the exit statuses 125, 126 and 127.
var runcWords = strings.NewReplacer(
	"No such file or directory", "no such file or directory",
	"Permission denied", "permission denied",
	"not executable: Operation not permitted", "not executable: permission denied",
	"not a regular file: Operation not permitted", "not a regular file: permission denied",
)

func lastLogMessage(log string, status uint32) string {
	if log = strings.TrimSpace(log); log != "" {
		return log[strings.LastIndexByte(log, '\n')+1:]
	}
	return fmt.Sprintf("crun exited with status %d", status)
}
