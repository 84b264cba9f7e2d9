package api_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
)

// web puts a server on port 80 of every sandbox.
func (r *rig) web(handler http.HandlerFunc) {
	s := httptest.NewServer(handler)
	r.Cleanup(s.Close)
	r.fake.Web = s.Listener.Addr().String()
}

func TestProxyPassesRequestsWithoutCredentials(t *testing.T) {
	r := newRig(t)
	r.web(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.WriteHeader(http.StatusTeapot)
		_, _ = fmt.Fprintln(w, r.Method, r.Host, r.RequestURI, string(body), r.Header["Authorization"], r.Header["Cookie"])
	})
	alice := r.serve().alice
	container := alice.Create()
	port := container + "/ports/80"
	r.equal("a request", alice.Want(418, "PUT "+port+"/a%2Fb/c%20d/?x=1;2&y", "body", "Cookie", "a=b").Body, "PUT localhost:80 /a%2Fb/c%20d/?x=1;2&y body [] []\n")
	r.equal("with its own credentials", alice.Want(418, "GET "+port+"/", "", "X-Sandbox-Authorization", "Basic a", "X-Sandbox-Cookie", "c=d").Body,
		"GET localhost:80 /  [Basic a] [c=d]\n")
	r.equal("a closed port", alice.Want(502, "GET "+container+"/ports/81/", "").Get("error.code"), "port_unreachable")
	for _, bad := range []string{"0", "65536", "http"} {
		alice.Want(400, "GET "+container+"/ports/"+bad+"/", "")
	}
}

func TestProxiedPagesCannotActAsTheAPI(t *testing.T) {
	r := newRig(t)
	forbidden := []string{"Set-Cookie", "Access-Control-Allow-Origin", "Service-Worker-Allowed", "Clear-Site-Data", "Refresh", "X-Accel-Redirect"}
	r.web(func(w http.ResponseWriter, r *http.Request) {
		for _, name := range forbidden {
			w.Header().Set(name, "a=b")
		}
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Set("Location", r.Header.Get("To"))
		w.WriteHeader(http.StatusTemporaryRedirect)
	})
	alice := r.serve().alice
	port := alice.Create() + "/ports/80"
	for to, want := range map[string]string{
		"next?a=b": "/dir/next?a=b", "/top/": "/top/", "http://localhost:80/a%2Fb": "/a%2Fb", "../../../../../containers": "/containers",
		"/%2e%2e/%2E%2e/x": "/x", `/..\..\x`: "/..%5C..%5Cx", alice.URL + "/containers": "", "//other.example/": "",
	} {
		h := alice.Want(307, "GET "+port+"/dir/page", "", "To", to).Header
		if want == "" {
			r.equal(to, h.Get("Location")+"|"+h.Get("X-Sandbox-Location"), "|"+to)
		} else {
			r.equal(to, h.Get("Location"), "/v1"+port+want)
		}
		for _, name := range forbidden {
			r.equal(name, h.Get(name), "")
		}
		r.equal("the cookie", h.Get("X-Sandbox-Set-Cookie"), "a=b")
		r.equal("the policy", h.Get("Content-Security-Policy"), "sandbox allow-scripts allow-forms")
	}
}

func TestProxyCarriesWebSockets(t *testing.T) {
	t.Parallel()
	r := newRig(t, `limits.stall = "1s"`)
	r.web(func(w http.ResponseWriter, r *http.Request) {
		if conn, err := websocket.Accept(w, r, nil); err == nil {
			kind, data, _ := conn.Read(t.Context())
			_ = conn.Write(t.Context(), kind, []byte(strings.ToUpper(string(data))+r.Header.Get("Authorization")))
			_ = conn.CloseNow()
		}
	})
	alice := r.serve().alice
	conn := alice.Socket(alice.Create() + "/ports/80/live")
	time.Sleep(1500 * time.Millisecond) // A socket may be quiet for longer than a request may stall.
	r.equal("the echo", r.exchange(conn, "hello"), "HELLO")
}
