package containerd

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"syscall"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/toolbox"
	"github.com/agentvm/agentvm/internal/sys/tail"
)

// sandboxError returns an ErrSandbox. It removes control characters, because the text may come from the guest.
func sandboxError(format string, args ...any) error {
	return fmt.Errorf("%w: %s", backend.ErrSandbox, tail.Printable(fmt.Sprintf(format, args...)))
}

var failures = map[string]backend.PublicError{
	toolbox.NotFound: backend.ErrNotFound, toolbox.Invalid: backend.ErrInvalid, toolbox.Quota: backend.ErrQuota,
	toolbox.NoKernel: backend.ErrNoKernel, toolbox.Unreachable: backend.ErrUnreachable,
}

// completeRequest fills in the fields that every request carries.
func (s *service) completeRequest(b *box, r toolbox.Request) toolbox.Request {
	r.Version, r.User, r.Origin, r.DataDir, r.StateDir = toolbox.Version, b.user, b.origin, backend.DataDir, toolbox.StateDir
	r.MaxOutput, r.Grace = s.MaxOutput, s.node.Deadline(stopGrace)
	return r
}

// quickCall is call with a timeout, for an operation that does not wait for the user's code.
func (s *service) quickCall(ctx context.Context, ref backend.Ref, r toolbox.Request) (toolbox.Reply, error) {
	ctx, cancel := s.withCallTimeout(ctx, 0)
	defer cancel()
	return s.call(ctx, ref, r, nil)
}

// call starts the toolbox, sends it one request, and returns the reply.
func (s *service) call(ctx context.Context, ref backend.Ref, r toolbox.Request, stream func(backend.Chunk) error) (toolbox.Reply, error) {
	e, err := s.startToolbox(ctx, ref, true)
	if err != nil {
		return toolbox.Reply{}, err
	}
	defer e.end()
	reply, err := e.call(r, stream)
	// These results carry the backend.Notice to the client, so later requests need not repeat it.
	reporting := []toolbox.Op{toolbox.OpCode, toolbox.OpRun, toolbox.OpStart, toolbox.OpGet, toolbox.OpKill}
	if err == nil && e.box.restartUnreported && slices.Contains(reporting, r.Op) {
		if err := s.setLabels(ctx, ref.ID, map[string]string{unreportedLabel: ""}); err != nil {
			s.Log.Warn("a sandbox's restart will be reported again", "sandbox", ref.ID, "error", err)
		}
	}
	return reply, err
}

func (e *execution) call(r toolbox.Request, stream func(backend.Chunk) error) (toolbox.Reply, error) {
	go e.send(r) //nolint:errcheck // If the toolbox does not read it, it does not reply either.
	return e.reply(r, stream)
}

func (e *execution) send(r toolbox.Request) error {
	return toolbox.WriteMessage(e.stdin, e.s.completeRequest(e.box, r))
}

func (e *execution) reply(r toolbox.Request, stream func(backend.Chunk) error) (toolbox.Reply, error) {
	reply, err := readReply(e.stdout, replyLimit(r, e.s.MaxOutput), stream)
	if cut, ok := errors.AsType[frameError](err); ok {
		return reply, e.explainReadError(cut.error)
	}
	// After OpRead and OpDial the toolbox keeps running, to stream data.
	e.finished.Store(reply.Failure != nil || err == nil && r.Op != toolbox.OpRead && r.Op != toolbox.OpDial)
	return reply, err
}

// explainReadError explains a failure to read the toolbox's output.
func (e *execution) explainReadError(err error) error {
	if errors.Is(err, os.ErrClosed) {
		err = errors.New("it did not answer in time")
	} else if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		if status, waitErr := e.wait(e.id); waitErr == nil {
			err = fmt.Errorf("its toolbox exited early, with status %d", status)
			if status == 128+int(syscall.SIGKILL) {
				_, _ = e.wait("") // If the whole sandbox is dying, wait for that: its execs' exits are reported first.
			}
		}
	}
	return e.s.explain(e.ctx, e.box.ID, sandboxError("%v", err))
}

// replyLimit returns the largest size of an honest reply to the request. JSON may take six bytes to escape one.
func replyLimit(r toolbox.Request, maxOutput int) int {
	limit := 64<<10 + r.MaxFiles*(2*backend.MaxPath+256)
	switch r.Op {
	case toolbox.OpCode:
		limit += 24*maxOutput + toolbox.MaxImageBytes*3/2
	case toolbox.OpRun, toolbox.OpGet, toolbox.OpKill:
		limit += 3 * maxOutput
	}
	return limit
}

// frameError is a failure to read a frame.
type frameError struct{ error }

// readReply reads frames up to the reply, and passes any output before it to stream.
func readReply(from io.Reader, limit int, stream func(backend.Chunk) error) (reply toolbox.Reply, err error) {
	for {
		kind, content, err := toolbox.ReadFrame(from, limit)
		switch {
		case err != nil:
			return reply, frameError{err}
		case kind == toolbox.Message:
			return decodeReply(content)
		case stream == nil:
			return reply, sandboxError("it sent output that was not asked for")
		}
		if err := stream(backend.Chunk{Stderr: kind == toolbox.Stderr, Data: content}); err != nil {
			return reply, err
		}
	}
}

// maxElements bounds the elements of all arrays and objects in a reply, because "{}," takes far more memory once it is decoded.
const maxElements = 8 * backend.MaxFiles

func decodeReply(content []byte) (reply toolbox.Reply, err error) {
	elements, inString := 0, false
	for i := 0; i < len(content); i++ {
		switch c := content[i]; {
		case c == '\\':
			i++
		case c == '"':
			inString = !inString
		case c == ',' && !inString:
			elements++
		}
	}
	if elements > maxElements {
		return reply, sandboxError("its reply has %d parts", elements)
	}
	if err := json.Unmarshal(content, &reply); err != nil {
		return toolbox.Reply{}, sandboxError("its reply cannot be read: %v", err)
	}
	if f := reply.Failure; f != nil {
		return reply, fmt.Errorf("%w: %s", cmp.Or(failures[f.Kind], backend.ErrSandbox), tail.Printable(f.Message))
	}
	return reply, nil
}
