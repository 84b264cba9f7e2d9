package enforcer

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

func TestNamesStayBounded(t *testing.T) {
	var n names
	for i := range 5 * maxRecent {
		n.learn(fmt.Sprint(i, ".test"), []netip.Addr{netip.AddrFrom4([4]byte{10, 0, byte(i >> 8), byte(i)}), netip.IPv6Loopback()})
	}
	if got, _ := n.of(netip.IPv6Loopback()); len(n.byAddr.young)+len(n.byAddr.old) > 2*maxRecent || len(got) != namesPerAddress || got[0] != fmt.Sprint(5*maxRecent-1, ".test") {
		t.Errorf("%d addresses, and one has %s", len(n.byAddr.young)+len(n.byAddr.old), got)
	}
}

func TestNameOpensItsAddressForAsLongAsItLeadsThere(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		defer near.Close() //nolint:errcheck // It only ends the peers.
		g, handlers, leads, asked := &gateway{client: rpc.NewClient(near)}, rpc.Handlers{}, true, 0
		protocol.Recheck.Handle(handlers, func(policy.Target) (bool, error) {
			asked++
			return leads, nil
		})
		go rpc.ServeConn(far, handlers)

		e := &Enforcer{node: settings.Default(), stack: *stackOf(t, "allow: ['db.test:5432', web.test]")}
		f := flow{protocol: unix.IPPROTO_TCP, to: netip.MustParseAddrPort("198.51.100.1:5432")}
		e.names.learn("db.test", []netip.Addr{f.to.Addr()})
		e.names.learn("web.test", []netip.Addr{f.to.Addr()})
		for _, step := range []struct {
			after       time.Duration
			leads, open bool
			asked       int
		}{{nameLifetime - 1, true, true, 0}, {1000 * time.Hour, true, true, 1}, {time.Hour, false, true, 1}, {time.Hour, false, false, 2}, {time.Hour, true, false, 2}} {
			time.Sleep(step.after)
			leads = step.leads
			e.recheck(g, e.expiredNames(f), f.to.Addr())
			if mark, r := judge(&e.stack, f, e.namesOf(f.to.Addr())); (mark == rules.Direct) != step.open || asked != step.asked {
				t.Errorf("%+v: %d questions, and %+v", step, asked, r)
			}
		}
	})
}

func TestPodCannotChooseTheResolversThatThePolicyDependsOn(t *testing.T) {
	list := func(texts ...string) (addrs []netip.Addr) {
		for _, text := range texts {
			addrs = append(addrs, netip.MustParseAddr(text))
		}
		return addrs
	}
	cluster, host, own := list("10.96.0.10"), list("192.168.0.1"), list("203.0.113.66")
	const byName, public, credential = "allow: [a.test]", "allow: [public]", "allow: [public]\ncredentials: [{env: A, file: /a, hosts: [a.test]}]"
	for _, c := range []struct {
		namespace, policy              string
		setting, kubelets, named, want []netip.Addr
	}{
		{"pods", public, cluster, cluster, slices.Concat(own, cluster), cluster},
		{"pods", byName, cluster, cluster, own, cluster},
		{"pods", byName, nil, cluster, own, cluster},
		{"pods", byName, nil, cluster, slices.Concat(own, host), host},
		{"pods", byName, nil, cluster, cluster, cluster},
		{"pods", byName, nil, nil, own, host},
		{"pods", credential, nil, nil, own, host},
		{"pods", public, nil, cluster, own, own},
		{"", byName, cluster, nil, own, own},
	} {
		e := &Enforcer{choice: policy.Choice{Namespace: c.namespace}, stack: *stackOf(t, c.policy), resolvers: resolvers{named: c.named, cluster: c.kubelets, host: host}}
		e.node.ClusterDNS = c.setting
		if note := e.chooseResolvers(); !slices.Equal(e.Resolvers(), c.want) || (note == "") != slices.Equal(c.named, c.want) {
			t.Errorf("%+v: it asks %v, and notes %q", c, e.Resolvers(), note)
		}
	}
}
