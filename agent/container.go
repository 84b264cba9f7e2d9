package agent

import (
	"context"
	"os"
	"sync/atomic"
	"syscall"

	"github.com/agentvm/agentvm/internal/wire"
)

// container is guarded by the service's lock.
type container struct {
	cgroup    cgroup
	processes map[string]*process // by exec ID; the first process has none

	// founder is true if every container ends with this one, and adopted if it is frozen until it is started.
	founder, adopted atomic.Bool

	lifetime context.Context // ends when the container is deleted
	end      context.CancelFunc
}

type process struct {
	child *child
	stdio *stdio
	exit  *wire.Exit // valid once done is closed
	done  chan struct{}
}

// launch makes a process with spawn, and follows it. ended runs after its exit, before the host is told.
func (s *service) launch(ref *wire.ProcessRef, spec *wire.Stdio, spawn func(*stdio) (*child, error), ended func()) (*process, error) {
	stdio, err := newStdio(s.link, spec, s.crun.tempPath())
	if err != nil {
		return nil, err
	}
	child, err := spawn(stdio)
	if err == nil {
		if err = stdio.connect(); err != nil {
			_ = s.crun.reaper.signal(child, syscall.SIGKILL)
		}
	}
	if err != nil {
		stdio.close()
		return nil, err
	}

	p := &process{child: child, stdio: stdio, done: make(chan struct{})}
	go func() {
		<-child.exited
		ended()
		p.exit = &wire.Exit{
			Status:      child.status,
			StdoutBytes: stdio.outputs[1].settle(),
			StderrBytes: stdio.outputs[2].settle(),
			OomKills:    cgroupOf(ref.GetContainer()).oomKills(),
		}
		close(p.done)
	}()
	return p, nil
}

// sweep follows the exit of a container's first process. Where the PID namespace is shared, the kernel does not end the
// others.
func (s *service) sweep(id string, c *container) {
	_ = os.Remove(namespacesOf(id)) // The PID may become another's.
	if !c.founder.Load() {
		_ = c.cgroup.signal(syscall.SIGKILL) // It may have been deleted.
		return
	}
	_ = everyContainer.signal(syscall.SIGKILL) // The end of the VM does the same.
	s.shares.Load().Settle()                   // The host ends it when it hears of this exit.
	s.disks.Sync()
}
