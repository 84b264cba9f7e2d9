package fuserelay

import (
	"io"
	"slices"
	"sync"
	"time"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

const (
	// maxBatch keeps a list of nodes well within a message.
	maxBatch = 4096
	// requestsPerHolds is how often the relay reports the opens that it has answered. The server has read those files recently,
	// and so few requests cannot evict their descriptors from its cache.
	requestsPerHolds = 64
	// A forget waits for at most forgetDelay, because the server keeps a removed file's space in use until it arrives.
	forgetDelay = 100 * time.Millisecond
	// maxDelayed bounds the bytes of forgets that wait, and the size of a request that is copied to join them.
	maxDelayed = 4 << 10
)

// server is the stream to one file server, with the answers that the server has sent in advance.
type server struct {
	answers *answers
	forgets backlog[forgotten]
	// notifications have their own queue so that replies can overtake them. A notification takes kernel locks that a process may
	// hold while it waits for a reply.
	notifications backlog[[]byte]

	mu       sync.Mutex // serializes writes to stream, and guards the fields below
	stream   io.ReadWriter
	delayed  []byte // forgets that wait for the next request
	flushDue bool   // a timer will send the delayed forgets
}

type forgotten struct{ node, references uint64 }

func newServer(stream io.ReadWriter, forget func(node, references uint64)) *server {
	s := &server{stream: stream, answers: newAnswers(forget)}
	s.forgets.handle = s.sendForgets
	return s
}

// send writes the delayed forgets and then the request, which may be empty.
func (s *server) send(request []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sendLocked(request)
}

// sendLocked ignores a failure of the stream, because deliver sees the same failure.
func (s *server) sendLocked(request []byte) {
	if len(s.delayed) > 0 {
		if len(request) <= maxDelayed {
			s.delayed, request = append(s.delayed, request...), nil
		}
		_, _ = s.stream.Write(s.delayed)
		s.delayed = s.delayed[:0]
	}
	if len(request) > 0 {
		_, _ = s.stream.Write(request)
	}
}

// delay lets a forget travel in the packet of the next request. The kernel sends one after each removal, and expects no reply.
func (s *server) delay(forget []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.delayed)+len(forget) > maxDelayed {
		s.sendLocked(forget)
		return
	}
	s.delayed = append(s.delayed, forget...)
	if !s.flushDue {
		s.flushDue = true
		time.AfterFunc(forgetDelay, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.flushDue = false
			s.sendLocked(nil)
		})
	}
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
