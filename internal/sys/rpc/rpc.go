// Package rpc makes typed calls between two host processes, over ttrpc. Arguments and results are Go values, sent as JSON.
// An error keeps its message and its errdefs class, so callers test it with errors.Is.
//
// Serve and ttrpc's own client are for a trusted peer. ServeConn and NewClient also withstand a hostile peer.
package rpc

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"strings"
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

// Method is the name of a call, with the types of its argument and result. Each must fit in a ttrpc message, of 4 MiB.
type Method[In, Out any] string

// Handlers is the set of calls that a server answers.
type Handlers map[string]func(request []byte) (response []byte, err error)

// Caller is a *ttrpc.Client or a *Client.
type Caller interface {
	Call(ctx context.Context, service, method string, request, response any) error
}

// Handle adds the method to h. The handler runs to its end even if the caller gives up.
func (m Method[In, Out]) Handle(h Handlers, handle func(In) (Out, error)) {
	h[string(m)] = func(request []byte) ([]byte, error) {
		var in In
		if err := json.Unmarshal(request, &in); err != nil {
			return nil, err
		}
		out, err := handle(in)
		if err != nil {
			return nil, err
		}
		return json.Marshal(out)
	}
}

// Serve answers calls until the listener is closed. Connections that are open by then are still served.
func Serve(listener net.Listener, h Handlers) {
	methods := map[string]ttrpc.Method{}
	for name, handle := range h {
		methods[name] = func(_ context.Context, unmarshal func(any) error) (_ any, err error) {
			var body wrapperspb.BytesValue
			if err := unmarshal(&body); err != nil {
				return nil, err
			}
			if body.Value, err = handle(body.Value); err != nil {
				// ttrpc drops the connection if a message is not valid UTF-8.
				return nil, status.Error(status.Code(errgrpc.ToGRPC(err)), strings.ToValidUTF8(err.Error(), "\ufffd"))
			}
			return &body, nil
		}
	}
	server, _ := ttrpc.NewServer() // Only an option can fail.
	server.Register(service, methods)
	_ = server.Serve(context.Background(), listener) // It waits out a shortage of descriptors, and ends with the listener.
}

// Call sends the argument and waits for the result.
func (m Method[In, Out]) Call(ctx context.Context, client Caller, in In) (out Out, err error) {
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
	case errors.Is(err, ttrpc.ErrClosed), errors.Is(err, net.ErrClosed), errors.Is(err, syscall.EPIPE), errors.Is(err, io.ErrUnexpectedEOF):
		return out, ErrClosed
	case answered:
		// The status's details are left out, because errgrpc decodes them recursively with no limit.
		return out, remoteError{answer.Message(), errgrpc.ToNative(status.Error(answer.Code(), answer.Message()))}
	}
	return out, err
}

// remoteError keeps the handler's message word for word. errgrpc would add the name of the class to it.
type remoteError struct {
	message string
	class   error
}

func (e remoteError) Error() string { return e.message }
func (e remoteError) Unwrap() error { return e.class }
