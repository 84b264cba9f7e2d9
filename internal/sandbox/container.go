package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/host/hooks"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/sandbox/resources"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs"
)

// Container is one OCI container in a sandbox.
type Container struct {
	sandbox *Sandbox
	config  Config
	hooks   hooks.Runner
	// requested is what the container's annotations ask for, with the node's defaults.
	requested settings.Requested
	// adopts is true if the container takes the place of the one in the sandbox's origin. It then keeps that one's guestID.
	adopts  bool
	guestID string

	// Create or Join sets these.
	root       rootfs.Root
	rootDisk   *wire.Disk // nil for a shared root
	trees      trees
	anchor     resources.Anchor
	init       *Process
	inGuest    bool     // whether the guest may know of the container
	shares     []string // the root's first
	binds      []string // as in a snapshot's manifest
	boundFiles map[string]fileStamp

	started   atomic.Bool
	execCount atomic.Uint64
	lastStats atomic.Pointer[wire.StatsResponse]

	// transition is held through each change of the init process's status together with its event, which keeps events in order.
	// Execs start under the read lock. It guards this group.
	transition     sync.RWMutex
	limits         resources.Limits
	guestResources *specs.LinuxResources // nil once they have been updated
	deleted        bool

	// These are guarded by sandbox.mu.
	execs    map[string]*Process
	oomKills uint64
	stop     stopRequest
}

// Sandbox returns the VM that the container is in.
func (c *Container) Sandbox() *Sandbox { return c.sandbox }

// ID is the container's ID, as its client chose it.
func (c *Container) ID() string { return c.config.ID }

// Bundle is the container's OCI bundle.
func (c *Container) Bundle() string { return c.config.Bundle }

// Init returns the container's init process.
func (c *Container) Init() *Process { return c.init }

// PID is the host process that stands for the container and for every process in it.
func (c *Container) PID() int { return c.anchor.PID() }

// WasStarted reports whether the init process has ever run.
func (c *Container) WasStarted() bool { return c.started.Load() }

func (c *Container) isPrimary() bool { return c == c.sandbox.primary }

// isPause is true for the container that only holds a pod's place.
func (c *Container) isPause() bool { return c.isPrimary() && c.sandbox.isPod }

func (c *Container) agent() wire.AgentService { return c.sandbox.machine.Agent }

func (c *Container) start(ctx context.Context) error {
	c.transition.Lock()
	defer c.transition.Unlock()
	if err := c.init.require("start", Created); err != nil {
		return err
	}
	c.sandbox.sendHostChanges(ctx)
	if err := errors.Join(c.keepNewDisk(ctx), c.markRunning()); err != nil {
		return err
	}
	if err := c.sandbox.explain(c.startInGuest(ctx)); err != nil {
		return err
	}
	err := c.hooks.Poststart(ctx, c.PID())
	if err == nil && c.adopts {
		err = c.keepRestoredDisk(ctx)
	}
	if err != nil {
		c.kill(ctx, err)
		return err
	}
	c.started.Store(true)
	c.init.setStatus(Running)
	c.notify(Event{Kind: ProcessStarted})
	go c.followOOM()
	c.limitLifetime()
	if limit := time.Duration(c.requested.IdleSuspend); limit > 0 && c.isPrimary() {
		go c.sandbox.suspendWhenIdle(limit)
	}
	return nil
}

// startInGuest reads the network namespace only now, because clients fill it at any time up to the start.
func (c *Container) startInGuest(ctx context.Context) error {
	start := func(network *wire.Network) error {
		_, err := c.agent().Start(ctx, &wire.StartRequest{Container: c.guestID, Network: network, Changed: c.changedFiles()})
		return err
	}
	if !c.isPrimary() {
		return start(nil)
	}
	c.sandbox.step("wait for the client")
	defer c.sandbox.step("start")
	return c.sandbox.network.Connect(c.sandbox.machine, start)
}

// Pause freezes the workload inside the guest, so that the agent can still answer calls. Unless the rest of a pod needs the VM,
// it then stops the VMM too, which holds against a hostile guest.
func (c *Container) Pause(ctx context.Context) error {
	s, ctx := c.sandbox, context.WithoutCancel(ctx)
	c.transition.Lock()
	defer c.transition.Unlock()
	if err := c.init.require("pause", Running); err != nil {
		return err
	}
	if _, err := c.agent().Freeze(ctx, &wire.FreezeRequest{Container: c.guestID, Frozen: true}); err != nil {
		if s.isPod {
			return s.explain(err)
		}
		log.G(ctx).WithError(err).Warn("the guest did not freeze the container, so only the host holds it")
	} else if err := s.writeBack(ctx); err != nil {
		_, thawErr := c.agent().Freeze(ctx, &wire.FreezeRequest{Container: c.guestID})
		return s.explain(errors.Join(err, thawErr))
	}
	// Every call lets the VM run until it is answered, so the statistics of this moment serve for the whole pause.
	_, _ = c.Stats(ctx)
	if !s.isPod {
		s.machine.Pause()
	}
	c.init.setStatus(Paused)
	c.notify(Event{Kind: ContainerPaused})
	return nil
}

// Resume undoes Pause.
func (c *Container) Resume(ctx context.Context) error {
	c.transition.Lock()
	defer c.transition.Unlock()
	if err := c.init.require("resume", Paused); err != nil {
		return err
	}
	c.sandbox.sendHostChanges(ctx)
	if _, err := c.agent().Freeze(context.WithoutCancel(ctx), &wire.FreezeRequest{Container: c.guestID}); err != nil {
		return c.sandbox.explain(err)
	}
	if !c.sandbox.isPod {
		c.sandbox.machine.Unpause()
	}
	c.init.setStatus(Running)
	c.notify(Event{Kind: ContainerResumed})
	return nil
}

// Update changes the container's limits, within the size of its VM.
func (c *Container) Update(ctx context.Context, wanted *specs.LinuxResources) error {
	s := c.sandbox
	if s.isPod {
		wanted = ocispec.WithoutCPUSet(wanted)
	}
	inGuest, err := ocispec.Resources(wanted)
	if err != nil {
		return err
	}
	body, err := json.Marshal(inGuest)
	if err != nil {
		return err
	}
	c.transition.Lock()
	defer c.transition.Unlock()
	if err := c.init.require("update", Created, Running, Paused); err != nil {
		return err
	}
	limits := ocispec.Limits(wanted, c.limits)
	if err := s.plan.Driver.Allows(s.plan.Shape, limits.CPUs, limits.Memory); err != nil {
		return err
	}
	s.membership.Lock()
	defer s.membership.Unlock()
	podMemory := s.podMemory
	if podMemory > 0 {
		podMemory = max(podMemory+limits.Memory-c.limits.Memory, limits.Memory/2)
	}
	if _, err := c.agent().Update(ctx, &wire.UpdateRequest{Container: c.guestID, Resources: body, PodMemory: podMemory}); err != nil {
		return s.explain(err)
	}
	c.limits, s.podMemory, c.guestResources = limits, podMemory, nil
	if s.isPod {
		return nil // kubelet manages the pod's cgroup.
	}
	return s.host.SetLimits(limits)
}

// Stats is a container's use of resources.
type Stats struct {
	// Files are the guest's cgroup files by name, which cannot be trusted.
	Files map[string]string
	// MemoryRoom is the most memory that a container can have in this VM.
	MemoryRoom int64
	OOMKills   uint64
}

// Stats asks the guest, unless the container is paused or suspended. Then it returns the last answer.
func (c *Container) Stats(ctx context.Context) (Stats, error) {
	status := c.init.status()
	if status == Created || status == Running {
		if fresh, err := c.agent().Stats(ctx, c.init.ref); err == nil {
			c.lastStats.Store(fresh)
		} else if err != vm.ErrSuspended {
			return Stats{}, c.sandbox.explain(err)
		}
	}
	stats := Stats{MemoryRoom: c.sandbox.plan.Shape.Room(), OOMKills: c.oomCount()}
	if status != Stopped {
		stats.Files = c.lastStats.Load().GetFiles()
	}
	return stats, nil
}

// Delete removes a container that is not running, and the sandbox with its primary container. It asks nothing of a primary
// container's guest, because the guest reports that exit only after its last write has reached the host.
func (c *Container) Delete(ctx context.Context) error {
	s, ctx := c.sandbox, context.WithoutCancel(ctx)
	c.transition.Lock()
	err := c.init.require("delete", Created, Stopped)
	if err == nil {
		c.init.dropOutput()
		c.kill(ctx, errEnded)
	}
	c.transition.Unlock()
	if err != nil {
		return err
	}
	<-c.init.exited

	c.transition.Lock()
	defer c.transition.Unlock()
	if c.deleted {
		return nil // This call overlapped the one that did the work. containerd uses whichever answer comes first.
	}
	if err := c.release(ctx); err != nil {
		return err
	}
	c.deleted = true
	s.mu.Lock()
	s.containers = slices.DeleteFunc(s.containers, func(other *Container) bool { return other == c })
	s.mu.Unlock()
	c.notify(Event{Kind: ContainerDeleted, Exit: c.init.State().Exit})
	return nil
}

// release gives back whatever the create has taken, however far it got.
func (c *Container) release(ctx context.Context) error {
	if c.anchor != nil {
		c.anchor.Close()
	}
	var err, bundleErr error
	releaseOwn := func() {
		for _, p := range append(c.allExecs(), c.init) {
			if p != nil {
				p.io.Close()
			}
		}
		c.trees.close()
		bundleErr = releaseBundle(ctx, c.config.Bundle, c.hooks)
	}
	if s := c.sandbox; c.isPrimary() {
		s.stop(ctx)
		s.membership.Lock()
		err = errors.Join(s.host.Close(releaseOwn), s.origin.close(), s.removeNewDisk())
		s.emptyDirs.record.Close()
		s.membership.Unlock()
	} else {
		err = c.leave(ctx)
		releaseOwn()
	}
	if err = errors.Join(bundleErr, err); err != nil || c.BundleIsGone() {
		return err
	}
	return removeCleanupFile(c.config.Bundle)
}
