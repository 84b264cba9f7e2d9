package shim

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	eventtypes "github.com/containerd/containerd/api/events"
	task "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/shim/stdio"
)

// statusNotStarted is what a shell reports for a command that it could not run.
const statusNotStarted = 126

func (c *container) addExec(ctx context.Context, r *task.ExecProcessRequest) error {
	var spec specs.Process
	if err := json.Unmarshal(r.Spec.GetValue(), &spec); err != nil || r.ExecID == "" {
		return fmt.Errorf("an exec needs an ID and an OCI process: %w", errdefs.ErrInvalidArgument)
	}
	spec.Terminal = r.Terminal
	c.transition.RLock()
	defer c.transition.RUnlock()
	if err := c.require(c.first, "exec in", created, running); err != nil {
		return err
	}
	io, err := c.openStdio(ctx, stdio.Config{Stdin: r.Stdin, Stdout: r.Stdout, Stderr: r.Stderr, Terminal: r.Terminal}, r.ExecID)
	if err != nil {
		return err
	}
	p := c.newProcess(r.ExecID, io)
	p.spec = ocispec.Process(&spec)
	p.spec.Env = c.egress.Env(p.spec.Env)
	c.mu.Lock()
	taken := c.execs[r.ExecID] != nil
	if !taken {
		c.execs[r.ExecID] = p
	}
	c.mu.Unlock()
	if taken {
		io.Close()
		return fmt.Errorf("process %s: %w", r.ExecID, errdefs.ErrAlreadyExists)
	}
	c.events.Publish("/tasks/exec-added", &eventtypes.TaskExecAdded{ContainerID: c.id, ExecID: r.ExecID})
	return nil
}

func (c *container) allExecs() []*process {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.execs))
}

func (c *container) startExec(ctx context.Context, p *process) error {
	c.transition.RLock()
	defer c.transition.RUnlock()
	p.starting.Lock()
	defer p.starting.Unlock()
	if err := c.require(p, "start", created); err != nil {
		return err
	}
	if err := c.require(c.first, "exec in", created, running); err != nil {
		return err
	}
	spec, err := json.Marshal(p.spec)
	if err != nil {
		return err
	}
	c.catchUp()
	if _, err := c.agent.Exec(ctx, &wire.ExecRequest{Process: p.ref, Spec: spec, Stdio: p.io.Connect(c.sandbox.Machine.NewStream)}); err != nil {
		c.abandon(p)
		return c.explain(err)
	}
	c.setStatus(p, running)
	c.events.Publish("/tasks/exec-started", &eventtypes.TaskExecStarted{ContainerID: c.id, ExecID: p.exec, Pid: c.pid})
	go c.follow(p)
	return nil
}

// abandon ends an exec that never ran, so that no client waits for it. The caller holds p.starting.
func (c *container) abandon(p *process) {
	p.io.Close()
	p.spec = nil
	c.setExited(p, statusNotStarted)
	close(p.exited)
}

func (c *container) deleteExec(p *process) error {
	p.starting.Lock()
	defer p.starting.Unlock()
	if err := c.require(p, "delete", created, stopped); err != nil {
		return err
	}
	if c.status(p) == created {
		c.abandon(p)
	}
	c.mu.Lock()
	if c.execs[p.exec] == p {
		delete(c.execs, p.exec)
	}
	c.mu.Unlock()
	if p.spec != nil {
		// A guest that has gone has forgotten it too.
		go func() { _, _ = c.agent.Delete(vm.Aside(c.life), p.ref) }()
	}
	p.io.Close()
	p.giveUp()
	return nil
}

func (c *container) resize(ctx context.Context, p *process, columns, rows uint32) error {
	p.starting.Lock()
	status := c.status(p)
	early := status == created && p != c.first
	if early {
		p.spec.ConsoleSize = &specs.Box{Width: uint(columns), Height: uint(rows)}
	}
	p.starting.Unlock()
	if early || status == stopped || !p.io.Terminal {
		return nil
	}
	_, err := c.agent.Resize(ctx, &wire.ResizeRequest{Process: p.ref, Columns: columns, Rows: rows})
	return c.explain(err)
}
