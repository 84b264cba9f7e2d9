package shim

import (
	"context"
	"fmt"
	"time"

	task "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/rootfs"
)

// When a client goes away during a create, containerd does not cancel its call to the shim. It stops waiting, calls Delete
// and Shutdown for a few seconds each, and then removes the bundle and forgets the shim, whatever they have answered.
// This file makes sure that nothing outlives that.

const (
	// bundlePoll is how often a container that has not started checks that containerd still has its bundle.
	bundlePoll = time.Second
	// shutdownTimeout is how long, on hardware, a shim waits for Shutdown after the delete of its last container.
	shutdownTimeout = 3 * time.Second
)

var errCreateAbandoned = fmt.Errorf("the container was deleted while it was being created: %w", errdefs.ErrAborted)

// pendingCreate is a Create call that has not returned.
type pendingCreate struct {
	bundle string
	cancel context.CancelCauseFunc
	done   chan struct{}
}

// beginCreate reserves a container's ID until finish is called. abortCreate cancels the context that it returns.
func (s *Service) beginCreate(ctx context.Context, id, bundle string) (_ context.Context, finish func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.containers[id] != nil || s.pending[id] != nil {
		return nil, nil, fmt.Errorf("container %s: %w", id, errdefs.ErrAlreadyExists)
	}
	pending := &pendingCreate{bundle: bundle, done: make(chan struct{})}
	ctx, pending.cancel = context.WithCancelCause(ctx)
	s.pending[id] = pending
	return ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.pending, id)
		pending.cancel(nil)
		close(pending.done)
	}, nil
}

// abortCreate cancels the container's create, if that is under way, and waits until it has been undone or has succeeded.
func (s *Service) abortCreate(ctx context.Context, id string) {
	s.mu.Lock()
	pending := s.pending[id]
	s.mu.Unlock()
	if pending == nil {
		return
	}
	pending.cancel(errCreateAbandoned)
	select {
	case <-pending.done:
	case <-ctx.Done():
		// containerd tries only once to remove the bundle, and gives up if the root is busy.
		if err := rootfs.UnmountIn(pending.bundle, unix.MNT_DETACH); err != nil {
			log.G(ctx).WithError(err).Warn("detach the root of an abandoned container")
		}
		<-pending.done
	}
}

// deleteIfForgotten deletes a container whose bundle containerd has removed before its start, since no call will come.
func (s *Service) deleteIfForgotten(c *sandbox.Container) {
	for ; !c.WasStarted() && s.container(c.ID()) == c; time.Sleep(bundlePoll) {
		if !c.BundleIsGone() {
			continue
		}
		ctx := context.Background()
		log.L.Warnf("containerd has given up on the container %s, so it is deleted", c.ID())
		if err := s.deleteContainer(ctx, c); err != nil {
			log.L.WithError(err).Error("delete an abandoned container")
		}
		s.ShutDownIfEmpty()
		return
	}
}

// shutDownUnasked ends a shim whose last container has been deleted. containerd sends no Shutdown if its client went away
// during that delete. It then cleans up as after a dead shim, and reads the exit status from the bundle.
func (s *Service) shutDownUnasked(last *sandbox.Container) {
	if s.isEmpty() {
		last.LeaveExitInBundle()
		s.ShutDownIfEmpty()
	}
}

// Shutdown ends the shim, unless it still has a container.
func (s *Service) Shutdown(ctx context.Context, r *task.ShutdownRequest) (*empty, error) {
	s.abortCreate(ctx, r.ID) // The Delete before this call may have overtaken the Create.
	s.shutDownIfEmpty(ctx)
	return &empty{}, nil
}

// ShutDownIfEmpty is Shutdown for a shim that containerd has forgotten.
func (s *Service) ShutDownIfEmpty() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second) // Nobody waits for the events.
	defer cancel()
	s.shutDownIfEmpty(ctx)
}

func (s *Service) shutDownIfEmpty(ctx context.Context) {
	// containerd calls this after each container of a pod, and would not wait for another container's Create to finish.
	if !s.isEmpty() {
		return
	}
	s.creating.Lock()
	defer s.creating.Unlock()
	if s.isEmpty() {
		s.closed = true
		s.events.Flush(ctx)
		s.shutDown()
	}
}

func (s *Service) isEmpty() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.containers) == 0
}
