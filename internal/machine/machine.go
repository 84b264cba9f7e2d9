// Package machine starts a VM, from a template where it can, and is the host's connection to the agent in it.
package machine

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentvm/agentvm/internal/tail"
	"github.com/agentvm/agentvm/internal/vmm"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/internal/wire/stream"
)

// callDeadline is the time limit, on hardware, of every call that does not wait for an event.
const callDeadline = 30 * time.Second

// ErrLost is the failure of any call once the agent cannot be reached. Machine.Why has the cause.
var ErrLost = errors.New("the connection to the guest is lost")

// Machine is a running VM with a connected agent.
type Machine struct {
	// Agent's calls have a deadline, apart from Wait and WaitOOM, and its errors are safe to show.
	Agent wire.AgentService
	// Warm is true if the VM came from a template that existed before.
	Warm bool

	vm           vmm.VM
	control      *controlConn
	client       *ttrpc.Client
	lost         chan struct{}
	callDeadline time.Duration
	channels     atomic.Uint32

	mu      sync.Mutex
	halted  bool
	holds   int
	stopped bool // whether the VMM has been sent SIGSTOP
}

func (m *Machine) connect(ctx context.Context) error {
	conn, err := m.Dial(ctx, wire.ControlChannel)
	if err != nil {
		return err
	}
	m.lost = make(chan struct{})
	m.control = &controlConn{Conn: conn, patience: m.callDeadline}
	m.client = ttrpc.NewClient(m.control,
		ttrpc.WithUnaryClientInterceptor(m.intercept), ttrpc.WithOnClose(func() { close(m.lost) }))
	m.Agent = wire.NewAgentClient(m.client)
	return nil
}

func (m *Machine) disconnect() {
	_ = m.client.Close() // Nothing is buffered.
}

func (m *Machine) intercept(ctx context.Context, request *ttrpc.Request, response *ttrpc.Response, _ *ttrpc.UnaryClientInfo, invoke ttrpc.Invoker) error {
	if request.Method != "Wait" && request.Method != "WaitOOM" {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, m.callDeadline, fmt.Errorf("the guest did not answer %s within %s", request.Method, m.callDeadline))
		defer cancel()
		defer m.hold()()
	}
	m.control.owed.Add(1)
	// The guest's errors keep only their text, or it could pass for containerd's "not found" or a closed shim.
	switch err := invoke(ctx, request, response); {
	case err != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, ttrpc.ErrClosed), errors.Is(err, net.ErrClosed), errors.Is(err, syscall.EPIPE):
		return ErrLost
	case err != nil:
		return errors.New(tail.Printable(err.Error()))
	case response.Status.GetCode() != 0:
		return errors.New(tail.Printable(status.FromProto(response.Status).Message()))
	}
	return nil
}

func (m *Machine) ping(ctx context.Context) error {
	_, err := m.Agent.Ping(ctx, &emptypb.Empty{})
	return err
}

func (m *Machine) initialize(ctx context.Context) error {
	entropy := make([]byte, 64)
	_, _ = rand.Read(entropy) // It never fails.
	_, err := m.Agent.Init(ctx, &wire.InitRequest{UnixNanos: time.Now().UnixNano(), Entropy: entropy})
	return err
}

// Dial returns a connection for a channel.
func (m *Machine) Dial(ctx context.Context, channel uint32) (*net.UnixConn, error) {
	ctx, cancel := context.WithTimeout(ctx, m.callDeadline)
	defer cancel()
	conn, err := m.vm.Dial(ctx)
	if err != nil {
		return nil, err
	}
	if err := wire.WriteChannel(conn, channel); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// NewStream returns a stream and its channel at once, and connects it in the background, beside the call that
// names it. If the guest does not take the connection, the stream is closed.
func (m *Machine) NewStream() (*stream.Stream, uint32) {
	s, channel := stream.New(), wire.FirstStdioChannel+m.channels.Add(1)-1
	go func() {
		defer m.hold()()
		if conn, err := m.Dial(context.Background(), channel); err != nil {
			_ = s.Close()
		} else {
			s.Attach(conn)
		}
	}()
	return s, channel
}

// Halt stops or continues the VMM, which a guest cannot ignore. A halted VM still runs for the length of a call.
// Firecracker's own pause is not used, because in 1.16.1 its resume breaks vsock.
func (m *Machine) Halt(halted bool) {
	m.schedule(func() { m.halted = halted })
}

// Release lets the VM run from now on, whatever Halt is told, so that it can finish dying.
func (m *Machine) Release() { m.hold() }

func (m *Machine) hold() (release func()) {
	m.schedule(func() { m.holds++ })
	return func() { m.schedule(func() { m.holds-- }) }
}

func (m *Machine) schedule(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
	if stop := m.halted && m.holds == 0; stop != m.stopped {
		m.stopped = stop
		sig := syscall.SIGCONT
		if stop {
			sig = syscall.SIGSTOP
		}
		_ = m.vm.Process().Signal(sig) // Root can always signal its own child.
	}
}

// PID is the VMM's process ID.
func (m *Machine) PID() int { return m.vm.Process().PID() }

// Lost is closed when the agent can no longer be reached.
func (m *Machine) Lost() <-chan struct{} { return m.lost }

// Why explains a lost machine.
func (m *Machine) Why() error {
	// A dying VMM closes its sockets before it can be waited for.
	select {
	case <-m.vm.Process().Done():
		return m.vm.Process().Err()
	case <-time.After(m.callDeadline / 15):
		return errors.New("the guest's agent broke its connection")
	}
}

// Close kills the VM, and waits until it is gone.
func (m *Machine) Close() {
	m.vm.Process().Kill()
	m.disconnect()
}
