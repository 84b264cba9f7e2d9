package vm

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentvm/agentvm/internal/sys/tail"
	"github.com/agentvm/agentvm/internal/wire"
)

// ErrSuspended is the failure of a call that is not worth a wake.
var ErrSuspended = errors.New("the VM is suspended")

// GuestError is an error that the agent has answered with. Its text is safe to show.
type GuestError string

func (e GuestError) Error() string { return string(e) }

func (m *Machine) intercept(ctx context.Context, request *ttrpc.Request, response *ttrpc.Response, _ *ttrpc.UnaryClientInfo, invoke ttrpc.Invoker) error {
	call := func(ctx context.Context) error {
		defer m.trips.begin(ctx)()
		m.control.unanswered.Add(1)
		return explainCall(ctx, invoke(ctx, request, response), response)
	}
	switch request.Method {
	case "Wait", "WaitOOM":
		return m.wait(ctx, call)
	case "Init", "Quiesce", "SyncClock": // The machine makes these calls itself, with the gate held.
	case "Stats", "SetRoom":
		done, ok := m.tryUse()
		if !ok {
			return ErrSuspended
		}
		defer done()
	default:
		use := m.use
		if isBackground(ctx) {
			use = func() (func(), error) { return m.useOnceAwake(ctx.Done()) }
		}
		done, err := use()
		if err != nil {
			return err
		}
		defer done()
		if request.Method == "Start" || request.Method == "Freeze" {
			m.awaitClock(ctx)
		}
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var extension time.Duration
	if slices.Contains([]string{"Create", "Adopt", "Init", "Quiesce", "Sync"}, request.Method) {
		extension = maxWriteBack
	}
	go func() {
		if m.TimesOut(ctx.Done(), m.callDeadline, extension) {
			cancel(fmt.Errorf("the guest did not answer %s within %s", request.Method, m.callDeadline))
		}
	}()
	defer m.run()()
	return call(ctx)
}

// maxWriteBack is the longest, on hardware, that a write-back can extend a call that waits for it.
const maxWriteBack = 10 * time.Minute

// TimesOut waits for done, and reports whether the timeout has passed first. While files are being written back, it waits for up
// to extension longer, which is a time on hardware. A Detain that is waiting ends the extension.
func (m *Machine) TimesOut(done <-chan struct{}, timeout, extension time.Duration) bool {
	progress, end := m.options.Progress, time.Now().Add(timeout+m.options.Node.Deadline(extension))
	// The first reading is taken halfway, so that a call that is answered soon needs none.
	var last uint64
	for first := true; ; first = false {
		select {
		case <-done:
			return false
		case <-time.After(timeout / 2):
		}
		var now uint64
		if progress != nil && extension > 0 && m.detaining.Load() == 0 {
			now = progress()
		}
		if !first && (now == 0 || now == last || time.Now().After(end)) {
			return true
		}
		last = now
	}
}

// explainCall keeps only the text of the guest's errors. With their codes, a guest could fake "not found" or a closed shim.
func explainCall(ctx context.Context, err error, response *ttrpc.Response) error {
	switch {
	case err != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, ttrpc.ErrClosed), errors.Is(err, net.ErrClosed), errors.Is(err, syscall.EPIPE):
		return ErrLost
	case err != nil:
		return errors.New(tail.Printable(err.Error()))
	case response.Status.GetCode() != 0:
		return GuestError(tail.Printable(status.FromProto(response.Status).Message()))
	}
	return nil
}

// wait repeats a long call after each snapshot, which resets the connection, until the call is answered.
func (m *Machine) wait(ctx context.Context, call func(context.Context) error) error {
	for {
		s, err := m.control.await()
		if err != nil {
			return ErrLost
		}
		inSession, cancel := context.WithCancel(ctx)
		stop := context.AfterFunc(s.life, cancel)
		err = call(inSession)
		stop()
		cancel()
		if err == nil {
			m.WakeSoon() // The answer may have come while the VM was being saved, with the process's output still in the guest.
		}
		if err == nil || s.life.Err() == nil || ctx.Err() != nil {
			return err
		}
	}
}

// rehearse fails only if the guest does not answer. A cached boot works without the rehearsal, only more slowly.
func (m *Machine) rehearse(ctx context.Context) error {
	_, err := m.Agent.Rehearse(ctx, &emptypb.Empty{})
	if err != nil && err != ErrLost && ctx.Err() == nil {
		log.G(ctx).WithError(err).Warn("the guest's rehearsal failed, so containers start more slowly")
		return nil
	}
	return err
}

func (m *Machine) initialize(ctx context.Context, purpose wire.Purpose, filter *wire.Filter) error {
	entropy := make([]byte, 64)
	_, _ = rand.Read(entropy) // It never fails.
	_, err := m.Agent.Init(ctx, &wire.InitRequest{UnixNanos: time.Now().UnixNano(), Entropy: entropy, Purpose: purpose, Filter: filter})
	return err
}

// Activity returns a count that rises with each call and with each stream's traffic. The host's own polling is left out of it,
// and polling is the time that the guest has spent answering that.
func (m *Machine) Activity() (uses uint64, polling time.Duration) {
	return m.uses.Load(), time.Duration(m.statsTime.Load())
}
