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
	// requestsPerHolds is how often the server hears of the opens that the relay has answered. It has read those files
	// lately, and so few requests do not push their descriptors out of its cache.
	requestsPerHolds = 64
)

// server is the stream to one file server, and what that has answered in advance.
type server struct {
	answers *answers
	forgets backlog[forgotten]
	// notifications take locks in the kernel that a process may hold until its reply comes, so replies must be able to
	// overtake them.
	notifications backlog[[]byte]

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
	for batch := range slices.Chunk(all, maxBatch) {
		body := order.AppendUint32(order.AppendUint32(nil, uint32(len(batch))), 0)
		for _, f := range batch {
			body = fuselink.AppendNumbers(body, f.node, f.references)
		}
		s.send(fuselink.NewRequest(fuselink.BatchForget, 0, 0, body))
	}
}

// sendHolds tells the server of the opens that the relay has answered.
func (s *server) sendHolds() {
	for batch := range slices.Chunk(s.answers.takeHolds(), maxBatch) {
		s.send(fuselink.NewRequest(fuselink.CountHolds, 0, 0, fuselink.AppendNumbers(fuselink.AppendNumbers(nil, 1), batch...)))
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
