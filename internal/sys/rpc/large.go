package rpc

import (
	"context"
	"errors"
	"sync"

	"google.golang.org/protobuf/types/known/wrapperspb"
)

// A large body travels in parts, one per ttrpc message. The first part that is shorter than partSize is the last.
const partSize, maxLarge = 2 << 20, 32 << 20

// LargeMethod is a Method whose result may take 32 MiB, and whose argument has no limit. So its server must trust the
// Client, and have no other. A Client makes one such call at a time.
type LargeMethod[In, Out any] string

// Handle adds the method to h.
func (m LargeMethod[In, Out]) Handle(h Handlers, handle func(In) (Out, error)) {
	Method[In, Out](m).Handle(h, handle)
	whole := h[string(m)]
	var mu sync.Mutex
	var request, response []byte // response is non-nil while some of it is unsent
	h[string(m)] = func(part []byte) (_ []byte, err error) {
		mu.Lock()
		defer mu.Unlock()
		if response == nil {
			request = append(request, part...)
			if len(part) == partSize {
				return nil, nil
			}
			response, err = whole(request)
			request = nil
		}
		part, response = cutPart(response)
		return part, err
	}
}

// cutPart returns a nil rest with the last part.
func cutPart(body []byte) (part, rest []byte) {
	if len(body) < partSize {
		return body, nil
	}
	return body[:partSize], body[partSize:]
}

// Call sends the argument and waits for the result.
func (m LargeMethod[In, Out]) Call(ctx context.Context, client *Client, in In) (Out, error) {
	return Method[In, Out](m).Call(ctx, (*partCaller)(client), in)
}

// partCaller sends the parts of a request, and then empty requests for the remaining parts of the response.
type partCaller Client

func (c *partCaller) Call(ctx context.Context, service, method string, request, response any) error {
	unsent, received := request.(*wrapperspb.BytesValue).Value, response.(*wrapperspb.BytesValue)
	return inBackground(ctx, c.largeSlot, func() error {
		for len(received.Value) <= maxLarge {
			var part, answer wrapperspb.BytesValue
			part.Value, unsent = cutPart(unsent)
			err := c.ttrpc.Call(context.Background(), service, method, &part, &answer)
			received.Value = append(received.Value, answer.Value...)
			if err != nil || unsent == nil && len(answer.Value) < partSize {
				return err
			}
		}
		// The server would take the next call for a request for more parts.
		return errors.Join(errors.New("the response is over 32 MiB"), c.ttrpc.Close())
	})
}
