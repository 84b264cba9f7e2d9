package backend

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"sync/atomic"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/api/toolbox"
)

// maxTerminalRequest is below Linux's limit on one argument.
const maxTerminalRequest = 100 << 10

func (s *service) OpenTerminal(ctx context.Context, ref Ref, spec TerminalSpec) (Terminal, error) {
	if err := checkProgram(spec.Argv, spec.Dir, spec.Env); err != nil {
		return nil, err
	}
	var e *execution
	if err := s.withVM(ctx, ref, func(b *box, c containers.Container) (err error) {
		e, err = s.startTerminal(ctx, b, c, spec)
		return err
	}); err != nil {
		return nil, err
	}
	return &terminal{e: e}, nil
}

func (s *service) startTerminal(ctx context.Context, b *box, c containers.Container, spec TerminalSpec) (*execution, error) {
	first, err := processOf(c)
	if err != nil {
		return nil, err
	}
	env := map[string]string{"TERM": "xterm-256color"}
	maps.Copy(env, spec.Env)
	request, _ := json.Marshal(s.complete(b, toolbox.Request{Argv: spec.Argv, Dir: spec.Dir, Env: env})) // Its types cannot fail.
	if len(request) > maxTerminalRequest {
		return nil, fmt.Errorf("%w: a terminal's command and variables have at most %d KiB", ErrInvalid, maxTerminalRequest>>10)
	}
	p := toolbox.Process(first.Env, toolbox.First, toolbox.Terminal, string(request))
	p.Terminal, p.ConsoleSize = true, &specs.Box{Height: uint(cmp.Or(spec.Rows, 24)), Width: uint(cmp.Or(spec.Columns, 80))}
	return s.startExec(ctx, b, p, false)
}

type terminal struct {
	e        *execution
	exitCode atomic.Int64
}

func (t *terminal) Read(p []byte) (int, error) {
	n, err := t.e.stdout.Read(p)
	if err == io.EOF && !t.e.finished.Load() {
		status, err := t.e.wait(t.e.id)
		if err != nil {
			return 0, t.e.s.explain(t.e.ctx, t.e.box.ID, broken("its terminal closed, and the program goes on"))
		}
		t.exitCode.Store(int64(status))
		t.e.finished.Store(true)
	}
	return n, err
}

func (t *terminal) Write(p []byte) (int, error) { return t.e.stdin.Write(p) }

func (t *terminal) Resize(rows, columns uint16) error {
	ctx, cancel := t.e.s.bounded(t.e.ctx, 0)
	defer cancel()
	_, err := t.e.s.client.TaskService().ResizePty(ctx, &tasks.ResizePtyRequest{
		ContainerID: t.e.box.ID, ExecID: t.e.id, Height: uint32(rows), Width: uint32(columns),
	})
	return err
}

func (t *terminal) ExitCode() int { return int(t.exitCode.Load()) }

func (t *terminal) Close() error {
	t.e.end()
	return nil
}
