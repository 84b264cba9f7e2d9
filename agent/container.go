package agent

import (
	"context"
	"os"
	"sync/atomic"
	"syscall"

	"github.com/agentvm/agentvm/internal/wire"
)

// container is a container that has been created or adopted, and not yet deleted.
type container struct {
	cgroup    cgroup
	processes map[string]*process // by exec ID, which is empty for the init process; guarded by service.mu

	primary atomic.Bool // the VM was made for this container, and all other containers end with it
	adopted atomic.Bool // the container was restored from a snapshot, and stays frozen until Start

	lifetime context.Context // ends when the container is deleted
	end      context.CancelFunc
}

type process struct {
	child *child
	stdio *stdio
	exit  *wire.Exit // valid once done is closed
	done  chan struct{}
}

// launch creates a process by calling spawn, and waits for its exit in the background. onExit runs before the host is told.
func (s *service) launch(ref *wire.ProcessRef, spec *wire.Stdio, spawn func(*stdio) (*child, error), onExit func()) (*process, error) {
	stdio, err := newStdio(s.link, spec, s.crun.tempPath())
	if err != nil {
		return nil, err
	}
	child, err := spawn(stdio)
	if err != nil {
		stdio.close()
		return nil, err
	}
	if err := stdio.connect(); err != nil {
		_ = s.crun.reaper.signal(child, syscall.SIGKILL)
		stdio.close()
		return nil, err
	}

	p := &process{child: child, stdio: stdio, done: make(chan struct{})}
	go func() {
		<-child.exited
		onExit()
		p.exit = &wire.Exit{
			Status:      child.status,
			StdoutBytes: stdio.outputs[1].flush(),
			StderrBytes: stdio.outputs[2].flush(),
			OomKills:    cgroupOf(ref.GetContainer()).oomKills(),
		}
		close(p.done)
	}()
	return p, nil
}

// afterInitExit kills a container's remaining processes, which the kernel does not do in a shared PID namespace.
func (s *service) afterInitExit(id string, c *container) {
	_ = os.Remove(namespacesOf(id)) // The link contains the PID, which may be reused.
	if !c.primary.Load() {
		_ = c.cgroup.signal(syscall.SIGKILL) // The cgroup may have been deleted.
		return
	}
	_ = allContainers.signal(syscall.SIGKILL) // Stopping the VM would kill them too.
	s.shares.Load().Drain()                   // The host stops the VM as soon as it hears of this exit.
	s.disks.Sync()
}
