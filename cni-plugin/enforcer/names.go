package enforcer

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/policy"
)

const (
	// nameLifetime is longer than most TTLs, because programs keep addresses for longer than they are told. After it,
	// a name is looked up again before it opens a connection.
	nameLifetime    = 2 * time.Hour
	namesPerAddress = 8
	// forever is the lifetime of entries that only newer entries displace.
	forever = 100 * 365 * 24 * time.Hour
	// recheckTimeout is longer than the gateway's lookup timeout.
	recheckTimeout = 15 * time.Second
)

// names remembers which allowed names the gateway has resolved to each address.
type names struct {
	mu     sync.Mutex
	byAddr recent[netip.Addr, []lookup] // guarded by mu
}

type lookup struct {
	name string
	at   time.Time
}

func (n *names) learn(name string, addrs []netip.Addr) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, addr := range addrs {
		n.put(name, addr)
	}
}

// renew restarts a name's lifetime, unless a change of policy has made the enforcer forget the name meanwhile.
func (n *names) renew(name string, addr netip.Addr) {
	n.mu.Lock()
	defer n.mu.Unlock()
	known, _ := n.byAddr.get(addr)
	if slices.ContainsFunc(known, func(l lookup) bool { return l.name == name }) {
		n.put(name, addr)
	}
}

func (n *names) put(name string, addr netip.Addr) {
	others := n.without(name, addr)
	n.byAddr.young[addr] = append([]lookup{{name, time.Now()}}, others[:min(len(others), namesPerAddress-1)]...)
}

func (n *names) forget(name string, addr netip.Addr) {
	n.mu.Lock()
	defer n.mu.Unlock()
	others := n.without(name, addr)
	n.byAddr.young[addr] = others
}

func (n *names) without(name string, addr netip.Addr) []lookup {
	n.byAddr.age(forever)
	known, _ := n.byAddr.get(addr)
	return slices.DeleteFunc(slices.Clone(known), func(l lookup) bool { return l.name == name })
}

// forgetAll forgets the names that match, at every address.
func (n *names) forgetAll(match func(name string) bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, generation := range []map[netip.Addr][]lookup{n.byAddr.young, n.byAddr.old} {
		for addr, known := range generation {
			generation[addr] = slices.DeleteFunc(slices.Clone(known), func(l lookup) bool { return match(l.name) })
		}
	}
}

// of lists an address's names, latest first. The expired names are older than nameLifetime.
func (n *names) of(addr netip.Addr) (current, expired []string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	known, _ := n.byAddr.get(addr)
	for _, l := range known {
		if time.Since(l.at) < nameLifetime {
			current = append(current, l.name)
		} else {
			expired = append(expired, l.name)
		}
	}
	return current, expired
}

// namesOf lists the names by which a connection to an address is judged.
func (e *Enforcer) namesOf(addr netip.Addr) []string {
	current, _ := e.names.of(addr)
	return append(current, e.stack.Place.Hosts.Names(addr)...)
}

// SetHosts sets the entries that the container's creator added to /etc/hosts.
func (e *Enforcer) SetHosts(hosts policy.Hosts) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stack.Place.Hosts = hosts
	if e.queue == nil {
		return nil
	}
	return e.configureGateway()
}

// expiredNames lists the expired names that would allow a flow, if the flow is refused without them.
func (e *Enforcer) expiredNames(f flow) []string {
	_, expired := e.names.of(f.to.Addr())
	if len(expired) == 0 {
		return nil
	}
	current := e.namesOf(f.to.Addr())
	if mark, _ := judge(&e.stack, f, current); mark != rules.Refuse {
		return nil
	}
	return slices.DeleteFunc(expired, func(name string) bool {
		mark, _ := judge(&e.stack, f, append(slices.Clone(current), name))
		return mark != rules.Direct
	})
}

// recheck renews the first name that still resolves to addr, and forgets the names that no longer do. A program that looked a
// name up once can thus connect for as long as the address stays right. It runs without e.mu.
func (e *Enforcer) recheck(g *gateway, names []string, addr netip.Addr) {
	for _, name := range names {
		stillResolves, err, _ := e.rechecks.Do(fmt.Sprint(name, " ", addr), func() (any, error) {
			ctx, cancel := context.WithTimeout(context.Background(), e.node.Deadline(recheckTimeout))
			defer cancel()
			return protocol.Recheck.Call(ctx, g.client, policy.Target{Name: name, Addr: addr})
		})
		switch {
		case err != nil: // The connection is refused, and the next attempt asks again.
		case stillResolves.(bool):
			e.names.renew(name, addr)
			return
		default:
			e.names.forget(name, addr)
		}
	}
}
