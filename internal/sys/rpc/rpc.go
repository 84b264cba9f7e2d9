// Package rpc makes typed calls between two host processes, over ttrpc. Arguments and results are Go values, sent as JSON.
// An error keeps its message and its errdefs class, so callers test it with errors.Is.
package rpc

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"syscall"

	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

const service = "agentvm.host.v1"

// ErrClosed means that the other process closed the connection before it had answered.
var ErrClosed = errors.New("the connection is closed")

// Nothing is the argument or result of a call that has none.
type Nothing struct{}

// Method is the name of a call, with the types of its argument and result.
type Method[In, Out any] string

// Handlers is the set of calls that a server answers.
type Handlers map[string]ttrpc.Method

// Handle adds the method to h. The handler runs to its end even if the caller gives up.
func (m Method[In, Out]) Handle(h Handlers, handle func(In) (Out, error)) {
	h[string(m)] = func(_ context.Context, unmarshal func(any) error) (any, error) {
		var body wrapperspb.BytesValue
		var in In
		if err := errors.Join(unmarshal(&body), json.Unmarshal(body.Value, &in)); err != nil {
			return nil, err
		}
		out, err := handle(in)
		if err == nil {
			body.Value, err = json.Marshal(out)
		}
		return &body, errgrpc.ToGRPC(err)
	}
}

// Serve answers calls until the listener is closed. Connections that are open by then are still served.
func Serve(listener net.Listener, h Handlers) {
	server, _ := ttrpc.NewServer() // Only an option can fail.
	server.Register(service, h)
	_ = server.Serve(context.Background(), listener) // It waits out a shortage of descriptors, and ends with the listener.
}

// Call sends the argument and waits for the result.
func (m Method[In, Out]) Call(ctx context.Context, client *ttrpc.Client, in In) (out Out, err error) {
	var request, response wrapperspb.BytesValue
	if request.Value, err = json.Marshal(in); err != nil {
		return out, err
	}
	err = client.Call(ctx, service, string(m), &request, &response)
	switch answer, answered := status.FromError(err); {
	case err == nil:
		return out, json.Unmarshal(response.Value, &out)
	case ctx.Err() != nil:
		return out, context.Cause(ctx)
	case errors.Is(err, ttrpc.ErrClosed), errors.Is(err, net.ErrClosed), errors.Is(err, syscall.EPIPE):
		return out, ErrClosed
	case answered:
		return out, remoteError{answer.Message(), errgrpc.ToNative(err)}
	}
	return out, err
}

// remoteError has the handler's message word for word, to which errgrpc would add the name of the class.
type remoteError struct {
	message string
	class   error
}

func (e remoteError) Error() string { return e.message }
func (e remoteError) Unwrap() error { return e.class }
