//go:build e2e

// Package world is a small internet for tests: mock servers in a network namespace of their own, which record
// whatever reaches them.
package world

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"sync"

	"github.com/agentvm/agentvm/internal/host/network"
)

// The mocks' addresses. Every name resolves to the good addresses, unless Point says otherwise.
const (
	Good          = "198.51.100.10"
	GoodV6        = "2001:db8:ffff::10"
	Bad           = "198.51.100.11"
	BadV6         = "2001:db8:ffff::11"
	Resolver      = "198.51.100.53"
	OtherResolver = "198.51.100.54"
	// Liar is a resolver that gives every name the bad addresses.
	Liar    = "198.51.100.66"
	Private = "10.99.0.10"
	// LANV6 is on the caller's own link. The other IPv6 addresses are behind it, as behind a router.
	LANV6 = "2001:db8:fffe::2"
	// Node is the caller's own address on the link.
	Node = "198.51.100.1"
)

// World serves DNS on port 53, HTTP on 80 and 8080, HTTPS on 443 and an echo on 9999, at each of the addresses.
type World struct {
	// CA is the root certificate, in PEM, that signs for every name but untrusted.test.
	CA []byte
	// Mux is where a test adds more handlers.
	Mux *http.ServeMux

	netns   *network.Namespace
	closers []io.Closer

	mu       sync.Mutex
	arrivals []string
	names    map[string]string
	queries  map[string]int
	ttl      uint32
}

// Start starts the mocks, and links their network namespace to the caller's.
func Start() (w *World, err error) {
	w = &World{Mux: http.NewServeMux(), names: map[string]string{}, queries: map[string]int{}}
	if w.netns, err = network.New(); err != nil {
		return nil, err
	}
	var inside strings.Builder
	for _, address := range []string{
		Good + "/24", Bad + "/24", Resolver + "/24", OtherResolver + "/24", Liar + "/24", Private + "/24",
		GoodV6 + "/64 nodad", BadV6 + "/64 nodad", LANV6 + "/64 nodad",
	} {
		fmt.Fprintln(&inside, "address add dev eth0", address)
	}
	if output, err := exec.Command("sh", "-ec", `
		echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding >/dev/null
		echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
		printf '%s\n' "link add world type veth peer name eth0 netns $0" 'address add `+Node+`/24 dev world' \
			'address add 2001:db8:fffe::1/64 dev world nodad' 'link set world up' 'route add 10.99.0.0/24 dev world' \
			'route add 2001:db8:ffff::/64 via `+LANV6+`' | ip -batch -
		printf '%s\n' "$1" 'link set eth0 up' 'route add default via `+Node+`' 'route add default via 2001:db8:fffe::1' | nsenter --net=$0 ip -batch -`,
		w.netns.Path(), inside.String()).CombinedOutput(); err != nil {
		return nil, errors.Join(fmt.Errorf("wire the world: %w: %s", err, output), w.Close())
	}
	if err := w.netns.Do(w.listen); err != nil {
		return nil, errors.Join(err, w.Close())
	}
	return w, nil
}

// Close stops the mocks.
func (w *World) Close() error {
	for _, c := range w.closers {
		_ = c.Close()
	}
	return errors.Join(exec.Command("ip", "link", "del", "world").Run(), w.netns.Close())
}

// Note records an arrival.
func (w *World) Note(format string, args ...any) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.arrivals = append(w.arrivals, fmt.Sprintf(format, args...))
}

// Arrivals returns the requests recorded since the last call, one per line, sorted and without repeats.
func (w *World) Arrivals() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	all := w.arrivals
	w.arrivals = nil
	slices.Sort(all)
	return strings.Join(slices.Compact(all), "\n")
}

// Point makes a name resolve to one address, or to nothing if address is empty.
func (w *World) Point(name, address string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.names[name] = address
}

// SetTTL sets the TTL of later DNS answers. It is zero at first.
func (w *World) SetTTL(seconds uint32) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ttl = seconds
}

// Queries counts the DNS queries that have arrived for a name.
func (w *World) Queries(name string) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.queries[name]
}

func (w *World) listen() error {
	certificates, err := w.newCertificates()
	if err != nil {
		return err
	}
	w.addHandlers()
	w.addClosingHandlers()
	web := &http.Server{Handler: w, TLSConfig: &tls.Config{GetCertificate: certificates, NextProtos: []string{"h2", "http/1.1"}}, ErrorLog: discardLog}
	w.closers = append(w.closers, web)
	for port, serve := range map[string]func(net.Listener){
		"80":   func(l net.Listener) { _ = web.Serve(l) },
		"8080": func(l net.Listener) { _ = web.Serve(l) },
		"443":  func(l net.Listener) { _ = web.ServeTLS(l, "", "") },
		"53":   eachConn(w.answerStream),
		"9999": eachConn(func(conn net.Conn) { _, _ = io.Copy(conn, conn) }),
	} {
		listener, err := net.Listen("tcp", ":"+port)
		if err != nil {
			return err
		}
		w.closers = append(w.closers, listener)
		go serve(notingListener{listener, w})
	}
	// Each address gets a socket, so that the mock knows which address was reached and replies from it.
	for _, address := range []string{Good, GoodV6, Bad, BadV6, Private, Resolver, OtherResolver, Liar} {
		for _, port := range []string{"53", "443", "9999"} {
			conn, err := net.ListenPacket("udp", net.JoinHostPort(address, port))
			if err != nil {
				return err
			}
			w.eachPacket(conn, func(packet []byte, from net.Addr) []byte {
				if port == "53" {
					return w.answer(packet, conn.LocalAddr())
				}
				w.Note("udp %s from %s", conn.LocalAddr(), from.(*net.UDPAddr).IP)
				return packet
			})
		}
	}
	pings, err := net.ListenPacket("ip4:icmp", "0.0.0.0")
	if err == nil {
		w.eachPacket(pings, func(packet []byte, _ net.Addr) []byte {
			const echoRequest = 8
			if packet[0] == echoRequest {
				w.Note("ping")
			}
			return nil
		})
	}
	return err
}

func (w *World) eachPacket(conn net.PacketConn, answer func([]byte, net.Addr) []byte) {
	w.closers = append(w.closers, conn)
	go func() {
		for buf := make([]byte, 2000); ; {
			n, from, err := conn.ReadFrom(buf)
			if err != nil {
				return
			}
			if reply := answer(buf[:n], from); reply != nil {
				_, _ = conn.WriteTo(reply, from)
			}
		}
	}()
}

func eachConn(handle func(net.Conn)) func(net.Listener) {
	return func(listener net.Listener) {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				handle(conn)
				_ = conn.Close()
			}()
		}
	}
}

type notingListener struct {
	net.Listener
	world *World
}

func (l notingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.world.Note("tcp %s", conn.LocalAddr())
	}
	return conn, err
}
