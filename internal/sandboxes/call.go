package sandboxes

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"syscall"

	"github.com/agentvm/agentvm/internal/sandboxes/steward"
	"github.com/agentvm/agentvm/internal/tail"
)

// broken blames the sandbox. The text may have come from there.
func broken(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrSandbox, tail.Printable(fmt.Sprintf(format, args...)))
}

var failures = map[string]error{
	steward.NotFound: ErrNotFound, steward.Invalid: ErrInvalid, steward.Quota: ErrQuota,
	steward.NoKernel: ErrNoKernel, steward.Unreachable: ErrUnreachable,
}

// complete fills in what every request has.
func (s *service) complete(b *box, r steward.Request) steward.Request {
	r.Version, r.User, r.Origin, r.DataDir, r.StateDir = steward.Version, b.user, b.origin, DataDir, stateDir
	r.MaxOutput, r.Grace = s.MaxOutput, s.node.Deadline(stopGrace)
	return r
}

// ask is a whole operation that does not wait for the user's code.
func (s *service) ask(ctx context.Context, ref Ref, r steward.Request) (steward.Reply, error) {
	ctx, cancel := s.bounded(ctx, 0)
	defer cancel()
	return s.do(ctx, ref, r, nil)
}

// do is a whole operation.
func (s *service) do(ctx context.Context, ref Ref, r steward.Request, stream func(Chunk) error) (steward.Reply, error) {
	e, err := s.serve(ctx, ref)
	if err != nil {
		return steward.Reply{}, err
	}
	defer e.end()
	reply, err := e.call(r, stream)
	if err == nil && slices.Contains([]steward.Op{steward.OpCode, steward.OpRun, steward.OpStart, steward.OpGet, steward.OpKill}, r.Op) {
		s.markTold(ctx, e.box)
	}
	return reply, err
}

// call sends the request, and returns the reply.
func (e *execution) call(r steward.Request, stream func(Chunk) error) (steward.Reply, error) {
	go e.send(r) //nolint:errcheck // If the steward does not read it, it does not reply either.
	return e.reply(r, stream)
}

func (e *execution) send(r steward.Request) error {
	return steward.WriteMessage(e.stdin, e.s.complete(e.box, r))
}

func (e *execution) reply(r steward.Request, stream func(Chunk) error) (steward.Reply, error) {
	reply, err := readReply(e.stdout, replyLimit(r, e.s.MaxOutput), stream)
	if cut, ok := errors.AsType[cutShort](err); ok {
		return reply, e.whyCut(cut.error)
	}
	// These two go on after their reply.
	e.finished.Store(reply.Failure != nil || err == nil && r.Op != steward.OpRead && r.Op != steward.OpDial)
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
func replyLimit(r steward.Request, maxOutput int) int {
	limit := 64<<10 + r.MaxFiles*(2*maxPath+256)
	switch r.Op {
	case steward.OpCode:
		limit += 24*maxOutput + steward.MaxImageBytes*3/2
	case steward.OpRun, steward.OpGet, steward.OpKill:
		limit += 3 * maxOutput
	}
	return limit
}

// cutShort is a failure to read a frame.
type cutShort struct{ error }

// readReply passes on the output that comes before the reply.
func readReply(from io.Reader, limit int, stream func(Chunk) error) (reply steward.Reply, err error) {
	for {
		kind, content, err := steward.ReadFrame(from, limit)
		switch {
		case err != nil:
			return reply, cutShort{err}
		case kind == steward.Message:
			return decodeReply(content)
		case stream == nil:
			return reply, broken("it sent output that was not asked for")
		}
		if err := stream(Chunk{Stderr: kind == steward.Stderr, Data: content}); err != nil {
			return reply, err
		}
	}
}

// maxElements bounds the elements of all the arrays and objects in a reply: "{}," takes far more memory once it is decoded.
const maxElements = 8 * MaxFiles

func decodeReply(content []byte) (reply steward.Reply, err error) {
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
		return steward.Reply{}, broken("its reply cannot be read: %v", err)
	}
	if f := reply.Failure; f == nil {
		return reply, nil
	} else if kind := failures[f.Kind]; kind != nil {
		return reply, fmt.Errorf("%w: %s", kind, tail.Printable(f.Message))
	}
	return reply, broken("%s", reply.Failure.Message)
}
