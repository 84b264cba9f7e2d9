// Package events sends a task's events to containerd in order, and retries while containerd is unreachable.
package events

import (
	"context"
	"errors"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	api "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

const (
	sendTimeout = 30 * time.Second
	maxPause    = time.Second
)

// Publisher is a queue of events.
type Publisher struct {
	address, namespace string
	client             *ttrpc.Client // used by one sender at a time

	mu    sync.Mutex // guards the fields below
	queue []*types.Envelope
	idle  chan struct{} // closed when the queue is empty
}

// New returns a publisher for containerd's ttrpc address. It connects when it has something to send.
func New(address, namespace string) *Publisher {
	p := &Publisher{address: strings.TrimPrefix(address, "unix://"), namespace: namespace, idle: make(chan struct{})}
	close(p.idle)
	return p
}

// Any wraps a message the way that containerd does: under its bare name.
func Any(message proto.Message) *anypb.Any {
	body, _ := proto.Marshal(message) // Only a string that is not UTF-8 can fail, and these came from protobuf.
	return &anypb.Any{TypeUrl: string(message.ProtoReflect().Descriptor().FullName()), Value: body}
}

// Publish queues an event, and does not block.
func (p *Publisher) Publish(topic string, event proto.Message) {
	p.mu.Lock()
	defer p.mu.Unlock()
	body := Any(event)
	// Drop a repeated OOM event, because a guest could otherwise grow the queue without bound.
	for _, waiting := range slices.Backward(p.queue) {
		if topic != "/tasks/oom" || waiting.Topic != topic {
			break
		}
		if proto.Equal(waiting.Event, body) {
			return
		}
	}
	p.queue = append(p.queue, &types.Envelope{Timestamp: timestamppb.Now(), Namespace: p.namespace, Topic: topic, Event: body})
	if len(p.queue) == 1 {
		p.idle = make(chan struct{})
		go p.drain(p.queue[0])
	}
}

// Flush waits until the queue is empty, or ctx ends.
func (p *Publisher) Flush(ctx context.Context) {
	p.mu.Lock()
	idle := p.idle
	p.mu.Unlock()
	select {
	case <-idle:
	case <-ctx.Done():
	}
}

func (p *Publisher) drain(next *types.Envelope) {
	for next != nil {
		for pause := 10 * time.Millisecond; !p.send(next); pause = min(2*pause, maxPause) {
			time.Sleep(pause)
		}
		p.mu.Lock()
		p.queue, next = p.queue[1:], nil
		if len(p.queue) > 0 {
			next = p.queue[0]
		} else {
			close(p.idle)
		}
		p.mu.Unlock()
	}
}

// send returns false if the event must be sent again. An event that containerd refuses is logged and dropped.
func (p *Publisher) send(e *types.Envelope) bool {
	if p.client == nil {
		conn, err := net.Dial("unix", p.address)
		if err != nil {
			return false
		}
		p.client = ttrpc.NewClient(conn)
	}
	ctx, cancel := context.WithTimeout(context.Background(), sendTimeout)
	defer cancel()
	_, err := api.NewTTRPCEventsClient(p.client).Forward(ctx, &api.ForwardRequest{Envelope: e})
	if _, broken := errors.AsType[net.Error](err); broken || errors.Is(err, ttrpc.ErrClosed) {
		_ = p.client.Close()
		p.client = nil
		return false
	}
	if err != nil {
		log.L.WithError(err).Errorf("containerd refused the event %s", e.Topic)
	}
	return true
}
