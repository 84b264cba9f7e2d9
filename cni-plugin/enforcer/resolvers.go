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
func (w *Enforcer) findResolvers() error {
	if w.resolvConf == "" {
		w.resolvers = resolvers{named: hostResolvers()}
		w.resolvers.host = w.resolvers.named
		return nil
	}
	content, err := os.ReadFile(w.resolvConf)
	if err != nil || w.resolvText != nil && bytes.Equal(content, w.resolvText) {
		return err
	}
	if _, err := w.write(resolvConfCopy, content); err != nil {
		return err
	}
	w.resolvText, w.resolvers.named = content, nameservers(content)
	if w.choice.Namespace != "" {
		if w.resolvers.host, w.resolvers.cluster = hostResolvers(), w.node.ClusterDNS; len(w.node.ClusterDNS) == 0 {
			w.resolvers.cluster = kubelet.ClusterDNS(kubelet.Args(), kubelet.ReadFile)
		}
	}
	return nil
}

// chooseResolvers settles which the gateway asks under the present policy, and returns what the operator should know.
// A pod's author can name any resolver, and one of their own could give an allowed name any address.
func (w *Enforcer) chooseResolvers() (note string) {
	r := &w.resolvers
	var known, unknown []netip.Addr
	for _, addr := range r.named {
		if w.choice.Namespace == "" || slices.Contains(r.cluster, addr) || slices.Contains(r.host, addr) {
			known = append(known, addr)
		} else {
			unknown = append(unknown, addr)
		}
	}
	if r.podsOwn = len(unknown) > 0 && len(w.node.ClusterDNS) == 0 && !w.stack.DependsOnResolvers(); r.podsOwn {
		w.stack.Place.Resolvers, r.podsAnswers = r.named, true
		return ""
	}
	for _, fallback := range [][]netip.Addr{r.cluster, r.host} {
		if len(known) == 0 {
			known = fallback
		}
	}
	if w.stack.Place.Resolvers = known; len(unknown) == 0 {
		return ""
	}
	return fmt.Sprintf("the gateway asks %s, and not the pod's resolvers %s: the cluster_dns setting lists those that are trusted", known, unknown)
}

// forgetPodsAnswers keeps the answers of a pod's own resolver from opening anything under a later, stricter policy.
// It comes after the gateway has stopped asking that resolver.
func (w *Enforcer) forgetPodsAnswers() {
	if r := &w.resolvers; r.podsAnswers && !r.podsOwn {
		r.podsAnswers = false
		w.names.clear()
		w.flows.forgetNames()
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
func (w *Enforcer) RereadResolvers() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.findResolvers()
}

// Resolvers returns those that the gateway asks.
func (w *Enforcer) Resolvers() []netip.Addr {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.stack.Place.Resolvers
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
