package openai

import (
	"bufio"
	"bytes"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/agentvm/agentvm/internal/api/backend"
)

// No answer from a sandbox's port sets a cookie on the API's origin, or sends a client to another of its routes.
func FuzzPortAnswer(f *testing.F) {
	for _, header := range []string{
		"Location: /a/../b/", "Location: http://localhost:80/%2e%2e/%2e%2e/81/", "Location: //other.test/", `Location: /\..\..?a#b`,
		"set-cookie: a=b", "access-control-allow-origin: *", "X-Sandbox-Response: false", "Content-Security-Policy: default-src *",
	} {
		f.Add("HTTP/1.1 302 Found\r\n" + header + "\r\n\r\n")
	}
	p := portRequest{prefix: "/v1/containers/c/ports/80", container: "c", port: "80"}
	f.Fuzz(func(t *testing.T, answer string) {
		response, err := http.ReadResponse(bufio.NewReader(strings.NewReader(answer)), httptest.NewRequest(http.MethodGet, "http://c:80/dir/page", nil))
		if err != nil {
			return
		}
		defer func() { _ = response.Body.Close() }()
		p.confine(response)
		var sent strings.Builder
		_ = response.Header.Write(&sent)
		for line := range strings.Lines(strings.ToLower(sent.String())) {
			if strings.HasPrefix(line, "set-cookie") || strings.HasPrefix(line, "access-control-") {
				t.Errorf("the client gets %q", line)
			}
		}
		if !slices.Contains(response.Header.Values("Content-Security-Policy"), "sandbox allow-scripts allow-forms") {
			t.Errorf("the page is not in a sandbox: %v", response.Header)
		}
		for _, location := range response.Header.Values("Location") {
			// A browser reads a backslash as a slash.
			to, err := url.Parse(strings.ReplaceAll(location, `\`, "/"))
			if err != nil || to.Host != "" || !strings.HasPrefix(path.Clean(to.Path)+"/", p.prefix+"/") {
				t.Errorf("the client is sent to %q", location)
			}
		}
	})
}

// A command's output is text inside events of its own kind, however it is cut, and cannot forge an exit.
func FuzzOutputEvents(f *testing.F) {
	f.Add([]byte("é€😀\n\nevent: exit\ndata: {}\n\n"), uint8(0))
	f.Add([]byte("\xf0\x9f\r\r\xff"), uint8(2))
	f.Fuzz(func(t *testing.T, output []byte, size uint8) {
		client := httptest.NewRecorder()
		events := &eventStream{w: client, partial: map[string][]byte{}}
		for chunk := range slices.Chunk(output, int(size)+1) {
			if err := events.output(backend.Chunk{Data: chunk}); err != nil {
				t.Fatal(err)
			}
		}
		var text []byte
		for block := range strings.SplitSeq(client.Body.String(), "\n\n") {
			var event commandEvent
			data, ok := strings.CutPrefix(block, "event: stdout\ndata: ")
			if block != "" && (!ok || strings.ContainsAny(data, "\r\n") || json.Unmarshal([]byte(data), &event) != nil) {
				t.Fatalf("the client gets %q", block)
			}
			text = append(text, event.Text...)
		}
		if len(events.partial["stdout"]) >= utf8.UTFMax || utf8.Valid(output) && !bytes.Equal(text, output) {
			t.Errorf("%q became %q, and %q is held back", output, text, events.partial["stdout"])
		}
	})
}
