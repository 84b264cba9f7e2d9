package api_test

import (
	"errors"
	"io"
	"net"
	"net/http"
	"syscall"
	"testing"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/test/apitest"
)

func (r *rig) hungUp(what string, conn net.Conn) {
	r.Helper()
	if _, err := io.ReadAll(conn); err != nil && !errors.Is(err, syscall.ECONNRESET) {
		r.Fatalf("%s is still open: %v", what, err)
	}
}

// withoutReuse disables keep-alive, so that the test's idle connections do not count against the limit.
func withoutReuse(c apitest.Client) apitest.Client {
	c.Transport = &http.Transport{DisableKeepAlives: true}
	return c
}

func TestConnectionsWithoutATokenGiveWayOldestFirst(t *testing.T) {
	r := newRig(t, `limits = {connections = 2, stall = "1h"}`)
	alice := r.serve().alice
	stranger := alice
	stranger.Token = "wrong"
	older, newer := r.begin(stranger, "GET /containers", ""), r.begin(alice, "GET /containers", "")
	r.equal("a request at the limit", r.status(r.begin(alice, "GET /containers", "\r\n")), 200)
	_, err := io.WriteString(newer, "\r\n")
	r.check(err)
	r.equal("the newer connection's request", r.status(newer), 200)
	r.hungUp("the older connection", older)
}

func TestIdleConnectionsGiveWay(t *testing.T) {
	r := newRig(t, `limits.connections = 1`)
	alice := withoutReuse(r.serve().alice)
	idle := r.begin(alice, "GET /containers", "\r\n")
	r.equal("the first request", r.status(idle), 200)
	r.eventually("there is room", func() bool { return alice.Do("GET /containers", "").Status == 200 })
	r.hungUp("the idle connection", idle)
}

func TestConnectionsInUseAreKeptAndBounded(t *testing.T) {
	r := newRig(t, `limits.connections = 2`)
	r.fake.Terminal = newEchoTerminal
	box, err := r.fake.Create(t.Context(), backend.Spec{Owner: "alice"})
	r.check(err)
	alice, terminal := withoutReuse(r.serve().alice), "/containers/"+box.ID+"/terminal"
	first, second := alice.Socket(terminal), alice.Socket(terminal)
	r.exchange(first, "")
	r.exchange(second, "")
	r.equal("the status over the limit", alice.Do("GET /containers", "").Status, 0)
	r.equal("the first terminal", r.exchange(first, "ls"), "ls")

	r.check(second.CloseNow())
	r.eventually("a closed terminal leaves room", func() bool { return alice.Do("GET /containers", "").Status == 200 })
}
