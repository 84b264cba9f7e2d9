// Package kubelet finds out which resolvers the node's kubelet gives its pods.
package kubelet

import (
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/agentvm/agentvm/internal/sys/cmdline"
)

// usualConfigs are the kubelet configuration files of kubeadm, k3s and RKE2, the fallback if the arguments name no resolver.
var usualConfigs = []string{
	"/var/lib/kubelet/config.yaml",
	"/var/lib/rancher/k3s/agent/etc/kubelet.conf.d/00-k3s-defaults.conf",
	"/var/lib/rancher/rke2/agent/etc/kubelet.conf.d/00-rke2-defaults.conf",
}

// Args returns the running kubelet's command line, or nil. It ignores processes in containers and those not run by root, because
// any process can call itself kubelet.
func Args() (args []string) {
	namespace, _ := os.Readlink("/proc/self/ns/pid")
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		dir := "/proc/" + entry.Name() + "/"
		if ReadFile(dir+"comm") != "kubelet\n" {
			continue
		}
		pidNamespace, _ := os.Readlink(dir + "ns/pid")
		if pidNamespace == namespace && strings.Contains(ReadFile(dir+"status"), "\nUid:\t0\t0\t") {
			args = append(args, strings.Split(ReadFile(dir+"cmdline"), "\x00")...)
		}
	}
	return args
}

// ReadFile returns a file's content, or "" if it cannot be read.
func ReadFile(path string) string {
	content, _ := os.ReadFile(path)
	return string(content)
}

// ClusterDNS returns the cluster's resolvers. It uses the kubelet's precedence: the flag, the drop-in files from last to first,
// and then the main configuration file.
func ClusterDNS(args []string, read func(path string) string) (addrs []netip.Addr) {
	var dropIns []string
	for _, dir := range cmdline.FlagValues(args, "config-dir") {
		found, _ := filepath.Glob(filepath.Join(dir, "*.conf")) // A malformed pattern matches nothing.
		dropIns = append(dropIns, found...)
	}
	slices.Reverse(dropIns)
	words := cmdline.FlagValues(args, "cluster-dns")
	for _, path := range slices.Concat(dropIns, cmdline.FlagValues(args, "config"), usualConfigs) {
		if len(words) > 0 {
			break
		}
		var config struct {
			ClusterDNS []string `yaml:"clusterDNS"`
		}
		_ = yaml.Unmarshal([]byte(read(path)), &config) // A missing or invalid file names no resolver.
		words = config.ClusterDNS
	}
	for word := range strings.SplitSeq(strings.Join(words, ","), ",") {
		if addr, err := netip.ParseAddr(strings.TrimSpace(word)); err == nil {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}
