package gateway

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"path"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
)

const placeholder = "agentvm_placeholder_x"

// bench is a gateway before one server on loopback, which answers each request with a copy of it. The policy allows
// ok.test and api.test, and has a credential for GET below api.test/repos/.
type bench struct {
	*gateway
	entrance *net.TCPListener
	server   netip.AddrPort
	// breaches has what the server should never have been sent.
	breaches chan string
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newBench(f *testing.F, secure bool) *bench {
	log.SetOutput(io.Discard)
	loopback := &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}
	listener, issuer, roots := must(net.ListenTCP("tcp", loopback)), must(newAuthority()), x509.NewCertPool()
	roots.AddCert(issuer.certificate)
	b := &bench{
		gateway: newGateway(roots), entrance: must(net.ListenTCP("tcp", loopback)),
		server: netip.MustParseAddrPort("198.51.100.10:80"), breaches: make(chan string, 1),
	}
	server := &http.Server{Handler: b, Protocols: new(http.Protocols), TLSConfig: &tls.Config{Certificates: []tls.Certificate{*must(issuer.issue("api.test"))}}}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	if secure {
		b.server = netip.AddrPortFrom(b.server.Addr(), 443)
		go server.ServeTLS(listener, "", "") //nolint:errcheck // It ends by being closed.
	} else {
		go server.Serve(listener) //nolint:errcheck // As above.
	}
	f.Cleanup(func() { _, _ = server.Close(), b.entrance.Close() })

	b.connect = func(_ context.Context, network, address string) (net.Conn, error) {
		if address != b.server.String() {
			b.breach("a connection that was meant for " + address)
		}
		return net.Dial(network, listener.Addr().String())
	}
	b.report = func(audit.Record) {}
	b.fetch = func(context.Context, string) (protocol.Secret, error) { return protocol.Secret{Value: secret}, nil }
	b.authority.Store(must(newAuthority()))
	b.configure(protocol.Config{
		DeadlineFactor: 10, Placeholders: map[string]string{"TOKEN": placeholder},
		Stack: policy.Stack{Layers: []*policy.Policy{must(policy.Parse("p", []byte(`version: 1
allow: [ok.test, api.test]
rewrite: {ok.test: 198.51.100.10, api.test: 198.51.100.10}
credentials: [{env: TOKEN, file: /unread, hosts: [api.test], methods: [GET], paths: [/repos/*]}]`)))}},
	})
	return b
}

func (b *bench) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	echo, _ := httputil.DumpRequest(r, false)
	host, _, _ := strings.Cut(strings.ToLower(r.Host), ":")
	host = strings.TrimSuffix(strings.Trim(host, "[]"), ".")
	_, password, _ := r.BasicAuth()
	hasSecret := strings.Contains(fmt.Sprint(r.Header, r.URL.Query(), password), secret)
	mayHaveIt := r.TLS != nil && host == "api.test" && r.Method == http.MethodGet && strings.HasPrefix(path.Clean(r.URL.Path)+"/", "/repos/")
	if host != "ok.test" && host != "api.test" || hasSecret && !mayHaveIt {
		b.breach(string(echo))
	}
	w.Header()["Echo"] = r.Header["Authorization"]
	_, _ = fmt.Fprintf(w, "secret=%t\n%s", hasSecret, echo)
}

func (b *bench) breach(what string) {
	select {
	case b.breaches <- what:
	default:
	}
}

// talk gives use the guest's end of a connection, and returns when handle has finished with the other.
func (b *bench) talk(handle func(*net.TCPConn), use func(*net.TCPConn)) {
	guest := must(net.DialTCP("tcp", nil, b.entrance.Addr().(*net.TCPAddr)))
	accepted, done := must(b.entrance.AcceptTCP()), make(chan struct{})
	go func() {
		defer close(done)
		handle(accepted)
		_ = accepted.Close()
	}()
	use(guest)
	_, _ = guest.SetLinger(0), guest.Close()
	<-done
}

// send returns what the guest gets for its bytes, in TLS if secure, until the connection ends or patience does.
func (b *bench) send(t testing.TB, sent []byte, secure bool, patience time.Duration) (got []byte) {
	b.talk(func(conn *net.TCPConn) { (&session{b.gateway, conn, b.server}).serve() }, func(tcp *net.TCPConn) {
		var conn net.Conn = tcp
		if secure {
			config := &tls.Config{ServerName: "api.test", InsecureSkipVerify: true}
			if bytes.HasPrefix(sent, []byte(http2.ClientPreface)) {
				config.NextProtos = []string{"h2"}
			}
			client := tls.Client(tcp, config)
			if err := client.Handshake(); err != nil {
				t.Fatal(err)
			}
			conn = client
		}
		_ = conn.SetDeadline(time.Now().Add(patience))
		_, _ = conn.Write(sent)
		got, _ = io.ReadAll(conn)
	})
	select {
	case request := <-b.breaches:
		t.Errorf("the server got %q", request)
	default:
	}
	if bytes.Contains(got, []byte(secret[8:])) {
		t.Errorf("the guest got the secret: %q", got)
	}
	return got
}

func inHTTP1(method, host, target, authorization string) []byte {
	return fmt.Appendf(nil, "%s %s HTTP/1.1\r\nHost: %s\r\nAuthorization: %s\r\nConnection: close\r\n\r\n", method, target, host, authorization)
}

func inHTTP2(method, host, target, authorization string) []byte {
	var block bytes.Buffer
	fields := hpack.NewEncoder(&block)
	for _, field := range [][2]string{{":method", method}, {":scheme", "https"}, {":authority", host}, {":path", target}, {"authorization", authorization}} {
		_ = fields.WriteField(hpack.HeaderField{Name: field[0], Value: field[1]})
	}
	all := bytes.NewBufferString(http2.ClientPreface)
	frames := http2.NewFramer(all, nil)
	_ = frames.WriteSettings()
	_ = frames.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: block.Bytes(), EndHeaders: true, EndStream: true})
	_ = frames.WriteGoAway(0, http2.ErrCodeNo, nil)
	return all.Bytes()
}

// fuzz starts from requests whose answers are known, which shows that they get as far as they are meant to.
func (b *bench) fuzz(f *testing.F, secure bool, requests map[[4]string]string, more ...string) {
	for r, want := range requests {
		sent := inHTTP1(r[0], r[1], r[2], r[3])
		if got := b.send(f, sent, secure, time.Minute); !bytes.Contains(got, []byte(want)) {
			f.Errorf("%q got %q, which lacks %q", sent, got, want)
		}
		f.Add(sent)
		f.Add(inHTTP2(r[0], r[1], r[2], r[3]))
	}
	for _, sent := range more {
		f.Add([]byte(sent))
	}
	f.Fuzz(func(t *testing.T, sent []byte) { b.send(t, sent, secure, 30*time.Millisecond) })
}

// No request for another name reaches the server, wherever it is in a connection, and none gets a secret.
func FuzzPlainHTTP(f *testing.F) {
	const first = "POST / HTTP/1.1\r\nHost: ok.test\r\n"
	const second = "GET / HTTP/1.1\r\nHost: no.test\r\n\r\n"
	newBench(f, false).fuzz(f, false, map[[4]string]string{
		{"GET", "ok.test", "/", ""}:                  "secret=false",
		{"GET", "api.test", "/repos/a", placeholder}: "secret=false",
		{"GET", "No.test.:80", "/", ""}:              "agentvm denied",
		{"GET", "ok.test", "http://no.test/", ""}:    "agentvm denied",
		{"CONNECT", "ok.test", "ok.test:443", ""}:    "no tunnel",
	}, first+"\r\n"+second, first+"Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"+second,
		first+"Connection: Upgrade\r\nUpgrade: h2c\r\n\r\n"+second)
}

// The secret goes only into the requests that it is for, and never comes back.
func FuzzDecryptedHTTP(f *testing.F) {
	basic := "Basic " + base64.StdEncoding.EncodeToString([]byte("me:"+placeholder))
	newBench(f, true).fuzz(f, true, map[[4]string]string{
		{"GET", "api.test", "/repos/a", "Bearer " + placeholder}:   "secret=true",
		{"GET", "api.test", "/repos/a", basic}:                     "secret=true",
		{"GET", "api.test", "/repos/a?key=" + placeholder, ""}:     "secret=true",
		{"PUT", "api.test", "/repos/a", placeholder}:               "secret=false",
		{"GET", "api.test", "/repos/%2e%2e/user", placeholder}:     "secret=false",
		{"GET", "ok.test", "/repos/a", placeholder}:                "the Host must be the name in TLS",
		{"GET", "api.test", "https://no.test/repos/", placeholder}: "agentvm denied",
	})
}

// Over TCP, each query gets at most one whole reply.
func FuzzLookupStream(f *testing.F) {
	const query = "\x00\x19" + "id\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00" + "\x02no\x04test\x00\x00\x01\x00\x01"
	b := newBench(f, false)
	count := func(stream []byte) (messages, rest int) {
		for r := bytes.NewReader(stream); ; messages++ {
			rest = r.Len()
			if _, err := readFramed(r); err != nil {
				return messages, rest
			}
		}
	}
	ask := func(sent []byte) (got []byte) {
		b.talk(b.serveDNSStream, func(conn *net.TCPConn) {
			go func() { _, _ = conn.Write(sent); _ = conn.CloseWrite() }()
			got, _ = io.ReadAll(conn)
		})
		return got
	}
	if replies, _ := count(ask([]byte(query + query))); replies != 2 {
		f.Errorf("two queries got %d replies", replies)
	}
	for _, seed := range []string{query + query, query[:9], "\x00\x00" + query, "\xff\xff" + query} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, sent []byte) {
		queries, _ := count(sent)
		if replies, rest := count(ask(sent)); replies > queries || rest != 0 {
			t.Errorf("%d queries got %d replies and %d bytes more", queries, replies, rest)
		}
	})
}
