package tenant

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/filelock"
)

// A token's creates run in parallel, in any number of processes. Until its sandbox is listed, each create holds a claim on the
// quota: a locked file named TOKEN.claim-v1.RANDOM.BYTES. If the process dies, the lock is released and the claim stops counting.
const claimInfix = ".claim-v1."

type load struct {
	sandboxes int
	memory    int64
}

func (g *Gate) lockDir() string { return filepath.Join(g.node.RunDir, "api-locks") }

// queueForLock takes a lock that may be contended. Callers first queue inside the process, because each wait for a file lock
// occupies a thread.
func (a *Account) queueForLock(ctx context.Context, queue *semaphore.Weighted, name string) (unlock func(), err error) {
	if queue.Acquire(ctx, 1) != nil {
		return nil, context.Cause(ctx)
	}
	release, err := a.lock(context.WithoutCancel(ctx), name)
	if err != nil {
		queue.Release(1)
		return nil, err
	}
	return func() {
		release()
		queue.Release(1)
	}, nil
}

// lock takes one of the token's locks, which all processes share.
func (a *Account) lock(ctx context.Context, name string) (unlock func(), err error) {
	if err := errors.Join(os.MkdirAll(a.Gate.node.RunDir, 0o711), os.MkdirAll(a.Gate.lockDir(), 0o700)); err != nil {
		return nil, err
	}
	path := filepath.Join(a.Gate.lockDir(), a.Token+"."+name)
	release, err := filelock.Lock(ctx, path)
	if err != nil {
		return nil, err
	}
	return func() {
		_ = os.Remove(path) // A leftover file is reused.
		release()
	}, nil
}

// reserve claims room for one more sandbox.
func (a *Account) reserve(ctx context.Context, memory int64) (release func(), err error) {
	unlock, err := a.queueForLock(ctx, a.reserving, "quota")
	if err != nil {
		return nil, err
	}
	defer unlock()
	for {
		// Read the claims first, so that a create that finishes meanwhile counts twice rather than not at all.
		claimed, err := a.claims()
		if err != nil {
			return nil, err
		}
		used, err := a.used(ctx)
		if err == nil {
			err = a.fits(load{used.sandboxes + 1, used.memory + memory})
		}
		if err != nil {
			return nil, err
		}
		if a.fits(load{used.sandboxes + claimed.sandboxes + 1, used.memory + claimed.memory + memory}) == nil {
			return a.lock(ctx, claimInfix[1:]+rand.Text()+"."+strconv.FormatInt(memory, 10))
		}
		// Whether there is room depends on creates that are still in progress.
		select {
		case <-time.After(50 * time.Millisecond):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (a *Account) fits(l load) error {
	switch {
	case l.sandboxes > a.grant.Sandboxes:
		return fmt.Errorf("%w: this token may have %d sandboxes; delete one first", backend.ErrQuota, a.grant.Sandboxes)
	case l.memory > int64(a.grant.Memory):
		return fmt.Errorf("%w: this token's sandboxes may have %s of memory together, and with this one would have %s",
			backend.ErrQuota, a.grant.Memory, settings.Size(l.memory))
	}
	return nil
}

func (a *Account) used(ctx context.Context) (l load, err error) {
	all, err := a.List(ctx)
	for _, box := range all {
		if box.Status != backend.Expired {
			l = load{l.sandboxes + 1, l.memory + box.Memory}
		}
	}
	return l, err
}

func (a *Account) claims() (l load, err error) {
	entries, err := os.ReadDir(a.Gate.lockDir())
	if err != nil {
		return l, err
	}
	for _, entry := range entries {
		rest, ok := strings.CutPrefix(entry.Name(), a.Token+claimInfix)
		if !ok {
			continue
		}
		path := filepath.Join(a.Gate.lockDir(), entry.Name())
		unlock, err := filelock.Try(path)
		if err == nil {
			_ = os.Remove(path) // The next reader tries again.
			unlock()
			continue
		}
		_, bytes, _ := strings.Cut(rest, ".")
		memory, parseErr := strconv.ParseInt(bytes, 10, 64)
		if parseErr != nil || !errors.Is(err, syscall.EWOULDBLOCK) {
			return l, errors.Join(err, parseErr)
		}
		l = load{l.sandboxes + 1, l.memory + memory}
	}
	return l, nil
}
