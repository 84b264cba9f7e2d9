package gateway

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"

	"github.com/agentvm/agentvm/internal/policy"
)

const (
	okResponse = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
	longWait   = 3 * time.Hour
)

// peer is the guest's or the server's end, above any TLS.
type peer struct {
	net.Conn
	*bufio.Reader
}

func newPeer(conn net.Conn) peer          { return peer{conn, bufio.NewReader(conn)} }
func (p peer) Read(b []byte) (int, error) { return p.Reader.Read(b) }
func (p peer) say(text string)            { _, _ = io.WriteString(p.Conn, text) }
func (p peer) closeWrite()                { _ = p.Conn.(interface{ CloseWrite() error }).CloseWrite() }

func (p peer) rest() string {
	all, _ := io.ReadAll(p)
	return string(all)
}

func (p peer) hearsRequest() bool {
	r, err := http.ReadRequest(p.Reader)
	if err == nil {
		_, err = io.Copy(io.Discard, r.Body)
	}
	return err == nil
}

func (p peer) response() string {
	r, err := http.ReadResponse(p.Reader, nil)
	if err != nil {
		return err.Error()
	}
	defer r.Body.Close() //nolint:errcheck // It is only read.
	body, err := io.ReadAll(r.Body)
	return fmt.Sprint(r.StatusCode, " ", string(body), " close=", r.Close, " ", err)
}

const wantOK = "200 ok close=false <nil>"

// way is one of the gateway's ways to carry a connection.
type way struct {
	name, host string
	port       uint16
}

var (
	plain     = way{"plain", "ok.test", 80}
	spliced   = way{"spliced", "ok.test", 443}
	decrypted = way{"decrypted", "api.test", 443}
)

func (w way) request() string { return "GET / HTTP/1.1\r\nHost: " + w.host + "\r\n\r\n" }

// connect runs a session on a fake clock. serve gets each connection that reaches the server, and the session must
// have ended once use has returned and the guest's end is closed.
func (w way) connect(t *testing.T, protocol string, serve func(peer), use func(guest peer, ended <-chan struct{})) {
	log.SetOutput(io.Discard)
	issuer, roots := must(newAuthority()), x509.NewCertPool()
	roots.AddCert(issuer.certificate)
	g := newFakeGateway(roots, policy.Place{Hosts: policy.ParseHosts(serverAddress.String() + " ok.test api.test")})
	g.connect = func(context.Context, string, string) (net.Conn, error) {
		near, far := memoryPair()
		var conn net.Conn = far
		if w.port == 443 {
			conn = tls.Server(far, &tls.Config{Certificates: []tls.Certificate{*must(issuer.issue(w.host))}, NextProtos: []string{"h2", "http/1.1"}})
		}
		go func() {
			serve(newPeer(conn))
			_ = conn.Close()
		}()
		return near, nil
	}
	near, far := memoryPair()
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		(&session{g.gateway, far, netip.AddrPortFrom(serverAddress, w.port)}).serve()
		_ = far.Close()
	}()
	var conn net.Conn = near
	if w.port == 443 {
		conn = tls.Client(near, &tls.Config{ServerName: w.host, InsecureSkipVerify: true, NextProtos: []string{protocol}})
	}
	_ = conn.SetReadDeadline(time.Now().Add(10 * longWait))
	use(newPeer(conn), ended)
	_ = conn.Close()
	time.Sleep(time.Minute)
	if !isClosed(ended) || len(g.allOpen()) > 0 {
		t.Errorf("the session has ended: %t, and has %d connections to the server", isClosed(ended), len(g.allOpen()))
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func eachWay(t *testing.T, ways []way, test func(*testing.T, way)) {
	for _, w := range ways {
		t.Run(w.name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, w) }) })
	}
}

var allWays = []way{plain, spliced, decrypted}

func expect(t *testing.T, what string, got, want any) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

func TestServersCloseOfAnIdleConnectionIsPassedOn(t *testing.T) {
	eachWay(t, allWays, func(t *testing.T, w way) {
		w.connect(t, "http/1.1", func(server peer) {
			server.hearsRequest()
			server.say(okResponse)
			time.Sleep(time.Second)
		}, func(guest peer, ended <-chan struct{}) {
			guest.say(w.request())
			expect(t, "the response", guest.response(), wantOK)
			expect(t, "the time until the close", took(func() { guest.rest() }), time.Second)
			synctest.Wait()
			expect(t, "whether the gateway has let go", isClosed(ended), w != spliced)
		})
	})
}

func TestServersCloseWaitsForTheEndOfALaterResponse(t *testing.T) {
	body := strings.Repeat("x", 1<<20)
	eachWay(t, allWays, func(t *testing.T, w way) {
		w.connect(t, "http/1.1", func(server peer) {
			for _, response := range []string{okResponse, fmt.Sprintf("HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", len(body), body)} {
				server.hearsRequest()
				server.say(response)
			}
		}, func(guest peer, _ <-chan struct{}) {
			guest.say(w.request())
			expect(t, "the first response", guest.response(), wantOK)
			guest.say(w.request())
			expect(t, "whether the second is whole", strings.Contains(guest.response(), body), true)
		})
	})
}

func TestServersCloseEndsHTTP2(t *testing.T) {
	eachWay(t, []way{decrypted}, func(t *testing.T, w way) {
		w.connect(t, "h2", func(server peer) {
			_ = server.Conn.(*tls.Conn).Handshake()
			//nolint:staticcheck // Its replacement cannot serve one given connection.
			(&http2.Server{IdleTimeout: time.Second}).ServeConn(server.Conn, &http2.ServeConnOpts{Handler: http.NotFoundHandler()})
		}, func(guest peer, ended <-chan struct{}) {
			client := must(new(http2.Transport).NewClientConn(guest.Conn)) //nolint:staticcheck // Its replacement dials by itself.
			response, err := client.RoundTrip(must(http.NewRequest(http.MethodGet, "https://api.test/", nil)))
			if err != nil {
				t.Error(err)
				return
			}
			expect(t, "the status", response.StatusCode, http.StatusNotFound)
			_, _ = io.Copy(io.Discard, response.Body)
			_ = response.Body.Close()
			time.Sleep(5 * time.Second)
			expect(t, "whether the client would go on", client.CanTakeNewRequest(), false)
			expect(t, "whether the gateway has let go", isClosed(ended), true)
		})
	})
}

func TestAnnouncedCloseAndHangUpArePassedOn(t *testing.T) {
	for said, want := range map[string]string{
		"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\nok": "200 ok close=true <nil>",
		"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nok":                      "200 ok close=false unexpected EOF",
		"": "unexpected EOF",
	} {
		eachWay(t, allWays, func(t *testing.T, w way) {
			w.connect(t, "http/1.1", func(server peer) {
				server.hearsRequest()
				server.say(said)
			}, func(guest peer, _ <-chan struct{}) {
				guest.say(w.request())
				expect(t, "the response", guest.response(), want)
				expect(t, "the time until the close", took(func() { guest.rest() }), time.Duration(0))
			})
		})
	}
}

func TestHalfCloseReachesTheServerAndTheResponseMayTakeHours(t *testing.T) {
	eachWay(t, allWays, func(t *testing.T, w way) {
		w.connect(t, "http/1.1", func(server peer) {
			server.hearsRequest()
			server.rest()
			for _, part := range []string{okResponse[:len(okResponse)-1], "k"} {
				time.Sleep(longWait)
				server.say(part)
			}
		}, func(guest peer, _ <-chan struct{}) {
			guest.say("POST / HTTP/1.1\r\nHost: " + w.host + "\r\nContent-Length: 4\r\n\r\nbody")
			guest.closeWrite()
			expect(t, "the response", guest.response(), wantOK)
		})
	})
}

func TestRequestsSentAheadOfAHalfCloseAreAllAnswered(t *testing.T) {
	eachWay(t, allWays, func(t *testing.T, w way) {
		w.connect(t, "http/1.1", func(server peer) {
			for server.hearsRequest() {
				time.Sleep(time.Minute)
				server.say(okResponse)
			}
		}, func(guest peer, _ <-chan struct{}) {
			guest.say(strings.Repeat(w.request(), 3))
			guest.closeWrite()
			for range 3 {
				expect(t, "the response", guest.response(), wantOK)
			}
		})
	})
}

func TestIdleConnectionIsKept(t *testing.T) {
	eachWay(t, allWays, func(t *testing.T, w way) {
		connections := 0
		w.connect(t, "http/1.1", func(server peer) {
			for connections++; server.hearsRequest(); {
				server.say(okResponse)
			}
		}, func(guest peer, _ <-chan struct{}) {
			for range 2 {
				time.Sleep(longWait)
				guest.say(w.request()[:10])
				time.Sleep(longWait)
				guest.say(w.request()[10:])
				expect(t, "the response", guest.response(), wantOK)
			}
		})
		expect(t, "the number of connections to the server", connections, 1)
	})
}

func TestHalfClosesPassThroughAnUpgrade(t *testing.T) {
	const upgrade = "Connection: Upgrade\r\nUpgrade: chat\r\n\r\n"
	talk := func(p peer, first bool) (heard string) {
		if !first {
			heard = p.rest()
			time.Sleep(longWait)
		}
		p.say("bye")
		p.closeWrite()
		return heard + p.rest()
	}
	for _, guestFirst := range []bool{true, false} {
		eachWay(t, allWays, func(t *testing.T, w way) {
			heard := make(chan string, 1)
			w.connect(t, "http/1.1", func(server peer) {
				server.hearsRequest()
				server.say("HTTP/1.1 101 Switching Protocols\r\n" + upgrade)
				heard <- talk(server, !guestFirst)
			}, func(guest peer, _ <-chan struct{}) {
				guest.say(strings.TrimSuffix(w.request(), "\r\n") + upgrade)
				expect(t, "the response", guest.response(), "101  close=false <nil>")
				expect(t, "what the guest hears", talk(guest, guestFirst), "bye")
				expect(t, "what the server hears", <-heard, "bye")
			})
		})
	}
}

// A server that never answers must not keep the place of a guest that has left. This needs real sockets.
func TestSessionEndsWhenAHalfClosedGuestIsGone(t *testing.T) {
	loopback := &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}
	entrance, server := must(net.ListenTCP("tcp", loopback)), must(net.ListenTCP("tcp", loopback))
	defer func() { _, _ = entrance.Close(), server.Close() }()
	g := newFakeGateway(x509.NewCertPool(), policy.Place{Hosts: policy.ParseHosts(serverAddress.String() + " ok.test")})
	g.connect = func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("tcp", server.Addr().String())
	}
	for _, greeting := range []string{plain.request(), string(clientHello("ok.test"))} {
		guest, ended := must(net.DialTCP("tcp", nil, entrance.Addr().(*net.TCPAddr))), make(chan struct{})
		go func() {
			defer close(ended)
			(&session{g.gateway, must(entrance.AcceptTCP()), netip.AddrPortFrom(serverAddress, 80)}).serve()
		}()
		newPeer(guest).say(greeting)
		_ = guest.CloseWrite()
		silent := newPeer(must(server.Accept()))
		_ = silent.SetDeadline(time.Now().Add(time.Minute))
		expect(t, "how much the server hears", len(silent.rest()), len(greeting))
		reset(guest)
		select {
		case <-ended:
		case <-time.After(time.Minute):
			t.Error("the session goes on")
		}
		_ = silent.Close()
	}
}

func TestConnectionBeyondTheLimitIsRefusedAndRecorded(t *testing.T) {
	listener := must(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	defer listener.Close() //nolint:errcheck // It only ends accept.
	g := newFakeGateway(x509.NewCertPool(), policy.Place{})
	g.config.Load().Addresses = []netip.Addr{netip.MustParseAddr("127.0.0.1")}
	go g.accept(listener, 1, func(conn *net.TCPConn) { _, _ = io.Copy(conn, conn) })
	try := func() (*net.TCPConn, string) {
		conn, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
		if err != nil {
			return nil, ""
		}
		_ = conn.SetDeadline(time.Now().Add(time.Minute))
		newPeer(conn).say("hello\n")
		line, _ := newPeer(conn).ReadString('\n')
		return conn, line
	}
	first, echo := try()
	expect(t, "the first echo", echo, "hello\n")
	_, echo = try()
	expect(t, "the second echo", echo, "")
	expect(t, "the number of records", g.count(ruleTooMany), 1)
	_ = first.CloseWrite()
	newPeer(first).rest()
	_, echo = try()
	expect(t, "the echo once there is room", echo, "hello\n")
}
