package egress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/containerd/log"
	"google.golang.org/protobuf/proto"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/sys/redirect"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/wire"
)

const (
	// settleTime lets a client finish with a link before the namespace is read.
	settleTime = 20 * time.Millisecond
	// forwardGrace is how long a silent server keeps a connection whose client has ended. containerd waits a second.
	forwardGrace = 5 * time.Second
	// maxForwards bounds the forwarded connections, each of which holds a stream's buffers. Further connections are refused.
	maxForwards = 128
)

// Connect routes the namespace to the guest, calls configure with the guest's addresses and routes, and from then on follows
// the namespace's changes.
func (l *Link) Connect(machine *vm.Machine, configure func(*wire.Network) error) (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return vm.ErrLost
	}
	if l.watcher == nil {
		l.machine = machine
		if l.watcher, err = l.host.Network.Watch(); err != nil {
			return err
		}
		go l.followNetwork(l.watcher)
	}
	if l.inPod && l.loopback == nil {
		if l.loopback, err = l.host.Network.CatchLoopback(); err != nil {
			return err
		}
		go l.forwardPorts(l.loopback)
	}
	if l.guest, err = l.route(); err != nil {
		return err
	}
	return configure(l.guest)
}

// route updates the host's routes and egress rules, and returns what the guest must be told.
func (l *Link) route() (*wire.Network, error) {
	guest, err := l.host.Network.Connect(func(own []netip.Prefix) error {
		// Docker writes its file when it attaches a network. A file that the user has bound is not read again, because
		// the guest may be able to write it.
		if ocispec.IsDockers(l.resolvConf, l.options.Identity.Sandbox) {
			if err := l.RereadResolvers(); err != nil {
				return err
			}
		}
		return l.Guard(own)
	})
	if slices.Contains(l.Resolvers(), network.DockerResolver) {
		network.RouteToDockerResolver(guest)
	}
	return guest, err
}

func (l *Link) followNetwork(watcher *network.Watcher) {
	for watcher.Wait() {
		time.Sleep(l.options.Node.Deadline(settleTime))
		l.CatchUp()
	}
}

// CatchUp gives the guest whatever has changed in the namespace, such as a network that Docker has connected.
func (l *Link) CatchUp() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || l.watcher == nil || !l.watcher.Take() {
		return
	}
	guest, err := l.route()
	if err != nil && !l.watcher.Pending() { // With a change pending, a link may have vanished halfway, and it is read again.
		l.host.Fail(fmt.Errorf("a change of network could not be put behind the egress rules: %w", err))
	}
	if err != nil || proto.Equal(guest, l.guest) {
		return
	}
	if _, err := l.machine.Agent.Configure(l.options.Life, &wire.ConfigureRequest{Network: guest}); err == nil {
		l.guest = guest
	} else if l.options.Life.Err() == nil {
		log.L.WithError(err).Warn("the guest did not follow a change of network")
	}
}

// forwardPorts joins each connection that was made to the namespace's loopback to the same port on the guest's.
func (l *Link) forwardPorts(listener *net.TCPListener) {
	for slots := make(chan struct{}, maxForwards); ; {
		conn, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(time.Second) // It is out of descriptors.
			continue
		}
		select {
		case slots <- struct{}{}:
			go func() {
				l.forward(conn)
				<-slots
			}()
		default:
			l.refuseForward(conn)
		}
	}
}

func (l *Link) refuseForward(conn *net.TCPConn) {
	to, _ := redirect.Destination(conn) // The record can do without it.
	l.Record(audit.Record{
		Event: audit.Connect, Target: to.String(), Address: to.Addr(), Protocol: "tcp", Verdict: audit.Deny,
		Rule: "built in: too many forwarded connections", Detail: "port-forward",
	})
	_, _ = conn.SetLinger(0), conn.Close() // The client may have gone already.
}

func (l *Link) forward(conn *net.TCPConn) {
	s, channel := l.machine.NewStream()
	abort := func() { _ = s.Close() } // It never fails.
	defer context.AfterFunc(l.options.Life, abort)()
	to, err := redirect.Destination(conn)
	if err == nil {
		_, err = l.machine.Agent.Forward(l.options.Life, &wire.ForwardRequest{Channel: channel, Port: uint32(to.Port())})
	}
	if err != nil {
		abort()
	}
	s.Splice(conn, l.options.Node.Deadline(forwardGrace))
}
