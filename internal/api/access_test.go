package api_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/api"
	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/openai"
	"github.com/agentvm/agentvm/internal/api/tokens"
	"github.com/agentvm/agentvm/test/apitest"
)

func TestDocumentHasExactlyTheRoutes(t *testing.T) {
	r := newRig(t)
	doc, err := apitest.Document()
	r.check(err)
	var documented []string
	for route, item := range doc.Paths.Map() {
		for method := range item.Operations() {
			documented = append(documented, method+" "+route)
		}
	}
	r.equal("the routes", slices.Sorted(slices.Values(api.Routes())), slices.Sorted(slices.Values(documented)))

	alice := r.serve().alice
	r.equal("the served document is the file", alice.Want(200, "GET /openapi.yaml", "").Body == string(openai.OpenAPI), true)
	r.equal("an unknown route", alice.Want(404, "GET /files", "").Get("error.code"), "not_found")
	r.equal("the methods", alice.Want(405, "PUT /containers", "").Header.Get("Allow"), "GET, POST")
}

func TestEveryRouteWantsAToken(t *testing.T) {
	r := newRig(t)
	alice := r.serve().alice
	container, nobody := furnished(alice), alice
	nobody.Token = ""
	for _, route := range api.Routes() {
		nobody.Want(401, strings.ReplaceAll(route, "/containers/{container_id}", container), "")
	}
	for _, header := range []string{
		"Bearer", "Bearer avm_", "Bearer avm_alice_", "Bearer avm_local_x", "Bearer sk-123", "Basic " + alice.Token, "Bearer " + alice.Token + "A",
		"Bearer " + strings.Replace(alice.Token, "alice", "bob", 1), "Bearer " + strings.Replace(alice.Token, "alice", "./alice", 1),
	} {
		r.equal(header, nobody.Want(401, "GET /containers", "", "Authorization", header).Get("error.code"), "invalid_api_key")
	}
	nobody.Want(200, "GET /containers", "", "Authorization", "bearer  "+alice.Token)
}

func TestTokensChangeWithoutARestart(t *testing.T) {
	r := newRig(t)
	alice, store := r.serve().alice, tokens.Store(r.settings.TokenDir)
	container := alice.Create()
	renewed, err := store.Create("alice", true)
	r.check(err)
	alice.Want(401, "GET "+container, "")
	alice.Token = renewed
	alice.Want(200, "GET "+container, "")
	r.check(store.Remove("alice"))
	alice.Want(401, "GET "+container, "")
}

func TestTokensAreKeptApart(t *testing.T) {
	r := newRig(t)
	r.web(func(http.ResponseWriter, *http.Request) {})
	s := r.serve()
	container := furnished(s.alice)
	s.alice.Want(200, "GET "+container+"/ports/80/", "") // This leaves a connection for reuse.
	s.alice.Want(200, "POST "+container+"/suspend", "")
	for _, request := range containerRoutes(container) {
		s.bob.Want(404, request[0], request[1], request[2:]...)
	}
	s.alice.Want(200, "GET /containers", "")
	s.bob.Want(400, "GET /containers?after="+path.Base(container), "")
	r.equal("bob's list", s.bob.Want(200, "GET /containers", "").Get("data.#"), 0)

	tools, id := s.bob.MCP(""), `"sandbox_id":"`+path.Base(container)+`"}`
	for tool, arguments := range map[string]string{
		"run_code": `{"code":"1",`, "run_command": `{"command":"true",`, "check_command": `{"command_id":"cmd_1",`, "read_file": `{"path":"a.txt",`,
		"write_file": `{"path":"b","content":"",`, "list_files": "{", "fork_sandbox": "{", "delete_sandbox": "{",
	} {
		tools.Call(tool, arguments+id, true, "not found")
	}
	tools.Call("list_sandboxes", "{}", false, "No sandboxes")
	r.equal("alice's sandbox", r.box(container).Status, backend.Suspended)
}

func TestForeignOriginsAreRefused(t *testing.T) {
	r := newRig(t, `origins = ["https://app.example"]`)
	alice := r.serve().alice
	container := furnished(alice)
	for _, origin := range []string{"null", "https://other.example", "http://app.example"} {
		for _, request := range append(containerRoutes(container), []string{"POST /mcp", "{}"}) {
			alice.Want(403, request[0], request[1], append(request[2:], "Origin", origin)...)
		}
	}
	alice.Want(200, "GET "+container, "", "Origin", "https://app.example")
	alice.Want(200, "GET "+container, "", "Origin", strings.TrimSuffix(alice.URL, openai.Base))
}

func TestFailuresOfTheNodeAreNotShown(t *testing.T) {
	r := newRig(t)
	r.fake.Creating = func() error { return errors.New("open /var/lib/private") }
	alice := r.serve().alice
	a := alice.Want(500, "POST /containers", `{"name":"a"}`)
	r.equal("the message", a.Get("error.message"), "the server failed; its log has the reason, under "+a.Header.Get("X-Request-Id"))
	text, _ := alice.MCP("").Call("run_code", `{"code":"1"}`, true, "")
	r.equal("the tool's message", text, "the server failed; its log has the reason")
}

func TestUnixSocketIsPrivateAndNeedsNoToken(t *testing.T) {
	r := newRig(t)
	socket := t.TempDir() + "/s"
	r.settings.Listen = "unix:" + socket
	stale, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	r.check(err)
	stale.SetUnlinkOnClose(false)
	r.check(stale.Close())

	c := r.serve().alice
	info, err := os.Stat(socket)
	r.check(err)
	r.equal("the mode", info.Mode().Perm(), "-rw-------")
	_, _, err = api.Listen(&r.settings)
	r.contains("a second server", err.Error(), "another server")

	c.URL, c.Transport = "http://localhost/v1", &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return net.Dial("unix", socket) }}
	for token, name := range map[string]string{"": "local", "unused": "local", c.Token: "alice"} {
		c.Token = token
		r.equal("the owner", c.Want(200, "GET /usage", "").Get("token"), name)
	}
	c.Token = "avm_alice_WRONG"
	c.Want(401, "GET /usage", "")
}

func TestUnsafeAddressesAreRefused(t *testing.T) {
	r := newRig(t)
	for address, want := range map[string]string{
		"0.0.0.0:0": "in the clear", "[::]:0": "in the clear", "8080": "HOST:PORT", "localhost:": "HOST:PORT", "unix:": "path", "unix:@a": "path",
	} {
		r.settings.Listen = address
		if _, _, err := api.Listen(&r.settings); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v, want %q", address, err, want)
		}
	}
	r.settings.Listen = ":0"
	r.contains("the address of a port alone", r.serve().alice.URL, "http://127.0.0.1:")
}

func TestTLS(t *testing.T) {
	r := newRig(t)
	donor := httptest.NewTLSServer(nil)
	donor.Close()
	key, err := x509.MarshalPKCS8PrivateKey(donor.TLS.Certificates[0].PrivateKey)
	r.check(err)
	r.settings.TLSCert, r.settings.TLSKey = t.TempDir()+"/cert", t.TempDir()+"/key"
	_, _, err = api.Listen(&r.settings)
	r.contains("without the files", err.Error(), "tls_cert")
	r.check(os.WriteFile(r.settings.TLSCert, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: donor.Certificate().Raw}), 0o600))
	r.check(os.WriteFile(r.settings.TLSKey, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))

	alice, roots := r.serve().alice, x509.NewCertPool()
	roots.AddCert(donor.Certificate())
	alice.Transport = &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}
	r.contains("the address", alice.URL, "https://")
	alice.Create()
	r.check(os.WriteFile(r.settings.TLSCert, []byte("half written"), 0o600))
	alice.Create()
	alice.Token = ""
	alice.Want(401, "GET /containers", "")
}
