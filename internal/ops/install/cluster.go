package install

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/agentvm/agentvm/internal/host/kubelet"
	"github.com/agentvm/agentvm/internal/sys/cmdline"
)

const k3sConfig = "/etc/rancher/k3s/config.yaml"

// detectCIDRs returns the address ranges of the cluster's pods and Services, as far as this node's files and processes show them.
func (p *plan) detectCIDRs() (ranges []netip.Prefix) {
	var args []string
	for _, name := range []string{"kube-apiserver", "kube-controller-manager", "kube-proxy"} {
		for _, daemon := range p.daemons(name) {
			args = append(args, daemon.args()...)
		}
		var pod struct {
			Spec struct {
				Containers []struct{ Command, Args []string }
			}
		}
		for _, dir := range []string{"/etc/kubernetes/manifests/", rke2.dir() + "/pod-manifests/"} {
			p.readYAML(dir+name+".yaml", &pod)
		}
		for _, container := range pod.Spec.Containers {
			args = slices.Concat(args, container.Command, container.Args)
		}
	}
	lists := slices.Concat(cmdline.FlagValues(args, "cluster-cidr"), cmdline.FlagValues(args, "service-cluster-ip-range"), p.k3sCIDRs())
	for line := range strings.Lines(p.readHint("/run/flannel/subnet.env")) {
		if key, value, _ := strings.Cut(line, "="); key == "FLANNEL_NETWORK" || key == "FLANNEL_IPV6_NETWORK" {
			lists = append(lists, value)
		}
	}
	for word := range strings.SplitSeq(strings.Join(lists, ","), ",") {
		if r, err := netip.ParsePrefix(strings.TrimSpace(word)); err == nil {
			ranges = append(ranges, r)
		}
	}
	return ranges
}

// detectDNS returns the resolvers that the kubelet gives its pods.
func (p *plan) detectDNS() (addrs []any) {
	var args []string
	if p.live() {
		args = kubelet.Args()
	}
	for _, addr := range kubelet.ClusterDNS(args, p.readHint) {
		addrs = append(addrs, addr.String())
	}
	return addrs
}

// k3sCIDRs returns the ranges of a k3s server; an agent does not know them. Flags override files, and files override defaults.
func (p *plan) k3sCIDRs() (lists []string) {
	if !p.exists("/var/lib/rancher/k3s/server") {
		return nil
	}
	// A running k3s hides its arguments, so they are read from its systemd unit.
	args := strings.FieldsFunc(p.readHint("/etc/systemd/system/k3s.service"), func(r rune) bool { return strings.ContainsRune(" \t\r\n\\'\"", r) })
	for key, standard := range map[string]string{"cluster-cidr": "10.42.0.0/16", "service-cidr": "10.43.0.0/16"} {
		values := []string{standard}
		for _, path := range append([]string{k3sConfig}, p.glob(k3sConfig+".d/*.y*ml")...) {
			var config table
			p.readYAML(path, &config)
			if config[key] != nil {
				values = strings.Fields(strings.Trim(fmt.Sprint(config[key]), "[]"))
			}
		}
		if flags := cmdline.FlagValues(args, key); len(flags) > 0 {
			values = flags
		}
		lists = append(lists, values...)
	}
	return lists
}

// readHint reads a file that detection can do without, so an unreadable file counts as empty.
func (p *plan) readHint(path string) string {
	content, _ := p.read(path)
	return content
}

func (p *plan) readYAML(path string, into any) { _ = yaml.Unmarshal([]byte(p.readHint(path)), into) }

// outermost sorts ranges, and drops each range that lies inside another.
func outermost(ranges []netip.Prefix) (kept []netip.Prefix) {
	for i, r := range ranges {
		ranges[i] = r.Masked()
	}
	slices.SortFunc(ranges, netip.Prefix.Compare)
	for _, r := range ranges {
		if !slices.ContainsFunc(kept, r.Overlaps) {
			kept = append(kept, r)
		}
	}
	return kept
}
