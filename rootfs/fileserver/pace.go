package fileserver

import (
	"runtime"
	"runtime/debug"
	"sync"
	"time"
)

const (
	// restAfter is the least time without work after which memory is given back.
	restAfter = time.Second
	// busyAfter is how much work earns a second CPU. A container's start is far less.
	busyAfter = 256
	// worthCollecting is the least garbage for which a rest runs the collector.
	worthCollecting = 256 << 10
)

// pace sizes Go's runtime to the work at hand. A server at rest has one CPU, no spare memory and no timer, and its collector
// is off, since that would run every two minutes.
type pace struct {
	release func() // drops buffers

	mu         sync.Mutex
	awake      bool
	work, seen int
	collected  uint64 // all that had been allocated at the last collection
}

// stir is called for each piece of work.
func (p *pace) stir() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.awake {
		p.awake, p.work, p.seen = true, 0, 0
		if p.collected > 0 {
			debug.SetGCPercent(100)
		}
		time.AfterFunc(restAfter, p.rest)
	}
	if p.work++; p.work == busyAfter {
		runtime.GOMAXPROCS(min(2, runtime.NumCPU()))
	}
}

func (p *pace) rest() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.work != p.seen {
		p.seen = p.work
		time.AfterFunc(restAfter, p.rest)
		return
	}
	p.awake = false
	p.release()
	runtime.GOMAXPROCS(1)
	debug.SetGCPercent(-1)
	// A collection takes time in proportion to the heap, so a large one waits for more garbage.
	var memory runtime.MemStats
	if runtime.ReadMemStats(&memory); p.collected == 0 || memory.TotalAlloc-p.collected > max(worthCollecting, memory.HeapAlloc/4) {
		p.collected = memory.TotalAlloc
		debug.FreeOSMemory()
	}
}
