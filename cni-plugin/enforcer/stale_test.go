package enforcer

import (
	"net"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

const allowDB = "allow: ['db.test:5432']"

var dbFlow = flow{protocol: unix.IPPROTO_TCP, to: netip.MustParseAddrPort("198.51.100.1:5432")}

// podWithOpenFlow returns the enforcer of a pod that has looked up db.test under a policy, and has connected to the answer.
func podWithOpenFlow(t *testing.T, body string, ownResolver bool) *Enforcer {
	e := &Enforcer{node: settings.Default(), choice: policy.Choice{Namespace: "pods"}, flows: newFlows(nil, nil)}
	e.resolvers.named = []netip.Addr{netip.MustParseAddr("198.51.100.53")}
	if !ownResolver {
		e.resolvers.cluster = e.resolvers.named
	}
	switchPolicy(t, e, body)
	e.names.learn("db.test", []netip.Addr{dbFlow.to.Addr()})
	e.flows.open[dbFlow] = &openFlow{names: e.namesOf(dbFlow.to.Addr())}
	return e
}

// switchPolicy takes the steps of SetPolicy that need no network namespace.
func switchPolicy(t *testing.T, e *Enforcer, body string) {
	e.stack = *stackOf(t, body)
	e.chooseResolvers()
	e.forgetStaleAnswers()
}

func TestAnswerOpensItsAddressOnlyWhileThePolicyWouldGiveIt(t *testing.T) {
	const public, rewrite = "allow: [public]", "\nrewrite: {db.test: 198.51.100.1}"
	for name, c := range map[string]struct {
		before, after        string
		ownResolver, allowed bool
	}{
		"the name stays":                    {before: allowDB, after: allowDB, allowed: true},
		"the name is removed":               {before: allowDB, after: "allow: ['other.test:5432']"},
		"the port is removed":               {before: allowDB, after: "allow: [db.test]"},
		"the cluster's resolver answered":   {before: public, after: allowDB, allowed: true},
		"the pod's resolver answered":       {before: public, after: allowDB, ownResolver: true},
		"the rewrite stays":                 {before: allowDB + rewrite, after: allowDB + rewrite, allowed: true},
		"the rewrite is removed":            {before: allowDB + rewrite, after: allowDB},
		"a rewrite is added":                {before: allowDB, after: allowDB + "\nrewrite: {db.test: mirror.test}"},
		"another name's rewrite is added":   {before: allowDB, after: allowDB + "\nrewrite: {a.test: mirror.test}", allowed: true},
		"the address is allowed on its own": {before: allowDB + rewrite, after: public, allowed: true},
	} {
		e := podWithOpenFlow(t, c.before, c.ownResolver)
		switchPolicy(t, e, c.after)
		if mark, r := judge(&e.stack, dbFlow, e.namesOf(dbFlow.to.Addr())); (mark == rules.Direct) != c.allowed {
			t.Errorf("%s: a new connection gets %+v", name, r)
		}
		if r := e.rejudge(dbFlow, e.flows.open[dbFlow].names); (r.Verdict == audit.Allow) != c.allowed {
			t.Errorf("%s: the open connection gets %+v", name, r)
		}
	}
}

func TestStaleNameStillDeniesItsOpenConnection(t *testing.T) {
	e := podWithOpenFlow(t, allowDB+"\nrewrite: {db.test: 198.51.100.1}", false)
	switchPolicy(t, e, "allow: [public]\ndeny: ['db.test:5432']")
	if r := e.rejudge(dbFlow, e.flows.open[dbFlow].names); r.Verdict != audit.Deny {
		t.Errorf("the open connection gets %+v", r)
	}
}

func TestRecheckDoesNotBringBackAStaleAnswer(t *testing.T) {
	e := podWithOpenFlow(t, "allow: [public]", true)
	near, far := net.Pipe()
	defer near.Close() //nolint:errcheck // It only ends the peers.
	handlers := rpc.Handlers{}
	protocol.Recheck.Handle(handlers, func(policy.Target) (bool, error) {
		e.mu.Lock()
		defer e.mu.Unlock()
		switchPolicy(t, e, allowDB)
		return true, nil
	})
	go rpc.ServeConn(far, handlers)
	e.recheck(&gateway{client: rpc.NewClient(near)}, []string{"db.test"}, dbFlow.to.Addr())
	e.mu.Lock()
	defer e.mu.Unlock()
	if names := e.namesOf(dbFlow.to.Addr()); len(names) > 0 || !e.stack.DependsOnResolvers() {
		t.Errorf("the address has the names %s", names)
	}
}
