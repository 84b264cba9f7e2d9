package fileserver

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// messageBuffer holds one request and its reply. It is mapped outside the heap, so its untouched pages cost nothing.
type messageBuffer []byte

func (buf messageBuffer) in() []byte  { return buf[:fuselink.MaxMessage:fuselink.MaxMessage] }
func (buf messageBuffer) out() []byte { return buf[fuselink.MaxMessage:] }

// bufferPool holds the unused buffers, and hands out the most recently used buffer first.
type bufferPool struct {
	mu    sync.Mutex
	spare []messageBuffer // guarded by mu
}

func (p *bufferPool) get() (messageBuffer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.spare) - 1; last >= 0 {
		buf := p.spare[last]
		p.spare = p.spare[:last]
		return buf, nil
	}
	return unix.Mmap(-1, 0, 2*fuselink.MaxMessage, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
}

func (p *bufferPool) put(buf messageBuffer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.spare = append(p.spare, buf)
}

func (p *bufferPool) free() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, buf := range p.spare {
		_ = unix.Munmap(buf) // It fails only for memory that is not mapped.
	}
	p.spare = nil
}
