package backend

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"syscall"

	"github.com/agentvm/agentvm/internal/api/toolbox"
	"github.com/agentvm/agentvm/internal/sys/tail"
)

// broken blames the sandbox. The text may have come from there.
func broken(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrSandbox, tail.Printable(fmt.Sprintf(format, args...)))
}

var failures = map[string]error{
	toolbox.NotFound: ErrNotFound, toolbox.Invalid: ErrInvalid, toolbox.Quota: ErrQuota,
	toolbox.NoKernel: ErrNoKernel, toolbox.Unreachable: ErrUnreachable,
}

// complete fills in what every request has.
func (s *service) complete(b *box, r toolbox.Request) toolbox.Request {
	r.Version, r.User, r.Origin, r.DataDir, r.StateDir = toolbox.Version, b.user, b.origin, DataDir, toolbox.StateDir
	r.MaxOutput, r.Grace = s.MaxOutput, s.node.Deadline(stopGrace)
	return r
}

// ask is a whole operation that does not wait for the user's code.
func (s *service) ask(ctx context.Context, ref Ref, r toolbox.Request) (toolbox.Reply, error) {
	ctx, cancel := s.bounded(ctx, 0)
	defer cancel()
	return s.do(ctx, ref, r, nil)
}

// do is a whole operation.
func (s *service) do(ctx context.Context, ref Ref, r toolbox.Request, stream func(Chunk) error) (toolbox.Reply, error) {
	e, err := s.serve(ctx, ref)
	if err != nil {
		return toolbox.Reply{}, err
	}
	defer e.end()
	reply, err := e.call(r, stream)
	if err == nil && slices.Contains([]toolbox.Op{toolbox.OpCode, toolbox.OpRun, toolbox.OpStart, toolbox.OpGet, toolbox.OpKill}, r.Op) {
		s.markTold(ctx, e.box)
	}
	return reply, err
}

// call sends the request, and returns the reply.
func (e *execution) call(r toolbox.Request, stream func(Chunk) error) (toolbox.Reply, error) {
	go e.send(r) //nolint:errcheck // If the steward does not read it, it does not reply either.
	return e.reply(r, stream)
}

func (e *execution) send(r toolbox.Request) error {
	return toolbox.WriteMessage(e.stdin, e.s.complete(e.box, r))
}

func (e *execution) reply(r toolbox.Request, stream func(Chunk) error) (toolbox.Reply, error) {
	reply, err := readReply(e.stdout, replyLimit(r, e.s.MaxOutput), stream)
	if cut, ok := errors.AsType[cutShort](err); ok {
		return reply, e.whyCut(cut.error)
	}
	// These two go on after their reply.
	e.finished.Store(reply.Failure != nil || err == nil && r.Op != toolbox.OpRead && r.Op != toolbox.OpDial)
	return reply, err
}

// whyCut explains a failure to read the steward's output.
func (e *execution) whyCut(err error) error {
	if errors.Is(err, os.ErrClosed) {
		err = errors.New("it did not answer in time")
	} else if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		if status, waitErr := e.wait(e.id); waitErr == nil {
			err = fmt.Errorf("its steward exited early, with status %d", status)
			if status == 128+int(syscall.SIGKILL) {
				_, _ = e.wait("") // If the whole sandbox is ending, its execs are reported first.
			}
		}
	}
	return e.s.explain(e.ctx, e.box.ID, broken("%v", err))
}

// replyLimit is the most that an honest reply to the request can have. JSON may spell a byte with six.
func replyLimit(r toolbox.Request, maxOutput int) int {
	limit := 64<<10 + r.MaxFiles*(2*maxPath+256)
	switch r.Op {
	case toolbox.OpCode:
		limit += 24*maxOutput + toolbox.MaxImageBytes*3/2
	case toolbox.OpRun, toolbox.OpGet, toolbox.OpKill:
		limit += 3 * maxOutput
	}
	return limit
}

// cutShort is a failure to read a frame.
type cutShort struct{ error }

// readReply passes on the output that comes before the reply.
func readReply(from io.Reader, limit int, stream func(Chunk) error) (reply toolbox.Reply, err error) {
	for {
		kind, content, err := toolbox.ReadFrame(from, limit)
		switch {
		case err != nil:
			return reply, cutShort{err}
		case kind == toolbox.Message:
			return decodeReply(content)
		case stream == nil:
			return reply, broken("it sent output that was not asked for")
		}
		if err := stream(Chunk{Stderr: kind == toolbox.Stderr, Data: content}); err != nil {
			return reply, err
		}
	}
}

// maxElements bounds the elements of all the arrays and objects in a reply: "{}," takes far more memory once it is decoded.
const maxElements = 8 * MaxFiles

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
		return reply, broken("its reply has %d parts", elements)
	}
	if err := json.Unmarshal(content, &reply); err != nil {
		return toolbox.Reply{}, broken("its reply cannot be read: %v", err)
	}
	if f := reply.Failure; f == nil {
		return reply, nil
	} else if kind := failures[f.Kind]; kind != nil {
		return reply, fmt.Errorf("%w: %s", kind, tail.Printable(f.Message))
	}
	return reply, broken("%s", reply.Failure.Message)
}
