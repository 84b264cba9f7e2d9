package gateway

import (
	"bufio"
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
)

// keptSecrets is how many past values of a credential are masked. A value that was rotated out may still be valid.
const keptSecrets = 8

// secretMemory remembers the secrets that servers may have seen, so that they can be masked in responses.
type secretMemory struct {
	mu    sync.Mutex
	byID  map[string][]protocol.Secret // guarded by mu
	forms echoes                       // guarded by mu
}

func (m *secretMemory) knows(id string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.byID[id] != nil
}

func (m *secretMemory) remember(id string, secret protocol.Secret) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if slices.Contains(m.byID[id], secret) {
		return
	}
	if m.byID == nil {
		m.byID = map[string][]protocol.Secret{}
	}
	m.byID[id] = append(m.byID[id][max(0, len(m.byID[id])-keptSecrets+1):], secret)
	var all []string
	for _, secrets := range m.byID {
		for _, s := range secrets {
			all = append(all, s.Value, strings.TrimSpace(s.Value), s.SessionToken, s.KeyID)
		}
	}
	m.forms = echoesOf(all...)
}

func (m *secretMemory) echoes() echoes {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.forms
}

// echoes lists the encodings in which a server may send secrets back. Each is masked by the same number of stars, which keeps
// lengths and frames valid.
type echoes [][]byte

func echoesOf(secrets ...string) (e echoes) {
	var forms []string
	for _, secret := range secrets {
		quoted, _ := json.Marshal(secret) // Strings always encode.
		inJSON := string(quoted[1 : len(quoted)-1])
		forms = append(forms, secret, url.QueryEscape(secret), url.PathEscape(secret), inJSON, strings.ReplaceAll(secret, "/", `\/`))
		// Inside longer base64, as in Basic authentication, a secret starts at one of three offsets. The characters at its ends
		// also depend on its neighbours, so they are left out.
		for offset := range 3 {
			for _, encoding := range []*base64.Encoding{base64.RawStdEncoding, base64.RawURLEncoding} {
				if first, end := (offset*8+5)/6, (offset+len(secret))*8/6; end-first >= 8 {
					forms = append(forms, encoding.EncodeToString(append(make([]byte, offset), secret...))[first:end])
				}
			}
		}
	}
	slices.Sort(forms)
	for _, form := range slices.Compact(forms) {
		if form != "" {
			e = append(e, []byte(form))
		}
	}
	return e
}

// mask puts stars in shown wherever raw has an echo.
func (e echoes) mask(shown, raw []byte) {
	for _, form := range e {
		for from := 0; ; from++ {
			i := bytes.Index(raw[from:], form)
			if i < 0 {
				break
			}
			from += i
			copy(shown[from:], bytes.Repeat([]byte("*"), len(form)))
		}
	}
}

func (e echoes) maskString(text string) string {
	shown := []byte(text)
	e.mask(shown, []byte(text))
	return string(shown)
}

func (e echoes) maskHeader(header http.Header) {
	for key, values := range header {
		for i, value := range values {
			values[i] = e.maskString(value)
		}
		if slices.ContainsFunc(e, func(form []byte) bool { return strings.Contains(strings.ToLower(key), strings.ToLower(string(form))) }) {
			delete(header, key)
		}
	}
}

// keepEchoesVisible asks the server for no compression that cannot be undone here.
func keepEchoesVisible(header http.Header) {
	header.Del("Sec-Websocket-Extensions")
	header.Del("Grpc-Accept-Encoding")
	if accepted := header.Get("Accept-Encoding"); accepted != "" && accepted != "identity" && accepted != "gzip" {
		// The header must stay as it is if an AWS client has signed it.
		if !strings.Contains(header.Get("Authorization"), "accept-encoding") {
			header.Set("Accept-Encoding", "gzip")
		}
	}
}

// maskResponse hides the echoes in a response. onlyS3 says that the request had no secret but a signature for S3.
func (e echoes) maskResponse(r *http.Response, onlyS3 bool) error {
	e.maskHeader(r.Header)
	e.maskHeader(r.Trailer)
	body := &maskedBody{echoes: e, source: r.Body, response: r, closer: r.Body}
	type halfCloser interface {
		io.Writer
		CloseWrite() error
	}
	if tunnel, ok := r.Body.(halfCloser); ok && r.StatusCode == http.StatusSwitchingProtocols {
		r.Body = struct {
			io.ReadCloser
			halfCloser
		}{body, tunnel}
		return nil
	}
	if encoding := r.Header.Get("Grpc-Encoding"); encoding != "" && encoding != "identity" {
		return fmt.Errorf("gRPC messages in %q cannot be checked for the secret: turn compression off", encoding)
	}
	r.Body = body
	encoding := strings.ToLower(strings.Join(r.Header.Values("Content-Encoding"), ","))
	// S3 objects pass still compressed, because their checksums cover those bytes. S3 echoes a request only in an error.
	stored := onlyS3 && r.StatusCode/100 == 2 && r.Header.Get("Etag") != ""
	if encoding == "" || encoding == "identity" || stored || r.ContentLength == 0 || r.Request.Method == http.MethodHead || r.StatusCode == http.StatusNotModified {
		return nil
	}
	decode := decoders[encoding]
	if decode == nil {
		return fmt.Errorf("a response in %q cannot be checked for the secret", encoding)
	}
	compressed := bufio.NewReader(body.source)
	body.source = lazyReader(sync.OnceValues(func() (io.Reader, error) { return decode(compressed) }))
	r.Header.Del("Content-Encoding")
	r.Header.Del("Content-Length")
	r.ContentLength = -1
	return nil
}

func gunzip(r *bufio.Reader) (io.Reader, error) { return gzip.NewReader(r) }

var decoders = map[string]func(*bufio.Reader) (io.Reader, error){
	"gzip": gunzip, "x-gzip": gunzip,
	"deflate": func(r *bufio.Reader) (io.Reader, error) {
		// Servers send it with and without zlib's header.
		if start, _ := r.Peek(2); len(start) == 2 && start[0]&0xf == 8 && (int(start[0])<<8|int(start[1]))%31 == 0 {
			return zlib.NewReader(r)
		}
		return flate.NewReader(r), nil
	},
}

// lazyReader opens its source at the first read, so that the headers need not wait for the body.
type lazyReader func() (io.Reader, error)

func (open lazyReader) Read(p []byte) (int, error) {
	r, err := open()
	if err != nil {
		return 0, err
	}
	return r.Read(p)
}

// maxShown is how many bytes of a possible secret may pass before the rest has arrived. Holding back every byte that could begin
// a secret would stall a peer that waits for the end of a message.
const maxShown = 5

// maskedBody masks a stream, also where an echo is split between reads.
type maskedBody struct {
	echoes   echoes
	source   io.Reader
	closer   io.Closer
	response *http.Response

	// raw is the input that may still matter, and shown is its masked copy. shown[next:ready] may be passed on.
	raw, shown  []byte
	next, ready int
	err         error
}

func (b *maskedBody) Read(p []byte) (int, error) {
	for b.next >= b.ready && b.err == nil && len(p) > 0 {
		spent := min(b.next, len(b.raw)-b.partialEcho(0))
		b.raw, b.shown, b.next = slices.Delete(b.raw, 0, spent), slices.Delete(b.shown, 0, spent), b.next-spent

		var n int
		n, b.err = b.source.Read(p)
		b.raw, b.shown = append(b.raw, p[:n]...), append(b.shown, p[:n]...)
		b.echoes.mask(b.shown, b.raw)
		b.ready = len(b.raw)
		if b.err != io.EOF {
			b.ready -= b.partialEcho(maxShown)
		}
	}
	if b.next >= b.ready {
		return 0, b.err
	}
	n := copy(p, b.shown[b.next:b.ready])
	b.next += n
	return n, nil
}

// partialEcho returns the length of the longest suffix of raw that begins an echo, if that is longer than harmless.
func (b *maskedBody) partialEcho(harmless int) (longest int) {
	for _, form := range b.echoes {
		for n := min(len(form)-1, len(b.raw)); n > max(longest, min(harmless, len(form)/4)); n-- {
			if bytes.HasSuffix(b.raw, form[:n]) {
				longest = n
			}
		}
	}
	return longest
}

// Close masks the trailers, which the proxy reads next.
func (b *maskedBody) Close() error {
	err := b.closer.Close()
	b.echoes.maskHeader(b.response.Trailer)
	return err
}
