package fuserelay

import (
	"io"
	"slices"
	"sync"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

const (
	// maxBatch keeps a list of nodes well within a message.
	maxBatch = 4096
	// requestsPerHolds is how often the relay reports the opens that it has answered. The server has read those files recently,
	// and so few requests cannot evict their descriptors from its cache.
	requestsPerHolds = 64
)

// server is the stream to one file server, with the answers that the server has sent in advance.
type server struct {
	answers *answers
	forgets backlog[forgotten]
	// notifications have their own queue so that replies can overtake them. A notification takes kernel locks that a process may
	// hold while it waits for a reply.
	notifications backlog[[]byte]

	mu     sync.Mutex // serializes writes to stream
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
	for batch := range slices.Chunk(all, maxBatch) {
		body := order.AppendUint32(order.AppendUint32(nil, uint32(len(batch))), 0)
		for _, f := range batch {
			body = fuselink.AppendNumbers(body, f.node, f.references)
		}
		s.send(fuselink.NewRequest(fuselink.BatchForget, 0, 0, body))
	}
}

// sendHolds reports the opens that the relay has answered to the server.
func (s *server) sendHolds() {
	for batch := range slices.Chunk(s.answers.takeHolds(), maxBatch) {
		s.send(fuselink.NewRequest(fuselink.CountHolds, 0, 0, fuselink.AppendNumbers(fuselink.AppendNumbers(nil, 1), batch...)))
	}
}

// backlog handles items in order and in the background, so that add never blocks.
type backlog[T any] struct {
	handle func([]T)

	mu      sync.Mutex // guards the fields below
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
