//go:build e2e

package e2e

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/backend/containerd"
	"github.com/agentvm/agentvm/test/e2e/world"
)

func TestCoreDomainsAndSecrets(t *testing.T) {
	r := onCore(t, containerd.Config{})
	w := r.startWorld()
	const secret = "the-real-secret"
	network := backend.Network{
		Widest:         r.policy(fmt.Sprintf("allow: [\"*.test\"]\ndeny: [denied.wide.test]\ntrust: [%s]", r.write(r.TempDir()+"/ca.pem", string(w.CA)))),
		Policy:         r.policy("allow: [api.test, other.test, unlisted.test, \"*.wide.test\"]"),
		AllowedDomains: []string{"outside.test"},
		Secrets:        []backend.Secret{{Domain: "api.test", Name: "TOKEN", Value: secret}},
	}
	r.refused("a domain beyond the policy", coreError(r.Create(r.ctx, backend.Spec{Owner: "alice", Image: python, Network: network})), backend.ErrForbidden)
	network.AllowedDomains = []string{"api.test", "other.test", "*.wide.test"}
	parent := r.newBox(backend.Spec{Image: python, Network: network})
	placeholder := r.shell(parent, `for url in https://api.test/parent http://other.test/plain http://a.wide.test/ http://denied.wide.test/ http://unlisted.test/; do
		curl -so /dev/null -H "Authorization: Bearer $(echo $TOKEN | cut -c1-60)" $url || true; done; echo $TOKEN`)
	r.contains("the guest's variable", placeholder, "placeholder")
	r.equal("the requests", requests(w), lines("GET https://api.test/parent "+secret, "GET http://other.test/plain "+placeholder, "GET http://a.wide.test/ "+placeholder))
	r.equal("the secret in the container's record or policy", strings.Contains(r.must("ctr", "container", "info", parent.ID)+read("/etc/agentvm/policies/"+parent.ID+".yaml"), secret), false)
	info, err := os.Stat(glob(stateDir + "/api/*/secrets/TOKEN")[0])
	r.check(err)
	r.equal("the mode of the secret's file", info.Mode(), os.FileMode(0o600))

	fork := r.forkBox(parent)
	r.check(r.Delete(r.ctx, parent))
	r.shell(fork, `curl -fsS -H "Authorization: Bearer `+placeholder+`" https://api.test/fork; ! curl -fs http://unlisted.test/`)
	r.equal("the fork's requests", requests(w), "GET https://api.test/fork "+secret)
}

func TestCoreSandboxesReachNeitherEachOtherNorTheNode(t *testing.T) {
	r := onCore(t, containerd.Config{Subnet: "10.88.7.0/24"})
	r.startWorld()
	listener, err := net.Listen("tcp", ":0")
	r.check(err)
	server := &http.Server{Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})}
	go server.Serve(listener) //nolint:errcheck // It ends when it is closed.
	r.Cleanup(func() { _ = server.Close() })
	port := fmt.Sprint(":", listener.Addr().(*net.TCPAddr).Port)

	open := backend.Spec{Network: backend.Network{Widest: "open"}}
	one, other := r.newBox(open), r.newBox(open)
	address := r.shell(one, `echo up >index.html; httpd -p 8000; ip -4 -o addr show eth0 | awk -F '[ /]+' '{print $4}'`)
	r.equal("the node's answer from the sandbox", r.must("curl", "-fsS", "http://"+address+":8000/"), "up")
	r.must("curl", "-fsS", "http://10.88.7.1"+port, "http://"+world.Node+port)
	r.equal("what another sandbox reaches", r.shell(other, fmt.Sprintf(`for host in %s:8000 10.88.7.1%s %s%[2]s %[4]s/whoami; do
		wget -qO- http://$host 2>/dev/null || echo refused; done`, address, port, world.Node, "site.test")), "refused\nrefused\nrefused\n"+world.Node)
}
