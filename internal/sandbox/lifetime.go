package sandbox

import (
	"context"
	"sync"
	"syscall"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"
)

// lifetimeGrace is the time from SIGTERM to SIGKILL, on any node.
const lifetimeGrace = 10 * time.Second

// planPodLifetime gives a pod one deadline for all its containers. Otherwise a guest could outlast any limit, by claiming an
// exit and being given the next container.
func (s *Sandbox) planPodLifetime() {
	if limit := time.Duration(s.primary.requested.MaxLifetime); s.isPod && limit > 0 {
		s.podDeadline = sync.OnceValue(func() time.Time {
			time.AfterFunc(limit+lifetimeGrace+s.node.Deadline(time.Second), s.endPod)
			return time.Now().Add(limit)
		})
	}
}

// limitLifetime is called as a container starts. It counts on the host's clock, so a pause or a suspend counts too.
func (c *Container) limitLifetime() {
	if c.isPause() {
		return
	}
	limit := time.Duration(c.requested.MaxLifetime)
	if !c.config.Deadline.IsZero() {
		limit = max(time.Until(c.config.Deadline), 1)
	}
	if deadline := c.sandbox.podDeadline; deadline != nil {
		if left := max(time.Until(deadline()), 1); limit == 0 || left < limit {
			limit = left
		}
	}
	if limit > 0 {
		go c.endAfter(limit)
	}
}

func (c *Container) endAfter(limit time.Duration) {
	for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		select {
		case <-c.init.exited: // Waiting for dead would trust the guest.
			return
		case <-time.After(limit):
		}
		log.L.Warnf("the container %s has reached its max-lifetime, and is sent %s", c.ID(), unix.SignalName(sig))
		// In the background, so that a guest cannot delay the second signal by not answering the first.
		go c.init.Signal(context.Background(), sig, false) //nolint:errcheck // SIGKILL ends the container either way.
		limit = lifetimeGrace
	}
}

// endPod kills the pause container and not the VM, so that the guest syncs its volumes.
func (s *Sandbox) endPod() {
	_ = s.primary.init.Signal(context.Background(), syscall.SIGKILL, false) // It fails only if the pod has ended.
}
