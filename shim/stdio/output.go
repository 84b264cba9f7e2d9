package stdio

import (
	"context"
	"io"
	"math"
	"os"
	"sync"
)

// output copies a stream to the client, and knows how far it has got. Its methods accept a nil receiver.
type output struct {
	to *os.File

	mu        sync.Mutex
	changed   sync.Cond
	copying   bool
	copied    uint64
	lastWords string
}

func newOutput(to *os.File) *output {
	o := &output{to: to}
	o.changed.L = &o.mu
	return o
}

func (o *output) update(change func()) {
	o.mu.Lock()
	defer o.mu.Unlock()
	change()
	o.changed.Broadcast()
}

func (o *output) start(from io.Reader) {
	o.update(func() { o.copying = true })
	go func() {
		_, _ = io.Copy(o, from) // The end of the stream and its loss are the same to the client.
		var words string
		o.update(func() { words = o.lastWords })
		_, _ = o.to.WriteString(words)
		o.close()
		o.update(func() { o.copying = false })
	}()
}

// Write drops what the client can no longer take, such as a logger that has died, so that the process goes on.
func (o *output) Write(p []byte) (int, error) {
	_, _ = o.to.Write(p)
	o.update(func() { o.copied += uint64(len(p)) })
	return len(p), nil
}

// await returns when count bytes have been copied, or no more will be, or ctx ends.
func (o *output) await(ctx context.Context, count uint64) {
	if o == nil {
		return
	}
	defer context.AfterFunc(ctx, func() { o.update(func() {}) })()
	o.mu.Lock()
	defer o.mu.Unlock()
	for o.copying && o.copied < count && ctx.Err() == nil {
		o.changed.Wait()
	}
}

func (o *output) setLastWords(words string) {
	if o != nil {
		o.update(func() { o.lastWords = words })
	}
}

func (o *output) finish(ctx context.Context) {
	o.await(ctx, math.MaxUint64)
	o.close()
}

func (o *output) close() {
	if o != nil {
		_ = o.to.Close() // It may be closed already.
	}
}
