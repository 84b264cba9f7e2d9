package enforcer

import (
	"bytes"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/host/kubelet"
	"github.com/agentvm/agentvm/internal/policy"
)

const resolvConfCopy = "resolv.conf"

// resolvers is the state from which the gateway's resolvers are chosen.
type resolvers struct {
	// named are the resolvers in the sandbox's resolv.conf.
	named []netip.Addr
	// cluster and host are the resolvers that the operator controls. They matter only for a pod.
	cluster, host []netip.Addr
	// usingPods is set while the gateway uses resolvers that the pod chose, and podAnswersKept until their answers are forgotten.
	usingPods, podAnswersKept bool
}

// findResolvers reads the sandbox's resolv.conf, and updates the guest's copy. The image's resolv.conf is never trusted.
func (e *Enforcer) findResolvers() error {
	if e.resolvConf == "" {
		e.resolvers = resolvers{named: hostResolvers()}
		e.resolvers.host = e.resolvers.named
		return nil
	}
	content, err := os.ReadFile(e.resolvConf)
	if err != nil || e.resolvText != nil && bytes.Equal(content, e.resolvText) {
		return err
	}
	if _, err := e.write(resolvConfCopy, content); err != nil {
		return err
	}
	e.resolvText, e.resolvers.named = content, nameservers(content)
	if e.choice.Namespace != "" {
		e.resolvers.host, e.resolvers.cluster = hostResolvers(), e.node.ClusterDNS
		if len(e.node.ClusterDNS) == 0 {
			e.resolvers.cluster = kubelet.ClusterDNS(kubelet.Args(), kubelet.ReadFile)
		}
	}
	return nil
}

// chooseResolvers picks the gateway's resolvers under the current policy, and returns a warning for the operator, if any. A pod's
// author can name any resolver, and a resolver that they control could give an allowed name any address.
func (e *Enforcer) chooseResolvers() (note string) {
	r := &e.resolvers
	var known, unknown []netip.Addr
	for _, addr := range r.named {
		if e.choice.Namespace == "" || slices.Contains(r.cluster, addr) || slices.Contains(r.host, addr) {
			known = append(known, addr)
		} else {
			unknown = append(unknown, addr)
		}
	}
	r.usingPods = len(unknown) > 0 && len(e.node.ClusterDNS) == 0 && !e.stack.DependsOnResolvers()
	if r.usingPods {
		e.stack.Place.Resolvers, r.podAnswersKept = r.named, true
		return ""
	}
	for _, fallback := range [][]netip.Addr{r.cluster, r.host} {
		if len(known) == 0 {
			known = fallback
		}
	}
	e.stack.Place.Resolvers = known
	if len(unknown) == 0 {
		return ""
	}
	return fmt.Sprintf("the gateway asks %s, and not the pod's resolvers %s: the cluster_dns setting lists those that are trusted", known, unknown)
}

// forgetStaleAnswers forgets the answers that the gateway would no longer give, so that they open nothing under the new policy:
// those of a pod's resolver that is no longer used, and those for a name whose rewrite has changed. Call it after the gateway
// has the new policy.
func (e *Enforcer) forgetStaleAnswers() {
	fromPod, before := e.resolvers.podAnswersKept && !e.resolvers.usingPods, e.answeredUnder
	e.resolvers.podAnswersKept, e.answeredUnder = e.resolvers.usingPods, e.stack
	isStale := func(name string) bool { return fromPod || before.Rewrite(name) != e.stack.Rewrite(name) }
	e.names.forgetAll(isStale)
	e.flows.forgetNames(func(f flow, name string) bool {
		// A stale name can no longer allow an open connection, but can still deny it.
		return isStale(name) && !e.stack.Decide(policy.Target{Name: name, Addr: f.to.Addr(), Port: f.to.Port()}).Final
	})
}

func hostResolvers() (addrs []netip.Addr) {
	// Under systemd-resolved, /etc/resolv.conf names only a loopback address.
	for _, path := range []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"} {
		if len(addrs) == 0 {
			content, _ := os.ReadFile(path) // It need not exist.
			addrs = slices.DeleteFunc(nameservers(content), netip.Addr.IsLoopback)
		}
	}
	return addrs
}

// RereadResolvers rereads the resolv.conf that was passed to Prepare. The next call of Guard applies any change.
func (e *Enforcer) RereadResolvers() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.findResolvers()
}

// Resolvers returns the DNS servers that the gateway uses.
func (e *Enforcer) Resolvers() []netip.Addr {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.stack.Place.Resolvers
}

func nameservers(resolvConf []byte) (addrs []netip.Addr) {
	for line := range strings.Lines(string(resolvConf)) {
		if words := strings.Fields(line); len(words) >= 2 && words[0] == "nameserver" {
			if addr, err := netip.ParseAddr(words[1]); err == nil {
				addrs = append(addrs, addr.Unmap())
			}
		}
	}
	return addrs
}
