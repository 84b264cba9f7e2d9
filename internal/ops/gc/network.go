package gc

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"

	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/sys/filelock"
)

// leasesDir is where CNI's host-local plugin keeps a file for each address that it has given out.
const leasesDir = "/var/lib/cni/networks"

// descriptors returns the shim's entries in /proc/PID/fd whose target starts with prefix, by that target.
func (s shim) descriptors(prefix string) map[string]string {
	found := map[string]string{}
	paths, _ := filepath.Glob(s.proc("fd/*")) // The pattern is valid.
	for _, path := range paths {
		if target, _ := os.Readlink(path); strings.HasPrefix(target, prefix) {
			found[target] = path
		}
	}
	return found
}

// hostLinks names the host's ends of the veths in the network namespace that the shim has made. A namespace that a
// client has made was opened by its path, so it is not among these.
func (s shim) hostLinks() (names []string) {
	for _, path := range s.descriptors("net:[") {
		namespace, err := network.Open(path, nil)
		if err != nil {
			continue
		}
		var inside []netlink.Link
		_ = namespace.Do(func() (err error) { // Links that cannot be listed go all the same.
			inside, err = netlink.LinkList()
			return err
		})
		_ = namespace.Close()
		for _, link := range inside {
			peer, err := netlink.LinkByIndex(link.Attrs().ParentIndex)
			if err == nil && link.Type() == "veth" && peer.Attrs().ParentIndex == link.Attrs().Index {
				names = append(names, peer.Attrs().Name)
			}
		}
	}
	slices.Sort(names)
	return names
}

// socket returns the path on which the shim listens for containerd, if that means the same file to this process.
func (s shim) socket() string {
	const inodeField, pathField, nameLength = 6, 7, 64
	own := s.descriptors("socket:[")
	table, _ := os.ReadFile(s.proc("net/unix"))
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		if len(fields) != pathField+1 || own[fmt.Sprintf("socket:[%s]", fields[inodeField])] == "" {
			continue
		}
		if path := fields[pathField]; len(filepath.Base(path)) == nameLength && isSameFile(path, s.proc("root")+path) {
			return path
		}
	}
	return ""
}

// removeDeadSocket leaves a socket on which a later shim of the same container listens.
func removeDeadSocket(path string) {
	conn, err := net.Dial("unix", path)
	if err == nil {
		_ = conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(path) // containerd may be removing it too.
	}
}

// leasesOf lists the addresses that nerdctl or ctr has taken for a container. A pod's address is leased under its bare ID,
// and is the CRI plugin's to release.
func (c *collector) leasesOf(owner container) []string {
	paths, _ := filepath.Glob(filepath.Join(c.leasesDir, "*/*")) // The pattern is valid.
	return slices.DeleteFunc(paths, func(path string) bool { return !isLeaseOf(owner, path) })
}

func isLeaseOf(owner container, path string) bool {
	if _, err := netip.ParseAddr(filepath.Base(path)); err != nil {
		return false
	}
	content, _ := os.ReadFile(path)
	holder, _, _ := strings.Cut(string(content), "\r\n")
	return holder == owner.namespace+"-"+owner.id
}

// releaseLease removes a lease that no hook has, under the plugin's own lock.
func releaseLease(owner container, path string) error {
	unlock, err := filelock.Existing(filepath.Join(filepath.Dir(path), "lock"), filelock.Exclusive)
	if err != nil {
		return err
	}
	defer unlock()
	if !isLeaseOf(owner, path) {
		return nil
	}
	return os.Remove(path)
}

func (c *collector) takeLeases(owner container, paths []string) (err error) {
	for _, path := range paths {
		if l := (Leftover{Kind: Lease, Path: path}); !slices.Contains(c.found, l) {
			err = errors.Join(err, c.take(l, func() error { return releaseLease(owner, path) }))
		}
	}
	return err
}
