package enforcer

import (
	"bytes"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/host/kubelet"
)

const resolvConfCopy = "resolv.conf"

// resolvers is what the choice of the gateway's resolvers depends on.
type resolvers struct {
	// named are those in the sandbox's file.
	named []netip.Addr
	// cluster and host are the operator's. They are filled in for a pod only.
	cluster, host []netip.Addr
	// podsOwn is set while the gateway asks a resolver that is not the operator's, and podsAnswers while its answers
	// may be remembered.
	podsOwn, podsAnswers bool
}

// findResolvers reads the sandbox's file, and renews the guest's copy if that has changed. The image's own resolvers
// are not believed.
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
		if e.resolvers.host, e.resolvers.cluster = hostResolvers(), e.node.ClusterDNS; len(e.node.ClusterDNS) == 0 {
			e.resolvers.cluster = kubelet.ClusterDNS(kubelet.Args(), kubelet.ReadFile)
		}
	}
	return nil
}

// chooseResolvers settles which the gateway asks under the present policy, and returns what the operator should know.
// A pod's author can name any resolver, and one of their own could give an allowed name any address.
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
	if r.podsOwn = len(unknown) > 0 && len(e.node.ClusterDNS) == 0 && !e.stack.DependsOnResolvers(); r.podsOwn {
		e.stack.Place.Resolvers, r.podsAnswers = r.named, true
		return ""
	}
	for _, fallback := range [][]netip.Addr{r.cluster, r.host} {
		if len(known) == 0 {
			known = fallback
		}
	}
	if e.stack.Place.Resolvers = known; len(unknown) == 0 {
		return ""
	}
	return fmt.Sprintf("the gateway asks %s, and not the pod's resolvers %s: the cluster_dns setting lists those that are trusted", known, unknown)
}

// forgetPodsAnswers keeps the answers of a pod's own resolver from opening anything under a later, stricter policy.
// It comes after the gateway has stopped asking that resolver.
func (e *Enforcer) forgetPodsAnswers() {
	if r := &e.resolvers; r.podsAnswers && !r.podsOwn {
		r.podsAnswers = false
		e.names.clear()
		e.flows.forgetNames()
	}
}

func hostResolvers() (addrs []netip.Addr) {
	// Under systemd-resolved the first names only loopback.
	for _, path := range []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"} {
		if len(addrs) == 0 {
			content, _ := os.ReadFile(path) // It need not exist.
			addrs = slices.DeleteFunc(nameservers(content), netip.Addr.IsLoopback)
		}
	}
	return addrs
}

// RereadResolvers follows a change to the file that Prepare was given. The next Guard puts that in force.
func (e *Enforcer) RereadResolvers() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.findResolvers()
}

// Resolvers returns those that the gateway asks.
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
