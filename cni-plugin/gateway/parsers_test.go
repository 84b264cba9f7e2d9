package gateway

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
)

func clientHello(name string) []byte {
	client, server := net.Pipe()
	defer func() { _ = server.Close() }()
	go func() { _ = tls.Client(client, &tls.Config{ServerName: name, InsecureSkipVerify: true}).Handshake() }()
	buf := make([]byte, 8000)
	n, _ := server.Read(buf)
	return buf[:n]
}

// inRecordsOf splits a hello that is in one record.
func inRecordsOf(size int, hello []byte) (records []byte) {
	for part := range slices.Chunk(hello[5:], size) {
		records = append(append(records, 22, 3, 1, byte(len(part)>>8), byte(len(part))), part...)
	}
	return records
}

func TestSniff(t *testing.T) {
	dotted := bytes.Replace(clientHello("A.OK.TESTx"), []byte("TESTx"), []byte("TEST."), 1)
	for name, c := range map[string]struct {
		head []byte
		want greeting
	}{
		"TLS with a final dot":    {dotted, greeting{protocolTLS, "A.OK.TEST."}},
		"TLS in tiny records":     {inRecordsOf(3, dotted), greeting{protocolTLS, "A.OK.TEST."}},
		"TLS without a name":      {clientHello(""), greeting{protocolTLS, ""}},
		"HTTP":                    {[]byte("GET / HTTP/1.1\r\nhOsT:\ta.test:80 \r\n\r\n"), greeting{protocolHTTP, "a.test:80"}},
		"HTTP with two hosts":     {[]byte("GET / HTTP/1.1\nHost: a\nHost: b\n\n"), greeting{protocolHTTP, "a\nb"}},
		"SSH":                     {[]byte("SSH-2.0-x\r"), greeting{}},
		"HTTP after a blank line": {[]byte("\r\nM-SEARCH / HTTP/1.1\nHost: a\n\n"), greeting{protocolHTTP, "a"}},
	} {
		if got, err := sniff(c.head); got != c.want || err != nil {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
		if _, err := sniff(c.head[:len(c.head)-1]); err != errShort {
			t.Errorf("%s, without its last byte: %v", name, err)
		}
	}
}

// Whatever name a server's TLS would see, the gateway has seen too.
func FuzzSniff(f *testing.F) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 300 {
		hello := clientHello("a.ok.test")
		hello[random.IntN(200)] = byte(random.IntN(30))
		f.Add(hello)
	}
	f.Add([]byte("GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"))
	f.Fuzz(func(t *testing.T, head []byte) {
		ours, err := sniff(head)
		if err != nil || ours.kind != protocolTLS {
			return
		}
		_ = tls.Server(replay{Reader: bytes.NewReader(head)}, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			if hello.ServerName != ours.host {
				t.Errorf("the gateway saw %q, and a server %q", ours.host, hello.ServerName)
			}
			return nil, io.EOF
		}}).Handshake()
	})
}

type replay struct {
	net.Conn
	*bytes.Reader
}

func (r replay) Read(p []byte) (int, error) { return r.Reader.Read(p) }
func (replay) Write(p []byte) (int, error)  { return len(p), nil }

// The resolver is asked nothing but a clean question about an allowed name.
func FuzzLookup(f *testing.F) {
	random := rand.New(rand.NewPCG(2, 2))
	for i := range 300 {
		name := dnsmessage.MustNewName([]string{"Ok.test.", "no.test."}[i%2])
		query, _ := (&dnsmessage.Message{
			Questions: []dnsmessage.Question{{Name: name, Type: dnsmessage.TypeA, Class: dnsmessage.ClassINET}},
			Additionals: []dnsmessage.Resource{{
				Header: dnsmessage.ResourceHeader{Name: dnsmessage.MustNewName("."), Class: 4096},
				Body:   &dnsmessage.OPTResource{Options: []dnsmessage.Option{{Code: 10, Data: []byte("smuggled")}}},
			}},
		}).Pack()
		if i > 1 {
			query[random.IntN(len(query))] = byte(random.Uint32())
		}
		f.Add(query)
	}
	resolver, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		f.Fatal(err)
	}
	defer func() { _ = resolver.Close() }()
	seen := make(chan []byte, 10)
	go func() {
		for {
			buf := make([]byte, 2000)
			n, from, err := resolver.ReadFrom(buf)
			if err != nil {
				return
			}
			seen <- slices.Clone(buf[:n])
			buf[2] |= 0x80 // a response
			_, _ = resolver.WriteTo(buf[:n], from)
		}
	}()
	allowed, _ := policy.Narrowing("p", "ok.test")
	at := resolver.LocalAddr().(*net.UDPAddr).AddrPort()
	g, records := newGateway(x509.NewCertPool()), 0
	g.report = func(audit.Record) { records++ }
	g.connectResolver = func(_ context.Context, network string, _ netip.Addr) (net.Conn, error) {
		return net.Dial(network, at.String())
	}
	g.configure(protocol.Config{DeadlineFactor: 10, Stack: policy.Stack{Layers: []*policy.Policy{allowed}, Place: policy.Place{Resolvers: []netip.Addr{at.Addr()}}}})
	f.Fuzz(func(t *testing.T, query []byte) {
		records = 0
		if reply := g.answer(query, "udp", false); reply != nil && (records != 1 || !bytes.Equal(reply[:2], query[:2])) {
			t.Errorf("%d records, and the reply %q", records, reply)
		}
		for len(seen) > 0 {
			const question, typeAndClass, emptyOption = "\x02ok\x04test\x00", 4, 11
			if got := <-seen; !bytes.HasPrefix(got[headerSize:], []byte(question)) || len(got) > headerSize+len(question)+typeAndClass+emptyOption {
				t.Errorf("the resolver got %q", got)
			}
		}
	})
}

const secret = "sk/real+7Qx2mVb9LcT4wZp8"

// pieces returns one piece for each read.
type pieces [][]byte

func (p *pieces) Read(buf []byte) (int, error) {
	if len(*p) == 0 {
		return 0, io.EOF
	}
	n := copy(buf, (*p)[0])
	if (*p)[0] = (*p)[0][n:]; len((*p)[0]) == 0 {
		*p = (*p)[1:]
	}
	return n, nil
}

func FuzzMaskedBody(f *testing.F) {
	for size := range uint8(30) {
		f.Add("sk/sk", "sk/real", size)
		f.Add(strings.Repeat("a", int(size)), "", size)
	}
	f.Fuzz(func(t *testing.T, before, after string, size uint8) {
		encoded := base64.StdEncoding.EncodeToString([]byte(before + secret + after))
		text := before + secret + after + url.QueryEscape(secret) + encoded + after
		source := pieces(slices.Collect(slices.Chunk([]byte(text), int(size)+1)))
		got, err := io.ReadAll(&maskedBody{echoes: echoesOf(secret), source: &source})
		shown := string(got[:min(len(got), len(before)+len(secret))])
		if err != nil || len(got) != len(text) || !strings.HasSuffix(shown, strings.Repeat("*", len(secret)-maxShown)) ||
			strings.Contains(string(got), secret[8:]) || strings.Contains(string(got), encoded) {
			t.Errorf("%q became %q, %v", text, got, err)
		}
	})
}

func TestMessageThatEndsLikeTheStartOfASecretIsNotHeldBack(t *testing.T) {
	source := pieces{[]byte("ask"), []byte("never read")}
	buf := make([]byte, 100)
	if n, _ := (&maskedBody{echoes: echoesOf(secret), source: &source}).Read(buf); string(buf[:n]) != "ask" {
		t.Errorf("got %q", buf[:n])
	}
}

func TestGuestCannotPassACompressedEchoOffAsAnS3Object(t *testing.T) {
	var zipped bytes.Buffer
	w := gzip.NewWriter(&zipped)
	_, _ = io.WriteString(w, secret)
	_ = w.Close()
	var memory secretMemory
	memory.remember("TOKEN", protocol.Secret{Value: secret + " "})
	r := &http.Response{
		StatusCode: http.StatusOK, Header: http.Header{"Etag": {"1"}, "Content-Encoding": {"gzip"}}, ContentLength: -1, Body: io.NopCloser(&zipped),
		Request: &http.Request{Header: http.Header{"Authorization": {sigV4 + " Credential=a/1/r/s3/aws4_request"}}},
	}
	err := memory.echoes().maskResponse(r, false)
	if got, _ := io.ReadAll(r.Body); err != nil || string(got) != strings.Repeat("*", len(secret)) {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestLimitsOfACredential(t *testing.T) {
	c := &policy.Credential{Methods: []string{"GET"}, Paths: []string{"/repos/acme/*", "/user", "/*/tags"}}
	for path, want := range map[string]bool{
		"/repos/acme/a/b": true, "/user": true, "/x/y/tags": true, "/repos/acme/a%2Fb": true,
		"/repos/acme": false, "/repos/acmex/a": false, "/users": false, "/repos/acme/../other": false, "/repos/acme/%2E%2e/other": false,
		"/repos/acme/..%2fother": false, "/repos/acme/%252e%252e/x": false, "/repos/acme/..;/x": false, "/repos/acme/..%5cx": false,
		"/user?_method=DELETE": false,
	} {
		r, _ := http.NewRequest(http.MethodGet, "https://a.test"+path, nil)
		if got := refusalReason(c, r, true); (got == "") != want {
			t.Errorf("%s: %q", path, got)
		}
	}
}

// Only the dummy key's own signature is replaced, and never for a service that hands out keys.
func FuzzSignature(f *testing.F) {
	for _, scope := range []string{"DUMMY/1/r/s3/aws4_request", "DUMMY/1/r/sts/aws4_request", "DUMMY/1/r/IAM/aws4_request", "OTHER/1/r/s3/aws4_request", "DUMMY/1/r/sts/x/s3/y", "DUMMY"} {
		f.Add(sigV4+" Credential="+scope+", SignedHeaders=host;x-amz-date, Signature=0", "")
	}
	f.Add("AWS4-ECDSA-P256-SHA256 Credential=DUMMY/1/s3/aws4_request", "")
	f.Add("AWS DUMMY:0", "X-Amz-Credential=DUMMY")
	f.Fuzz(func(t *testing.T, authorization, query string) {
		r := &http.Request{Method: http.MethodGet, URL: &url.URL{Host: "a.test", RawQuery: query}, Header: http.Header{"Authorization": {authorization}}, Body: http.NoBody}
		release, err := resign(r, &policy.Credential{AWS: true}, "DUMMY", protocol.Secret{KeyID: "REAL", Value: secret})
		release()
		got := r.Header.Get("Authorization")
		if lower := strings.ToLower(got); err != nil && got != authorization || err == nil && (!strings.Contains(authorization, "=DUMMY/") ||
			!strings.Contains(got, "=REAL/") || strings.Contains(lower, "/sts/aws4_request,") || strings.Contains(lower, "/iam/aws4_request,")) {
			t.Errorf("%q became %q, %v", authorization, got, err)
		}
	})
}

// A request that holds the placeholder anywhere gets the value there, and nothing else changes.
func FuzzSwap(f *testing.F) {
	f.Add("Bearer ", "a=1&key=")
	f.Add("basic !!", "%zz;")
	f.Fuzz(func(t *testing.T, header, query string) {
		if strings.Contains(header+query, "agentvm") {
			return
		}
		r := &http.Request{URL: &url.URL{Path: placeholder, RawQuery: query + placeholder}, Header: http.Header{"Authorization": {header + placeholder}}}
		if !swap(r, placeholder, secret) || r.Header.Get("Authorization") != header+secret || r.URL.RawQuery != query+url.QueryEscape(secret) || r.URL.Path != placeholder {
			t.Errorf("got %v, %v", r.Header, r.URL)
		}
	})
}
