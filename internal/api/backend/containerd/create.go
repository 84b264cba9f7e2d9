package containerd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/typeurl/v2"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/toolbox"
	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const runtimeName = "io.containerd.agentvm.v2"

// plan is everything that is needed to start a sandbox.
type plan struct {
	*box
	// layers is the key of the image's snapshot.
	layers string
	// template is the template to restore. A fork gets a temporary template, named after the fork's ID.
	template string
	// secrets contains the real values, by name.
	secrets map[string]string
	// override is the policy that the operator has set on a fork's parent, if any.
	override string
	// restart is true for a sandbox that has run before, and so already has a disk.
	restart bool
}

func (s *service) Create(ctx context.Context, spec backend.Spec) (_ backend.Sandbox, err error) {
	id := sandboxID.new()
	p := plan{box: &box{Sandbox: backend.Sandbox{ID: id, Spec: spec}, origin: id}, template: spec.Template}
	if p.secrets, err = s.checkNetwork(spec.Network); err != nil {
		return backend.Sandbox{}, err
	}
	if spec.Template != "" {
		image, err := s.imageOfTemplate(spec.Template)
		if err != nil {
			return backend.Sandbox{}, err
		}
		p.Image = cmp.Or(p.Image, image)
	}
	if err := s.readImage(ctx, &p); err != nil {
		return backend.Sandbox{}, err
	}
	return s.provision(ctx, p)
}

func (s *service) imageOfTemplate(name string) (string, error) {
	saved, err := snapshot.TemplatesOf(s.node).Open(stored.Ref{Name: name})
	if err != nil {
		return "", err
	}
	defer saved.Close()
	image, ours := strings.CutPrefix(saved.Source, titlePrefix)
	if !ours {
		return "", fmt.Errorf("the template %s was not saved from a sandbox of `agentvm serve`, so it has no toolbox", name)
	}
	return image, nil
}

func (s *service) Fork(ctx context.Context, ref backend.Ref, name string) (backend.Sandbox, error) {
	return withVM(ctx, s, ref, func(parent *box) (backend.Sandbox, error) { return s.fork(ctx, parent, name) })
}

func (s *service) fork(ctx context.Context, parent *box, name string) (backend.Sandbox, error) {
	defer s.keepActive(ctx, parent)()
	child := box{Sandbox: backend.Sandbox{ID: sandboxID.new(), Spec: parent.Spec, Parent: parent.ID}, env: parent.env, user: parent.user, origin: parent.origin}
	child.Name = cmp.Or(name, parent.Name)
	if left, _ := parent.lifetimeLeft(); parent.MaxLifetime > 0 { // Otherwise a chain of forks could live for ever.
		child.MaxLifetime = max(left, time.Second).Round(time.Second)
	}
	p := plan{box: &child, template: child.ID}
	// Take the layers from the parent's snapshot, because the image's tag may have moved since the parent was created.
	layers, err := s.client.SnapshotService(parent.snapshotter).Stat(ctx, parent.ID)
	secrets, secretsErr := readSecrets(s.secretsDir(parent.ID), parent)
	override, overrideErr := s.persistent(parent.ID).PolicyOverride()
	if err := errors.Join(err, secretsErr, overrideErr); err != nil {
		return backend.Sandbox{}, s.explain(ctx, parent.ID, err)
	}
	p.layers, p.secrets = layers.Parent, secrets
	if override != parent.ID { // The policy named after the parent is its default, and the fork gets a default under its own ID.
		p.override = override
	}
	p.Network.Secrets = slices.DeleteFunc(slices.Clone(p.Network.Secrets), func(secret backend.Secret) bool { return secrets[secret.Name] == "" })
	return s.provision(ctx, p)
}

// provision creates a new sandbox or fork. It creates the container first, so that Expire can find whatever a killed process
// leaves.
func (s *service) provision(caller context.Context, p plan) (_ backend.Sandbox, err error) {
	unlock, err := s.lock(caller, p.ID)
	if err != nil {
		return backend.Sandbox{}, err
	}
	defer unlock()
	ctx, cancel := s.uninterruptible(caller, startDeadline)
	defer cancel()
	if err := s.createContainer(ctx, p); err != nil {
		return backend.Sandbox{}, err
	}
	// If the caller has given up, the sandbox is removed, because nobody would learn its ID.
	if err = cmp.Or(s.start(ctx, p), s.removeForkTemplate(p.ID), context.Cause(caller)); err == nil {
		err = s.setLabels(ctx, p.ID, map[string]string{phaseLabel: ready, activeLabel: timeLabel(time.Now())})
	}
	if err != nil {
		s.logRemoval(p.box, "its create has failed")
		return backend.Sandbox{}, errors.Join(err, s.remove(ctx, p.ID))
	}
	return s.Get(ctx, backend.Ref{Owner: p.Owner, ID: p.ID})
}

func (s *service) createContainer(ctx context.Context, p plan) (err error) {
	p.phase, p.LastActive = creating, time.Now()
	c := containers.Container{
		ID: p.ID, Labels: p.labels(), Image: p.Image, Snapshotter: s.Snapshotter, SnapshotKey: p.ID, Runtime: containers.RuntimeInfo{Name: runtimeName},
	}
	if c.Spec, err = s.ociSpec(ctx, p); err != nil {
		return err
	}
	if s.NodeSettings != "" {
		if c.Runtime.Options, err = typeurl.MarshalAny(&runtimeoptions.Options{ConfigPath: s.NodeSettings}); err != nil {
			return err
		}
	}
	_, err = s.client.ContainerService().Create(ctx, c)
	return err
}

// start starts a sandbox for the first time.
func (s *service) start(ctx context.Context, p plan) error {
	if p.Parent != "" {
		if err := callShim(ctx, s, p.Parent, control.SaveTemplate, control.Template{Ref: stored.Ref{Name: p.template}}); err != nil {
			return err
		}
	}
	if err := s.makePersistent(p.ID, p.secrets); err != nil {
		return err
	}
	if err := s.persistent(p.ID).KeepPolicyOverride(p.override); err != nil {
		return err
	}
	if _, err := s.client.SnapshotService(s.Snapshotter).Prepare(ctx, p.ID, p.layers); err != nil {
		return err
	}
	if err := s.createTask(ctx, p); p.Template != "" && errors.Is(err, control.ErrTooSmall) {
		return backend.Invalid("the template %s was saved with too little memory for a limit of %d MiB", p.Template, p.Memory>>20)
	} else if err != nil {
		return err
	}
	// The shim counts the lifetime afresh at each start, so record when it ends as counted from this first start.
	if lifetime := cmp.Or(p.MaxLifetime, time.Duration(s.node.MaxLifetime)); lifetime > 0 {
		if err := s.setLabels(ctx, p.ID, map[string]string{deadlineLabel: timeLabel(time.Now().Add(lifetime))}); err != nil {
			return err
		}
	}
	switch err := s.startTask(ctx, p.ID); {
	case err != nil:
		return err
	case p.Parent != "":
		return s.initToolbox(ctx, p.box, toolbox.OpForked)
	case p.template != "":
		return nil // A clone of an operator's template needs no initialization, which saves an exec.
	}
	return s.initToolbox(ctx, p.box, toolbox.OpReady)
}

func (s *service) createTask(ctx context.Context, p plan) error {
	if err := s.writeFiles(p); err != nil {
		return err
	}
	container, err := s.client.LoadContainer(ctx, p.ID)
	if err == nil {
		_, err = container.NewTask(ctx, cio.NullIO)
	}
	if err != nil {
		return fmt.Errorf("create the VM: %w", err)
	}
	return nil
}

func (s *service) startTask(ctx context.Context, id string) error {
	if _, err := s.client.TaskService().Start(ctx, &tasks.StartRequest{ContainerID: id}); err != nil {
		return fmt.Errorf("start the VM: %w", err)
	}
	return nil
}

// initToolbox makes the first call into a new VM: OpReady after a boot, and OpForked after a restore.
func (s *service) initToolbox(ctx context.Context, b *box, op toolbox.Op) error {
	program := toolbox.First
	if op == toolbox.OpReady {
		program = toolbox.MountPath
	}
	ctx, cancel := s.withCallTimeout(ctx, 0)
	defer cancel()
	e, err := s.startExec(ctx, b, toolbox.Process(b.env, program, toolbox.Serve), false)
	if err != nil {
		return err
	}
	defer e.end()
	_, err = e.call(toolbox.Request{Op: op}, nil)
	return err
}

func (s *service) removeForkTemplate(id string) error {
	templates, ref := snapshot.TemplatesOf(s.node), stored.Ref{Name: id}
	if templates.CheckFree(ref) == nil {
		return nil
	}
	return templates.Remove(ref)
}
