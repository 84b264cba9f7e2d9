package fuserelay

import (
	"io"
	"slices"
	"sync"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// maxForgets keeps a BATCH_FORGET well within a message.
const maxForgets = 4096

// server is the stream to one file server, and what that has answered in advance.
type server struct {
	answers *answers
	forgets backlog[forgotten]

	mu     sync.Mutex // held for a write
	stream io.ReadWriter
}

type forgotten struct{ node, references uint64 }

func newServer(stream io.ReadWriter, forget func(node, references uint64)) *server {
	s := &server{stream: stream, answers: newAnswers(forget)}
	s.forgets.handle = s.sendForgets
	return s
}

func (s *server) send(request []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, _ = s.stream.Write(request) // deliver sees the same failure.
}

func (s *server) sendForgets(all []forgotten) {
	for batch := range slices.Chunk(all, maxForgets) {
		request := make([]byte, fuselink.RequestHeader)
		request = order.AppendUint32(order.AppendUint32(request, uint32(len(batch))), 0)
		for _, f := range batch {
			request = order.AppendUint64(order.AppendUint64(request, f.node), f.references)
		}
		order.PutUint32(request, uint32(len(request)))
		order.PutUint32(request[4:], uint32(fuselink.BatchForget))
		s.send(request)
	}
}

// backlog handles items in order and in the background, so that whoever adds one never waits.
type backlog[T any] struct {
	handle func([]T)

	mu      sync.Mutex
	waiting []T
	running bool
}

func (b *backlog[T]) add(item T) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.waiting = append(b.waiting, item)
	if !b.running {
		b.running = true
		go b.run()
	}
}

func (b *backlog[T]) run() {
	for {
		b.mu.Lock()
		batch := b.waiting
		b.waiting, b.running = nil, len(batch) > 0
		b.mu.Unlock()
		if len(batch) == 0 {
			return
		}
		b.handle(batch)
	}
}
