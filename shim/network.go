package shim

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/containerd/log"
	"google.golang.org/protobuf/proto"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/sys/redirect"
	"github.com/agentvm/agentvm/internal/wire"
)

const (
	// settleTime lets a client finish with a link before the namespace is read.
	settleTime = 20 * time.Millisecond
	// forwardGrace is how long a silent server keeps a connection whose client has ended. containerd waits a second.
	forwardGrace = 5 * time.Second
	// maxForwards bounds the forwarded connections, each of which holds a stream's buffers. Further ones are refused.
	maxForwards = 128
)

// link is the state of the guest's network.
type link struct {
	mu       sync.Mutex
	closed   bool
	watcher  *network.Watcher
	loopback *net.TCPListener
	guest    *wire.Network // as the guest has it
	// hasHosts is set once the warden has been given the hosts. It is under the pod's members, not mu.
	hasHosts bool
}

func (l *link) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed = true; l.watcher != nil {
		l.watcher.Close()
	}
	if l.loopback != nil {
		_ = l.loopback.Close() // It may be closed already.
	}
}

// connect routes the namespace to the guest, hands configure what the guest must hold, and then follows its changes.
func (p *pod) connect(configure func(*wire.Network) error) (err error) {
	l := &p.link
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return p.sandbox.Why()
	}
	if l.watcher == nil {
		if l.watcher, err = p.sandbox.Network.Watch(); err != nil {
			return err
		}
		go p.followNetwork(l.watcher)
	}
	if p.kubernetes && l.loopback == nil {
		if l.loopback, err = p.sandbox.Network.CatchLoopback(); err != nil {
			return err
		}
		go p.forwardPorts(l.loopback)
	}
	if l.guest, err = p.route(); err != nil {
		return err
	}
	return configure(l.guest)
}

// route brings the host's side up to date, behind the egress rules.
func (p *pod) route() (*wire.Network, error) {
	guest, err := p.sandbox.Network.Connect(func(own []netip.Prefix) error {
		// Docker writes its file when it attaches a network. One that the user has bound may be the guest's to write.
		if ocispec.IsDockers(p.resolvConf, p.record.ID) {
			if err := p.egress.RereadResolvers(); err != nil {
				return err
			}
		}
		return p.egress.Guard(own)
	})
	if slices.Contains(p.egress.Resolvers(), network.DockerResolver) {
		network.RouteToDockerResolver(guest)
	}
	return guest, err
}

func (p *pod) followNetwork(watcher *network.Watcher) {
	for watcher.Wait() {
		time.Sleep(p.node.Deadline(settleTime))
		p.catchUp()
	}
}

// catchUp gives the guest whatever has changed in the namespace, such as a network that Docker has connected.
func (p *pod) catchUp() {
	l := &p.link
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || l.watcher == nil || !l.watcher.Take() {
		return
	}
	guest, err := p.route()
	if err != nil && !l.watcher.Pending() { // Otherwise the link may have gone in the middle, and it is read again.
		p.sandbox.Kill(fmt.Errorf("a change of network could not be put behind the egress rules: %w", err))
	}
	if err != nil || proto.Equal(guest, l.guest) {
		return
	}
	if _, err := p.agent.Configure(p.life, &wire.ConfigureRequest{Network: guest}); err == nil {
		l.guest = guest
	} else if p.life.Err() == nil {
		log.L.WithError(err).Warn("the guest did not follow a change of network")
	}
}

// forwardPorts joins each connection that was made to the namespace's loopback to the same port on the guest's.
func (p *pod) forwardPorts(listener *net.TCPListener) {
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
				p.forward(conn)
				<-slots
			}()
		default:
			p.refuseForward(conn)
		}
	}
}

func (p *pod) refuseForward(conn *net.TCPConn) {
	to, _ := redirect.Destination(conn) // The record can do without it.
	p.egress.Record(audit.Record{
		Event: audit.Connect, Target: to.String(), Address: to.Addr(), Protocol: "tcp", Verdict: audit.Deny,
		Rule: "built in: too many forwarded connections", Detail: "port-forward",
	})
	_, _ = conn.SetLinger(0), conn.Close() // The client may have gone already.
}

func (p *pod) forward(conn *net.TCPConn) {
	s, channel := p.sandbox.Machine.NewStream()
	abort := func() { _ = s.Close() } // It never fails.
	defer context.AfterFunc(p.life, abort)()
	to, err := redirect.Destination(conn)
	if err == nil {
		_, err = p.agent.Forward(p.life, &wire.ForwardRequest{Channel: channel, Port: uint32(to.Port())})
	}
	if err != nil {
		abort()
	}
	s.Splice(conn, p.node.Deadline(forwardGrace))
}
