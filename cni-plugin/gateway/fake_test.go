package gateway

import (
	"context"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
)

// memoryConn is an end of a TCP connection in memory, which lets synctest's clock run.
type memoryConn struct {
	net.Conn // for reading
	out      net.Conn
}

func memoryPair() (a, b *memoryConn) {
	oneWay := func() (in, out net.Conn) {
		in, toReader := net.Pipe()
		fromWriter, out := net.Pipe()
		buffer := make(chan []byte, 1000)
		go func() {
			defer close(buffer)
			for {
				chunk := make([]byte, 4096)
				n, err := fromWriter.Read(chunk)
				if err != nil {
					return
				}
				buffer <- chunk[:n]
			}
		}()
		go func() {
			for chunk := range buffer {
				if _, err := toReader.Write(chunk); err != nil {
					_ = fromWriter.Close()
				}
			}
			_ = toReader.Close()
		}()
		return in, out
	}
	a, b = &memoryConn{}, &memoryConn{}
	a.Conn, b.out = oneWay()
	b.Conn, a.out = oneWay()
	return a, b
}

func (c *memoryConn) Write(p []byte) (int, error)                { return c.out.Write(p) }
func (c *memoryConn) CloseWrite() error                          { return c.out.Close() }
func (c *memoryConn) Close() error                               { return errors.Join(c.out.Close(), c.Conn.Close()) }
func (*memoryConn) SetLinger(int) error                          { return nil }
func (*memoryConn) SetKeepAliveConfig(net.KeepAliveConfig) error { return nil }
func (*memoryConn) SyscallConn() (syscall.RawConn, error)        { return nil, io.ErrNoProgress }

var (
	serverAddress = netip.MustParseAddr("198.51.100.10")
	guestAddress  = netip.MustParseAddr("192.0.2.2")
)

// fakeGateway has no network. Its policy allows the names below test, and decrypts api.test.
type fakeGateway struct {
	*gateway
	recordsMu sync.Mutex
	records   []audit.Record
}

func newFakeGateway(roots *x509.CertPool, place policy.Place) *fakeGateway {
	g := &fakeGateway{gateway: newGateway(roots)}
	g.report = func(r audit.Record) {
		g.recordsMu.Lock()
		defer g.recordsMu.Unlock()
		g.records = append(g.records, r)
	}
	g.fetch = func(context.Context, string) (protocol.Secret, error) { return protocol.Secret{Value: secret}, nil }
	g.authority.Store(must(newAuthority()))
	g.configure(protocol.Config{
		DeadlineFactor: 1, Placeholders: map[string]string{"TOKEN": placeholder}, Addresses: []netip.Addr{guestAddress},
		Stack: policy.Stack{Place: place, Layers: []*policy.Policy{must(policy.Parse("p", []byte(`version: 1
allow: ["*.test"]
credentials: [{env: TOKEN, file: /unread, hosts: [api.test]}]`)))}},
	})
	return g
}

func (g *fakeGateway) count(rule string) (n int) {
	g.recordsMu.Lock()
	defer g.recordsMu.Unlock()
	for _, r := range g.records {
		if r.Rule == rule {
			n++
		}
	}
	return n
}

// took returns how long something takes on the fake clock.
func took(do func()) time.Duration {
	began := time.Now()
	do()
	return time.Since(began)
}
