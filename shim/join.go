package shim

import (
	"context"
	"errors"
	"fmt"
	"maps"

	task "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/vm"
)

// planToJoin checks a container against the pod that it is to join.
func (c *container) planToJoin(r *task.CreateTaskRequest, spec *specs.Spec, peers ocispec.Peers) (*ocispec.Translation, error) {
	if r.Checkpoint != "" {
		return nil, errPodCheckpoint
	}
	for _, key := range []string{
		policy.PolicyAnnotation, policy.AllowAnnotation, settings.VolumesAnnotation, settings.TemplateAnnotation, settings.IdleSuspendAnnotation,
	} {
		if own, ok := spec.Annotations[key]; ok && own != c.annotations[key] {
			return nil, fmt.Errorf("annotation %s=%q is not what the pod was created with: its containers share one network and one VM", key, own)
		}
	}
	translation, err := ocispec.Translate(c.id, c.bundle, spec, peers)
	if err != nil {
		return nil, err
	}
	if translation.Netns != "" {
		return nil, errors.New("a container in a pod cannot have a network of its own")
	}
	if err := c.planFilesInPod(r, spec, translation); err != nil {
		return nil, err
	}
	if c.limits = ocispec.Limits(spec.Linux.Resources, c.limits); c.limits.Memory > c.sandbox.Shape.Room() {
		return nil, fmt.Errorf("a limit of %d MiB is more than the pod's VM holds (%d MiB): the pod's resources must include it",
			c.limits.Memory>>20, c.sandbox.Shape.Room()>>20)
	}
	if adjust := spec.Process.OOMScoreAdj; adjust != nil {
		c.sandbox.RaiseOOMScore(*adjust)
	}
	if err := writeDebts(c.bundle, nil); err != nil {
		return nil, vm.ExplainFullDisk(c.bundle, err)
	}
	return translation, nil
}

// planFilesInPod lets a container's own annotations stand over the pod's.
func (c *container) planFilesInPod(r *task.CreateTaskRequest, spec *specs.Spec, t *ocispec.Translation) (err error) {
	annotations := maps.Clone(c.annotations)
	maps.Copy(annotations, spec.Annotations)
	if c.wishes, err = c.node.Grant(annotations); err != nil {
		return err
	}
	if c.wishes.Rootfs == settings.BlockRoot {
		if !c.sandbox.Shape.Slots {
			return settings.BadAnnotation(annotations, settings.RootfsAnnotation, errors.New("the pod must have it too, or its VM has no place for disks"))
		}
		if err := c.planBlockRoot(r.Rootfs, spec, t); err != nil {
			return err
		}
	}
	if c.origin != nil {
		if err := c.planToAdopt(r.Terminal); err != nil {
			return err
		}
	}
	return c.checkDisks(t)
}

// join takes the resources of a container whose VM is running.
func (c *container) join(ctx context.Context, r *task.CreateTaskRequest, t *ocispec.Translation) error {
	c.members.Lock()
	defer c.members.Unlock()
	if c.life.Err() != nil {
		return fmt.Errorf("the pod has stopped: %w", errdefs.ErrFailedPrecondition)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.life, cancel)()
	if err := c.prepareRoot(ctx, r.Rootfs, t); err != nil {
		return err
	}
	var err error
	if c.adopts {
		err = c.checkImage(ctx)
	} else if c.block != nil {
		err = c.makeDisks(ctx, len(c.sandbox.Machine.FreeSlots(false)))
	}
	if err != nil {
		return err
	}
	if err := c.openFirst(ctx, r); err != nil {
		return err
	}
	if err := c.shareFiles(ctx, t); err != nil {
		return c.explain(err)
	}
	c.unshare(c.formerShares[c.name])
	delete(c.formerShares, c.name)
	// A client that gives up must not leave a container behind in the guest.
	return c.createInGuest(context.WithoutCancel(ctx), t)
}

// leave gives back what join has taken. The binds stay until the container is made again, because protected paths lead
// through them to files in the pod's volumes. If there are such paths, so does the root.
func (c *container) leave(ctx context.Context) error {
	c.members.Lock()
	defer c.members.Unlock()
	if c.leaveProtection(); c.life.Err() != nil {
		return nil
	}
	if c.adopts && c.inGuest {
		go c.endPod() // kubelet makes the pod again, if it wants the container again.
		return nil
	}
	var guestErr error
	if c.inGuest {
		_, guestErr = c.agent.Delete(ctx, c.first.ref)
	}
	c.detachDisks(ctx, guestErr)
	gone := min(len(c.shares), 1)
	if _, superfluous := c.formerShares[c.name]; superfluous {
		gone = len(c.shares)
	} else if c.formerShares[c.name] = c.shares; c.sandbox.Files.Protecting() {
		gone = 0
	}
	c.unshare(c.shares[:gone])
	c.shares = nil
	return c.egress.Forget(c.id)
}

func (p *pod) unshare(names []string) {
	for _, name := range names {
		_ = p.sandbox.Files.Remove(name) // A server that has gone holds nothing.
	}
}
