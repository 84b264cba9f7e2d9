package backend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/containerd/containerd/api/services/tasks/v1"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/typeurl/v2"

	"github.com/agentvm/agentvm/internal/api/toolbox"
	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const (
	runtimeName = "io.containerd.agentvm.v2"
	// maxName is in characters. JSON spells none with more than six bytes, so a name fits in a label.
	maxName   = 512
	minMemory = 32 << 20
)

// plan is all that a sandbox is made from.
type plan struct {
	*box
	// layers is the image's snapshot, and env its variables.
	layers string
	env    []string
	// template is the one to start from. A fork's is its own, and has its ID for a name.
	template string
	// secrets has the real values, by name.
	secrets map[string]string
	// override is the policy that the operator has set for a fork's parent, or empty.
	override string
	// restart is true for a sandbox that has run before, and has a disk.
	restart bool
}

func checkName(name string) error {
	if utf8.RuneCountInString(name) > maxName || !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl) {
		return fmt.Errorf("%w: a name has at most %d characters of UTF-8, and no control character", ErrInvalid, maxName)
	}
	return nil
}

func (spec Spec) check() error {
	isBrief := func(d time.Duration) bool { return d != 0 && d < time.Second }
	var problem string
	switch {
	case spec.Owner == "" || spec.Owner == AnyOwner || checkName(spec.Owner) != nil:
		problem = fmt.Sprintf("%.80q cannot own a sandbox", spec.Owner)
	case spec.Image == "" && spec.Template == "":
		problem = "a sandbox needs an image or a template"
	case spec.Memory != 0 && spec.Memory < minMemory:
		problem = fmt.Sprintf("a sandbox needs at least %d MiB of memory", minMemory>>20)
	case spec.Disk < 0:
		problem = "a size is below zero"
	case slices.ContainsFunc([]time.Duration{spec.ExpiresAfter, spec.IdleSuspend, spec.MaxLifetime}, isBrief):
		problem = "the times to expire and to suspend after, and a lifetime, are a second or more"
	default:
		return checkName(spec.Name)
	}
	return fmt.Errorf("%w: %s", ErrInvalid, problem)
}

func (s *service) Create(ctx context.Context, spec Spec) (_ Sandbox, err error) {
	if err := spec.check(); err != nil {
		return Sandbox{}, err
	}
	id := sandboxID.new()
	p := plan{box: &box{Sandbox: Sandbox{ID: id, Spec: spec}, origin: id}, template: spec.Template}
	if p.secrets, err = s.checkNetwork(spec.Network); err != nil {
		return Sandbox{}, err
	}
	if spec.Template != "" {
		image, err := s.imageOfTemplate(spec.Template)
		if err != nil {
			return Sandbox{}, err
		}
		p.Image = cmp.Or(p.Image, image)
	}
	if err := s.readImage(ctx, &p); err != nil {
		return Sandbox{}, err
	}
	return s.make(ctx, p, func(context.Context) error { return nil })
}

func (s *service) imageOfTemplate(name string) (string, error) {
	saved, err := snapshot.TemplatesOf(s.node).Open(stored.Ref{Name: name})
	if err != nil {
		return "", err
	}
	defer saved.Close()
	image, ours := strings.CutPrefix(saved.Source, titlePrefix)
	if !ours {
		return "", fmt.Errorf("the template %s was not saved from a sandbox of `agentvm serve`, so it has no steward", name)
	}
	return image, nil
}

func (s *service) Fork(ctx context.Context, ref Ref, fork ForkSpec) (child Sandbox, err error) {
	if err := checkName(fork.Name); err != nil {
		return Sandbox{}, err
	}
	err = s.withVM(ctx, ref, func(parent *box, c containers.Container) error {
		child, err = s.fork(ctx, parent, c, fork)
		return err
	})
	return child, err
}

func (s *service) fork(ctx context.Context, parent *box, c containers.Container, fork ForkSpec) (Sandbox, error) {
	defer s.keepActive(ctx, parent)()
	child := box{Sandbox: Sandbox{ID: sandboxID.new(), Spec: parent.Spec, Parent: parent.ID}, user: parent.user, origin: parent.origin}
	child.Name = cmp.Or(fork.Name, parent.Name)
	if left, _ := parent.lifetimeLeft(); parent.MaxLifetime > 0 { // Otherwise a line of forks would live for ever.
		child.MaxLifetime = max(left, time.Second).Round(time.Second)
	}
	p := plan{box: &child, template: child.ID}
	// The image's name may have moved on since the parent was made.
	layers, err := s.client.SnapshotService(c.Snapshotter).Stat(ctx, c.SnapshotKey)
	first, firstErr := processOf(c)
	secrets, secretsErr := readSecrets(s.secretsDir(parent.ID), parent)
	override, overrideErr := s.persistent(parent.ID).PolicyOverride()
	if err := errors.Join(err, firstErr, secretsErr, overrideErr); err != nil {
		return Sandbox{}, s.explain(ctx, parent.ID, err)
	}
	p.layers, p.env, p.secrets = layers.Parent, first.Env, secrets
	if override != parent.ID { // That is the parent's own policy, and the fork has its own.
		p.override = override
	}
	p.Network.Secrets = slices.DeleteFunc(slices.Clone(p.Network.Secrets), func(secret Secret) bool { return secrets[secret.Name] == "" })
	return s.make(ctx, p, func(ctx context.Context) error {
		return s.callShim(ctx, parent.ID, func(socket string) error {
			_, err := control.Call(ctx, socket, control.SaveTemplate, control.Template{Ref: stored.Ref{Name: child.ID}})
			if err != nil && strings.Contains(err.Error(), "a clone could not have it") {
				return broken("%v", err)
			}
			return err
		})
	})
}

// make records the container before it takes anything else, so that Expire can find all that a killed process leaves.
func (s *service) make(caller context.Context, p plan, saveTemplate func(context.Context) error) (_ Sandbox, err error) {
	unlock, err := s.lock(caller, p.ID)
	if err != nil {
		return Sandbox{}, err
	}
	defer unlock()
	ctx, cancel := s.regardless(caller, startDeadline)
	defer cancel()
	if err := s.record(ctx, p); err != nil {
		return Sandbox{}, err
	}
	if err = saveTemplate(ctx); err == nil {
		err = s.start(ctx, p)
	}
	// Nobody would learn the ID of one whose caller has gone.
	if err = cmp.Or(err, s.removeForkTemplate(p.ID), context.Cause(caller)); err == nil {
		err = s.setLabels(ctx, p.ID, map[string]string{phaseLabel: ready, activeLabel: timeLabel(time.Now())})
	}
	if err != nil {
		s.logRemoval(p.box, "its create has failed")
		return Sandbox{}, errors.Join(err, s.remove(ctx, p.ID))
	}
	return s.Get(ctx, Ref{p.Owner, p.ID})
}

// record adds the container to containerd, if the owner's quota has room.
func (s *service) record(ctx context.Context, p plan) error {
	p.phase, p.LastActive = creating, time.Now()
	c := containers.Container{
		ID: p.ID, Labels: p.labels(), Image: p.Image, Snapshotter: s.Snapshotter, SnapshotKey: p.ID, Runtime: containers.RuntimeInfo{Name: runtimeName},
	}
	spec, err := s.ociSpec(ctx, p)
	if err != nil {
		return err
	}
	if c.Spec, err = typeurl.MarshalAny(spec); err != nil {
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

// start is a sandbox's first.
func (s *service) start(ctx context.Context, p plan) error {
	if err := s.makePersistent(p.ID, p.secrets); err != nil {
		return err
	}
	if err := s.persistent(p.ID).KeepPolicyOverride(p.override); err != nil {
		return err
	}
	if _, err := s.client.SnapshotService(s.Snapshotter).Prepare(ctx, p.ID, p.layers); err != nil {
		return err
	}
	if err := s.createTask(ctx, p); err != nil && strings.Contains(err.Error(), "a VM cannot grow") {
		return fmt.Errorf("%w: the template %s was saved with too little memory for a limit of %d MiB", ErrInvalid, p.Template, p.Memory>>20)
	} else if err != nil {
		return err
	}
	// The shim counts a lifetime from each start, so the first one's end is recorded.
	if lifetime := cmp.Or(p.MaxLifetime, time.Duration(s.node.MaxLifetime)); lifetime > 0 {
		if err := s.setLabels(ctx, p.ID, map[string]string{deadlineLabel: timeLabel(time.Now().Add(lifetime))}); err != nil {
			return err
		}
	}
	switch err := s.startTask(ctx, p.ID); {
	case err != nil:
		return err
	case p.Parent != "":
		return s.greet(ctx, p, toolbox.OpForked)
	case p.template != "":
		return nil // A clone of an operator's template is ready as it is, which saves an exec.
	}
	return s.greet(ctx, p, toolbox.OpReady)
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

// greet makes the first call to a new VM's steward: OpReady after a boot, and OpForked after a restore.
func (s *service) greet(ctx context.Context, p plan, op toolbox.Op) error {
	program := toolbox.First
	if op == toolbox.OpReady {
		program = toolbox.MountPath
	}
	ctx, cancel := s.bounded(ctx, 0)
	defer cancel()
	e, err := s.startExec(ctx, p.box, toolbox.Process(p.env, program, toolbox.Serve), false)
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
