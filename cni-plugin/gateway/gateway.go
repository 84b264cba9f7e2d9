// Package gateway is a sandbox's DNS server and transparent proxy, which puts real credentials into requests.
//
// It parses whatever the guest sends, so it runs without privilege and asks the shim for each secret.
// docs/egress.md has the design.
package gateway

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/netip"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/sys/redirect"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

// softMemoryLimit is half of what the sandbox's cgroup allows for the gateway.
const softMemoryLimit = 48 << 20

type gateway struct {
	report func(audit.Record)
	fetch  func(ctx context.Context, id string) (protocol.Secret, error)
	// connect and connectResolver dial the network. Tests replace them.
	connect         func(ctx context.Context, network, address string) (net.Conn, error)
	connectResolver func(ctx context.Context, network string, resolver netip.Addr) (net.Conn, error)
	systemRoots     *x509.CertPool

	config    atomic.Pointer[config]
	authority atomic.Pointer[authority]
	secrets   secretMemory
	fetches   singleflight.Group
	dials     atomic.Int64 // connection attempts in progress
	queries   atomic.Int64 // DNS queries that wait for a resolver

	mu       sync.Mutex // guards the three fields below
	open     map[*upstream]bool
	answered map[netip.Addr]bool // recent answers for allowed names
	finished bool

	// reporting is held for reading while a lookup is reported, and for writing while config is replaced. The enforcer forgets
	// stale answers when Configure returns, so no answer from an older config may reach it later.
	reporting sync.RWMutex

	closing sync.WaitGroup // counts the entries of open
}

type config struct {
	protocol.Config
	roots *x509.CertPool
	cache *cache
}

// addressSource is how a config finds the addresses of a name.
type addressSource struct {
	host         string // the name after any rewrite
	podsResolver bool   // whether a resolver that a pod chose may answer
}

func (c *config) sourceOf(name string) addressSource {
	return addressSource{c.Stack.Rewrite(name), c.PodsResolvers}
}

// trusts reports whether an address that an earlier config found for a name still stands for that name.
func (c *config) trusts(name string, source addressSource) bool {
	return source.host == c.Stack.Rewrite(name) && (c.PodsResolvers || !source.podsResolver)
}

func newGateway(systemRoots *x509.CertPool) *gateway {
	return &gateway{
		connect: serverDialer.DialContext, connectResolver: dialResolver, systemRoots: systemRoots,
		open: map[*upstream]bool{}, answered: map[netip.Addr]bool{},
	}
}

// Run confines this process, and serves until the shim has gone.
func Run(uid int, root string, decrypts bool) error {
	log.SetOutput(io.Discard) // net/http logs what peers send, which may hold a secret.
	debug.SetMemoryLimit(softMemoryLimit)
	roots := x509.NewCertPool()
	if decrypts {
		// If the host has no roots, the policy's roots still apply.
		if system, err := x509.SystemCertPool(); err == nil {
			roots = system
		}
	}
	fromEnforcer, fromErr := net.FileConn(os.NewFile(protocol.FromEnforcerFD, "enforcer"))
	toEnforcer, toErr := net.FileConn(os.NewFile(protocol.ToEnforcerFD, "enforcer"))
	proxy, proxyErr := net.FileListener(os.NewFile(protocol.ProxyFD, "proxy"))
	dnsStream, streamErr := net.FileListener(os.NewFile(protocol.DNSStreamFD, "dns"))
	dnsPacket, packetErr := net.FilePacketConn(os.NewFile(protocol.DNSPacketFD, "dns"))
	if err := errors.Join(fromErr, toErr, proxyErr, streamErr, packetErr); err != nil {
		return err
	}
	if err := confine(uid, root); err != nil {
		return fmt.Errorf("confine the process: %w", err)
	}

	g, enforcer := newGateway(roots), rpc.NewClient(toEnforcer)
	g.report = func(r audit.Record) {
		if _, err := protocol.Report.Call(context.Background(), enforcer, r); errors.Is(err, rpc.ErrClosed) {
			_ = fromEnforcer.Close() // This ends the process, which must not pass traffic that it cannot record.
		}
	}
	g.fetch = func(ctx context.Context, id string) (protocol.Secret, error) {
		return protocol.Fetch.Call(ctx, enforcer, id)
	}
	serve := sync.OnceFunc(func() {
		go g.accept(proxy, maxSessions, g.proxy)
		go g.accept(dnsStream, maxLookups, g.serveDNSStream)
		go g.serveDNSPackets(dnsPacket.(*net.UDPConn))
	})
	handlers := rpc.Handlers{}
	protocol.Trust.Handle(handlers, g.trust)
	protocol.ExportAuthority.Handle(handlers, g.exportAuthority)
	protocol.ImportAuthority.Handle(handlers, g.importAuthority)
	protocol.Recheck.Handle(handlers, g.recheck)
	protocol.Configure.Handle(handlers, func(c protocol.Config) (rpc.Nothing, error) {
		g.configure(c)
		serve()
		return rpc.Nothing{}, nil
	})
	protocol.Finish.Handle(handlers, func(rpc.Nothing) (rpc.Nothing, error) {
		g.finish()
		return rpc.Nothing{}, nil
	})
	rpc.ServeConn(fromEnforcer, handlers)
	return nil
}

func (g *gateway) configure(c protocol.Config) {
	roots := g.systemRoots.Clone()
	roots.AppendCertsFromPEM(c.Roots)
	next := &config{c, roots, newCache()}
	// Other resolvers, or the same on another network, may answer differently.
	if old := g.config.Load(); old != nil && slices.Equal(old.Stack.Place.Resolvers, c.Stack.Place.Resolvers) && slices.Equal(old.Addresses, c.Addresses) {
		next.cache = old.cache
	}
	g.reporting.Lock()
	g.config.Store(next)
	g.reporting.Unlock()
	g.cutDenied()
}

// deadline scales a timeout by the node's deadline factor.
func (g *gateway) deadline(d time.Duration) time.Duration {
	return d * time.Duration(g.config.Load().DeadlineFactor)
}

// isGuest tells the guest from a neighbour that has found the namespace's link-local address.
func (g *gateway) isGuest(peer netip.AddrPort) bool {
	return slices.Contains(g.config.Load().Addresses, peer.Addr().Unmap())
}

// accept runs handle for each connection from the guest, and then closes it. It refuses connections beyond the limit.
func (g *gateway) accept(listener net.Listener, limit int, handle func(*net.TCPConn)) {
	for slots := make(chan struct{}, limit); ; {
		accepted, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(100 * time.Millisecond) // The process is out of descriptors until a connection ends.
			continue
		}
		conn := accepted.(*net.TCPConn)
		if !g.isGuest(conn.RemoteAddr().(*net.TCPAddr).AddrPort()) {
			_ = conn.Close()
			continue
		}
		select {
		case slots <- struct{}{}:
			go func() {
				handle(conn)
				<-slots
				_ = conn.Close()
			}()
		default:
			destination, _ := redirect.Destination(conn) // The denial is recorded even without a destination.
			s := session{g, conn, destination}
			s.refuse(protocolOther, s.deny("", policy.Decision{Rule: ruleTooMany}))
		}
	}
}
