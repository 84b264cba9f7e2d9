package agent

import (
	"os"
	"os/signal"
	"sync"
	"syscall"
)

// reaper is the only place that waits for children. Container processes become the agent's children when crun exits.
type reaper struct {
	mu       sync.Mutex // guards the fields below
	children map[int]*child
	// An adopted process can exit before its PID is known, so unknown exits are kept while any adoption is in progress.
	adoptions int
	unclaimed map[int]uint32
}

type child struct {
	pid    int
	status uint32 // the exit code, or 128 plus the signal; valid once exited is closed
	exited chan struct{}
}

func startReaper() *reaper {
	r := &reaper{children: map[int]*child{}, unclaimed: map[int]uint32{}}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGCHLD)
	go func() {
		for range signals {
			r.reap()
		}
	}()
	return r
}

func (r *reaper) reap() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		var ws syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &ws, syscall.WNOHANG, nil)
		if err == syscall.EINTR {
			continue
		}
		if pid <= 0 {
			return
		}
		status := uint32(ws.ExitStatus())
		if ws.Signaled() {
			status = 128 + uint32(ws.Signal())
		}
		if c := r.children[pid]; c != nil {
			delete(r.children, pid)
			c.status = status
			close(c.exited)
		} else if r.adoptions > 0 {
			r.unclaimed[pid] = status
		}
	}
}

// adopt calls start, which creates a child and returns its PID, and then tracks the child's exit.
func (r *reaper) adopt(start func() (int, error)) (*child, error) {
	r.mu.Lock()
	r.adoptions++
	r.mu.Unlock()

	pid, err := start()

	r.mu.Lock()
	defer r.mu.Unlock()
	status, dead := r.unclaimed[pid]
	delete(r.unclaimed, pid)
	r.adoptions--
	if r.adoptions == 0 {
		clear(r.unclaimed)
	}
	if err != nil {
		return nil, err
	}
	c := &child{pid: pid, status: status, exited: make(chan struct{})}
	if dead {
		close(c.exited)
	} else {
		r.children[pid] = c
	}
	return c, nil
}

// signal signals a child, unless the child has been reaped and its PID may have been reused.
func (r *reaper) signal(c *child, sig syscall.Signal) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.children[c.pid] != c {
		return nil
	}
	return syscall.Kill(c.pid, sig)
}
