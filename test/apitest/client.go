package apitest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/coder/websocket"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
)

// Client calls the API with one token, through a Contract.
type Client struct {
	T testing.TB
	// URL is the API's base URL.
	URL, Token string
	// Transport is http.DefaultTransport if nil.
	Transport http.RoundTripper
}

// RoundTrip adds the token, unless the request already has an Authorization header.
func (c Client) RoundTrip(r *http.Request) (*http.Response, error) {
	if r = r.Clone(r.Context()); c.Token != "" && r.Header.Get("Authorization") == "" {
		r.Header.Set("Authorization", "Bearer "+c.Token)
	}
	if c.Transport == nil {
		c.Transport = http.DefaultTransport
	}
	return Contract{c.T, c.Transport}.RoundTrip(r)
}

// HTTP returns a client that follows no redirects.
func (c Client) HTTP() *http.Client {
	return &http.Client{Transport: c, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
}

// OpenAI returns OpenAI's official client.
func (c Client) OpenAI() openai.Client {
	token := c.Token
	c.Token = ""
	return openai.NewClient(option.WithBaseURL(c.URL), option.WithAPIKey(token), option.WithHTTPClient(c.HTTP()))
}

// Answer is a whole response.
type Answer struct {
	Status int
	Header http.Header
	Body   string
}

// Get formats the value at a path in the JSON body, such as "data.0.id". The key "#" gives an array's length.
func (a Answer) Get(path string) string {
	var value any
	decoder := json.NewDecoder(strings.NewReader(a.Body))
	decoder.UseNumber()
	if err := decoder.Decode(&value); err != nil {
		return "not JSON: " + a.Body
	}
	for key := range strings.SplitSeq(path, ".") {
		object, _ := value.(map[string]any)
		array, _ := value.([]any)
		value = object[key]
		if i, err := strconv.Atoi(key); err == nil && i < len(array) {
			value = array[i]
		} else if key == "#" {
			value = len(array)
		}
	}
	return fmt.Sprint(value)
}

// Do sends a request such as "POST /containers". Headers come as names and values in turn.
func (c Client) Do(route, body string, headers ...string) Answer {
	c.T.Helper()
	method, path, _ := strings.Cut(route, " ")
	r, err := http.NewRequest(method, c.URL+path, strings.NewReader(body))
	if err != nil {
		c.T.Fatal(err)
	}
	if body != "" {
		r.Header.Set("Content-Type", "application/json")
	}
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	response, err := c.HTTP().Do(r)
	if err != nil {
		return Answer{Body: err.Error()}
	}
	defer response.Body.Close() //nolint:errcheck // It is only read.
	content, err := io.ReadAll(response.Body)
	if err != nil {
		return Answer{Body: err.Error()}
	}
	return Answer{response.StatusCode, response.Header, string(content)}
}

// Want is Do, but fails the test unless the response has the given status.
func (c Client) Want(status int, route, body string, headers ...string) Answer {
	c.T.Helper()
	a := c.Do(route, body, headers...)
	if a.Status != status {
		c.T.Fatalf("%s %.200s: status %d, want %d: %.2000s", route, body, a.Status, status, a.Body)
	}
	return a
}

// Create creates a container and returns its path. fields are additional JSON members of the request.
func (c Client) Create(fields ...string) string {
	c.T.Helper()
	return "/containers/" + c.Want(200, "POST /containers", "{"+strings.Join(append([]string{`"name":"box"`}, fields...), ",")+"}").Get("id")
}

// Upload sends one file.
func (c Client) Upload(status int, container, name, content string) Answer {
	c.T.Helper()
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	part, _ := form.CreateFormFile("file", name) // A buffer does not fail.
	_, _ = io.WriteString(part, content)
	_ = form.Close()
	return c.Want(status, "POST "+container+"/files", body.String(), "Content-Type", form.FormDataContentType())
}

// Socket opens a WebSocket, which lasts until the test ends.
func (c Client) Socket(path string, subprotocols ...string) *websocket.Conn {
	c.T.Helper()
	conn, _, err := websocket.Dial(c.T.Context(), c.URL+path, &websocket.DialOptions{HTTPClient: c.HTTP(), Subprotocols: subprotocols}) //nolint:bodyclose // The socket owns the body.
	if err != nil {
		c.T.Fatal(err)
	}
	c.T.Cleanup(func() { _ = conn.CloseNow() })
	return conn
}

// Tools is a session of the official MCP client.
type Tools struct {
	*sdk.ClientSession
	T testing.TB
}

// Connect starts a session, which lasts until the test ends.
func Connect(t testing.TB, transport sdk.Transport) Tools {
	t.Helper()
	session, err := sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).Connect(t.Context(), transport, nil)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = session.Close() })
	return Tools{session, t}
}

// MCP connects over HTTP.
func (c Client) MCP(query string) Tools {
	c.T.Helper()
	return Connect(c.T, &sdk.StreamableClientTransport{Endpoint: c.URL + "/mcp" + query, HTTPClient: c.HTTP()})
}

// Call calls a tool and returns its text and other content. The result's error flag must equal fails, and its text must contain
// words.
func (t Tools) Call(tool, arguments string, fails bool, words string) (string, []sdk.Content) {
	t.T.Helper()
	result, err := t.CallTool(t.T.Context(), &sdk.CallToolParams{Name: tool, Arguments: json.RawMessage(arguments)})
	if err != nil {
		t.T.Fatalf("%s %.200s: %v", tool, arguments, err)
	}
	text := result.Content[0].(*sdk.TextContent).Text
	if result.IsError != fails || !strings.Contains(text, words) {
		t.T.Fatalf("%s %.200s: failed: %v, want %v and %q in:\n%s", tool, arguments, result.IsError, fails, words, text)
	}
	return text, result.Content[1:]
}
