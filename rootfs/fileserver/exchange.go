package fileserver

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// exchange is the memory for one request and its reply. It lies outside the heap, so pages that no message has reached
// cost nothing.
type exchange []byte

func (e exchange) in() []byte  { return e[:fuselink.MaxMessage:fuselink.MaxMessage] }
func (e exchange) out() []byte { return e[fuselink.MaxMessage:] }

// exchanges are those that no request is using. The last to be used is the next.
type exchanges struct {
	mu    sync.Mutex
	spare []exchange
}

func (p *exchanges) get() (exchange, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.spare) - 1; last >= 0 {
		e := p.spare[last]
		p.spare = p.spare[:last]
		return e, nil
	}
	return unix.Mmap(-1, 0, 2*fuselink.MaxMessage, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
}

func (p *exchanges) put(e exchange) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.spare = append(p.spare, e)
}

func (p *exchanges) free() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, e := range p.spare {
		_ = unix.Munmap(e) // It fails only for what is not mapped.
	}
	p.spare = nil
}
