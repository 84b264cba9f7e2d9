package shim

import (
	"context"
	"syscall"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"
)

// lifetimeGrace is the time from SIGTERM to SIGKILL, on any node.
const lifetimeGrace = 10 * time.Second

// limitLifetime is called as a container starts. It counts on the host's clock, so a pause or a suspend counts too.
func (c *container) limitLifetime() {
	if c.isPause() {
		return
	}
	limit := time.Duration(c.wishes.MaxLifetime)
	if c.podLifetime > 0 {
		// A guest could outlast any container's limit, by claiming an exit and being given the next.
		c.firstStart.Do(func() {
			c.deadline = time.Now().Add(c.podLifetime)
			time.AfterFunc(c.podLifetime+lifetimeGrace+c.node.Deadline(time.Second), c.endPod)
		})
		if left := max(time.Until(c.deadline), 1); limit == 0 || left < limit {
			limit = left
		}
	}
	if limit > 0 {
		go c.endAfter(limit)
	}
}

func (c *container) endAfter(limit time.Duration) {
	for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		select {
		case <-c.first.exited: // The guest's word for an exit would not do.
			return
		case <-time.After(limit):
		}
		log.L.Warnf("the container %s has reached its max-lifetime, and is sent %s", c.id, unix.SignalName(sig))
		// A guest cannot put off the second signal by not answering the first.
		go c.signal(context.Background(), c.first, sig, false) //nolint:errcheck // SIGKILL ends the container either way.
		limit = lifetimeGrace
	}
}

// endPod goes by way of the pause container, so that the guest syncs its volumes.
func (p *pod) endPod() {
	for _, c := range p.containers() {
		if c.founder {
			_ = c.signal(context.Background(), c.first, syscall.SIGKILL, false) // It fails only if the pod has ended.
		}
	}
}
