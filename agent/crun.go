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

// tempPath returns a unique path for a temporary file.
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
	var initProcess *child
	if err := withSubpaths(r.GetSubpaths(), func() (err error) {
		initProcess, err = c.spawn(id, stdio, "create", "--bundle", bundleOf(id))
		return err
	}); err != nil {
		return nil, err
	}
	return initProcess, os.Symlink("/proc/"+strconv.Itoa(initProcess.pid)+"/ns", namespacesOf(id))
}

// withSubpaths stages the subpaths while mount runs, which binds them into a container.
func withSubpaths(subpaths []*wire.Subpath, mount func() error) error {
	for _, subpath := range subpaths {
		if err := volumes.Stage(subpath); err != nil {
			return fmt.Errorf("mount the subPath %s: %w", subpath.GetPath(), err)
		}
		defer volumes.Unstage(subpath)
	}
	return mount()
}

// start releases the init process, which waits for a byte on a FIFO. `crun start` does no more, and would cost a process.
func (c *crun) start(id string) error {
	path := stateDir + "/" + id + "/exec.fifo"
	fifo, err := syscall.Open(path, syscall.O_WRONLY|syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0)
	if err != nil {
		return c.run(nil, "start", id) // crun can explain the failure.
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

// spawn runs a crun command that leaves a process behind in the container, and adopts that process.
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

// run runs crun and waits for it. The container inherits crun's standard streams, so crun's errors are read from a log.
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

// runcWords rewrites crun's errors into the phrases from which Docker chooses the exit status 125, 126 or 127.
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
