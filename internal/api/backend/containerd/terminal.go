package containerd

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"sync/atomic"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/toolbox"
)

// maxTerminalRequest keeps the request, which is passed as one argument, below Linux's limit on an argument's length.
const maxTerminalRequest = 100 << 10

func (s *service) OpenTerminal(ctx context.Context, ref backend.Ref, spec backend.TerminalSpec) (backend.Terminal, error) {
	if err := checkProgram(spec.Argv, spec.Dir, nil); err != nil {
		return nil, err
	}
	e, err := withVM(ctx, s, ref, func(b *box) (*execution, error) { return s.startTerminal(ctx, b, spec) })
	if err != nil {
		return nil, err
	}
	return &terminal{execution: e}, nil
}

func (s *service) startTerminal(ctx context.Context, b *box, spec backend.TerminalSpec) (*execution, error) {
	env := map[string]string{"TERM": "xterm-256color"}
	request, _ := json.Marshal(s.completeRequest(b, toolbox.Request{Argv: spec.Argv, Dir: spec.Dir, Env: env})) // These types always encode.
	if len(request) > maxTerminalRequest {
		return nil, backend.Invalid("a terminal's command and variables have at most %d KiB", maxTerminalRequest>>10)
	}
	p := toolbox.Process(b.env, toolbox.First, toolbox.Terminal, string(request))
	p.Terminal, p.ConsoleSize = true, &specs.Box{Height: uint(cmp.Or(spec.Rows, 24)), Width: uint(cmp.Or(spec.Columns, 80))}
	return s.startExec(ctx, b, p, false)
}

type terminal struct {
	*execution
	exitCode atomic.Int64
}

func (t *terminal) Read(p []byte) (int, error) {
	n, err := t.stdout.Read(p)
	if err == io.EOF && !t.finished.Load() {
		status, err := t.wait(t.id)
		if err != nil {
			return 0, t.s.explain(t.ctx, t.box.ID, sandboxError("its terminal closed, and the program goes on"))
		}
		t.exitCode.Store(int64(status))
		t.finished.Store(true)
	}
	return n, err
}

func (t *terminal) Resize(rows, columns uint16) error {
	ctx, cancel := t.s.withCallTimeout(t.ctx, 0)
	defer cancel()
	_, err := t.s.client.TaskService().ResizePty(ctx, &tasks.ResizePtyRequest{
		ContainerID: t.box.ID, ExecID: t.id, Height: uint32(rows), Width: uint32(columns),
	})
	return err
}

func (t *terminal) ExitCode() int { return int(t.exitCode.Load()) }
