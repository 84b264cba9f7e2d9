package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/containerd/errdefs"
	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/settings"
)

// podAnnotations are about the network or the VM, so a container cannot choose other values than its pod.
var podAnnotations = []string{
	policy.PolicyAnnotation, policy.AllowAnnotation, settings.VolumesAnnotation, settings.TemplateAnnotation, settings.IdleSuspendAnnotation,
}

// Join creates another container in a pod's sandbox. If it fails, nothing of the container is left.
func (s *Sandbox) Join(ctx context.Context, config Config) (*Container, error) {
	c := s.newContainer(config)
	s.membership.Lock()
	t, err := c.planToJoin()
	if err != nil {
		s.membership.Unlock()
		return nil, err
	}
	err = c.join(ctx, t)
	s.membership.Unlock()
	if err != nil {
		return nil, c.undoCreate(ctx, err)
	}
	c.finishCreate()
	return c, nil
}

// planToJoin checks a container against its pod.
func (c *Container) planToJoin() (*ocispec.Translation, error) {
	s, spec, ofPod := c.sandbox, c.config.Spec, c.sandbox.primary.config.Spec.Annotations
	if !s.isPod {
		return nil, fmt.Errorf("the container is to join %s, which is not a pod", s.identity.Sandbox)
	}
	if c.config.Checkpoint != "" {
		return nil, errPodCheckpoint
	}
	for _, key := range podAnnotations {
		if own, ok := spec.Annotations[key]; ok && own != ofPod[key] {
			return nil, fmt.Errorf("annotation %s=%q is not what the pod was created with: its containers share one network and one VM", key, own)
		}
	}
	t, err := ocispec.Translate(c.ID(), c.Bundle(), spec, s.containerWithPID)
	if err != nil {
		return nil, err
	}
	if t.Netns != "" {
		return nil, errors.New("a container in a pod cannot have a network of its own")
	}
	annotations := maps.Clone(ofPod)
	maps.Copy(annotations, spec.Annotations)
	if c.requested, err = s.node.Grant(annotations); err != nil {
		return nil, err
	}
	if err := c.planRoot(t); err != nil {
		return nil, err
	}
	if c.root.Layout().Slots && !s.plan.Shape.Slots && s.origin == nil {
		return nil, settings.BadAnnotation(annotations, settings.RootfsAnnotation, errors.New("the pod must have it too, or its VM has no place for disks"))
	}
	if err := c.planToAdopt(); err != nil {
		return nil, err
	}
	c.limits = ocispec.Limits(spec.Linux.Resources, c.limits)
	if room := s.plan.Shape.Room(); c.limits.Memory > room {
		return nil, fmt.Errorf("a limit of %d MiB is more than the pod's VM holds (%d MiB): the pod's resources must include it", c.limits.Memory>>20, room>>20)
	}
	if adjust := spec.Process.OOMScoreAdj; adjust != nil {
		s.host.RaiseOOMScore(*adjust)
	}
	return t, c.writeCleanupFile()
}

func (s *Sandbox) containerWithPID(pid int) (id string, ok bool) {
	for _, c := range s.allContainers() {
		if c.PID() == pid && c.init.status() != Stopped {
			return c.ID(), true
		}
	}
	return "", false
}

// nameInPod stays the same when kubelet replaces the container by a new one.
func (c *Container) nameInPod() string { return ocispec.PodOf(c.config.Spec.Annotations).Container }

// join takes the resources of a container whose VM is running. The caller holds the membership lock.
func (c *Container) join(ctx context.Context, t *ocispec.Translation) (err error) {
	s := c.sandbox
	if s.life.Err() != nil {
		return fmt.Errorf("the pod has stopped: %w", errdefs.ErrFailedPrecondition)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.life, cancel)()
	if err := c.mountRootAndRunHooks(ctx, t); err != nil {
		return err
	}
	if c.adopts {
		err = c.restoreRoot(ctx)
	} else {
		err = c.root.Prepare(ctx, s.plan.Footprint.Dir, len(s.machine.FreeSlots(false)))
	}
	if err != nil {
		return err
	}
	if err := c.openInit(ctx); err != nil {
		return err
	}
	if err := c.shareFiles(ctx, t); err != nil {
		return s.explain(err)
	}
	s.unshare(s.formerShares[c.nameInPod()])
	delete(s.formerShares, c.nameInPod())
	if len(s.emptyDirs.trees) > 0 && len(s.workloads()) > 0 {
		s.sendHostChanges(ctx)
	}
	// A client that gives up must not leave a container behind in the guest.
	if err := c.createInGuest(context.WithoutCancel(ctx), t); err != nil {
		return err
	}
	return s.emptyDirs.markRunning()
}

// leave gives back what join has taken.
func (c *Container) leave(ctx context.Context) (err error) {
	s := c.sandbox
	s.membership.Lock()
	defer s.membership.Unlock()
	s.protection.remove(c.ID())
	if s.life.Err() != nil {
		return nil
	}
	if c.adopts && c.inGuest {
		go s.endPod() // If kubelet wants the container again, it creates the whole pod again.
		return nil
	}
	if c.inGuest {
		_, err = c.agent().Delete(ctx, c.init.ref)
	}
	// Unless the guest has unmounted a disk, its slot stays taken, or the guest would write the old blocks to the next disk.
	if err == nil {
		s.forgetRoom(c.rootDisk)
		s.unshare(c.trees.served)
		err = c.root.Release(ctx, s.machine)
	}
	if err != nil && s.life.Err() == nil {
		log.G(ctx).WithError(err).Warn("the pod's VM keeps the container's root")
	}
	c.retireShares()
	return s.network.Forget(c.ID())
}

// retireShares keeps the container's binds shared until a container of the same name joins, because protected paths lead through
// them to files in the pod's volumes. If there are protected paths, the root stays too.
func (c *Container) retireShares() {
	s, shares := c.sandbox, c.shares
	c.shares = nil
	if _, kept := s.formerShares[c.nameInPod()]; kept {
		s.unshare(shares)
		return
	}
	s.formerShares[c.nameInPod()] = shares
	if len(shares) > 0 && !s.files.Protecting() {
		s.unshare(shares[:1])
	}
}

func (s *Sandbox) unshare(names []string) {
	for _, name := range names {
		_ = s.files.Remove(name) // A server that has gone holds nothing.
	}
}
