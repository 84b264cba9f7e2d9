package agent

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"

	"github.com/agentvm/agentvm/agent/writeback"
	"github.com/agentvm/agentvm/internal/wire"
)

// container is a container that has been created or adopted, and not yet deleted.
type container struct {
	cgroup    cgroup
	processes map[string]*process // by exec ID, which is empty for the init process; guarded by service.mu

	primary  atomic.Bool // the VM was made for this container, and all other containers end with it
	adopted  atomic.Bool // the container was restored from a snapshot, and stays frozen until Start
	barriers atomic.Bool // output and the exits of execs wait for the write-back

	lifetime context.Context // ends when the container is deleted
	end      context.CancelFunc
}

type process struct {
	child *child
	stdio *stdio
	exit  *wire.Exit // valid once done is closed
	done  chan struct{}
}

// launch creates a process by calling spawn, and waits for its exit in the background. onExit runs before the host is told, and
// fails if the write-back does.
func (s *service) launch(
	c *container, spec *wire.Stdio, spawn func(*stdio) (*child, error), onExit func(*wire.Exit) error,
) (*process, error) {
	stdio, err := newStdio(s.link, spec, s.crun.tempPath())
	if err != nil {
		return nil, err
	}
	child, err := spawn(stdio)
	if err != nil {
		stdio.close()
		return nil, err
	}
	if err := stdio.connect(barrier{s, c}); err != nil {
		_ = s.crun.reaper.signal(child, syscall.SIGKILL)
		stdio.close()
		return nil, err
	}

	p := &process{child: child, stdio: stdio, done: make(chan struct{})}
	go func() {
		<-child.exited
		exit, message := &wire.Exit{Status: child.status}, ""
		if err := onExit(exit); err != nil {
			exit.Status = cmp.Or(exit.Status, statusNotWrittenBack)
			message = fmt.Sprintf("agentvm: some of the container's files have not reached the host: %s\n", err)
		}
		exit.StdoutBytes, exit.StderrBytes = stdio.flush(message)
		exit.OomKills, p.exit = c.cgroup.oomKills(), exit
		close(p.done)
	}()
	return p, nil
}

// afterInitExit kills a container's remaining processes, which the kernel does not do in a shared PID namespace, and then
// completes the write-back.
func (s *service) afterInitExit(id string, c *container, exit *wire.Exit) error {
	_ = os.Remove(namespacesOf(id)) // The link contains the PID, which may be reused.
	if !c.primary.Load() {
		_ = c.cgroup.signal(syscall.SIGKILL) // The cgroup may have been deleted.
		return s.trees.Load().Sync(writeback.All, false)
	}
	_ = allContainers.signal(syscall.SIGKILL) // Stopping the VM would kill them too.
	s.shares.Load().Drain()                   // The host stops the VM as soon as it hears of this exit.
	// The disks go first, because the host may not wait for a long write-back, and the next start can complete it from them.
	abandon := s.disks.CanAbandon()
	if !abandon {
		s.disks.Sync()
	}
	err := s.trees.Load().Sync(writeback.All, false)
	if abandon && err != nil {
		s.disks.Sync()
	}
	exit.WrittenBack, exit.DiskAbandoned = err == nil, abandon && err == nil
	return err
}

func (s *service) afterExecExit(c *container) error {
	if !c.barriers.Load() {
		return nil
	}
	return s.trees.Load().Sync(writeback.All, false)
}
