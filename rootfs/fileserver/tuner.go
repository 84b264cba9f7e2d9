package fileserver

import (
	"runtime"
	"runtime/debug"
	"sync"
	"time"
)

const (
	// idleAfter is how long the server must be without work before it returns memory to the host.
	idleAfter = time.Second
	// busyAfter is how many requests and events earn a second CPU. Starting a container takes far fewer.
	busyAfter = 256
	// worthCollecting is the least garbage for which an idle server runs the collector.
	worthCollecting = 256 << 10
)

// runtimeTuner sizes Go's runtime to the load. An idle server uses one CPU, and has no spare memory and no timer. Its garbage
// collector is off, because it would otherwise run every two minutes.
type runtimeTuner struct {
	mu         sync.Mutex // guards the fields below
	releases   []func()   // each drops some buffers
	awake      bool
	work, seen int
	collected  uint64 // the total bytes allocated as of the last collection
}

// whenIdle registers a function to call each time the server becomes idle.
func (t *runtimeTuner) whenIdle(release func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.releases = append(t.releases, release)
}

// noteWork is called for each request, event and control message.
func (t *runtimeTuner) noteWork() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.awake {
		t.awake, t.work, t.seen = true, 0, 0
		if t.collected > 0 {
			debug.SetGCPercent(100)
		}
		time.AfterFunc(idleAfter, t.checkIdle)
	}
	t.work++
	if t.work == busyAfter {
		runtime.GOMAXPROCS(min(2, runtime.NumCPU()))
	}
}

func (t *runtimeTuner) checkIdle() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.work != t.seen {
		t.seen = t.work
		time.AfterFunc(idleAfter, t.checkIdle)
		return
	}
	t.awake = false
	for _, release := range t.releases {
		release()
	}
	runtime.GOMAXPROCS(1)
	debug.SetGCPercent(-1)
	// A collection takes time in proportion to the heap, so a large heap waits for more garbage.
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	if t.collected == 0 || memory.TotalAlloc-t.collected > max(worthCollecting, memory.HeapAlloc/4) {
		t.collected = memory.TotalAlloc
		debug.FreeOSMemory()
	}
}
