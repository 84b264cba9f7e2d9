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

// leasesDir is where CNI's host-local plugin keeps a file for each allocated address.
const leasesDir = "/var/lib/cni/networks"

// descriptors maps each link target in the shim's /proc/PID/fd that starts with prefix to the link's path.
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

// hostLinks returns the host ends of the veth pairs in the network namespace that the shim created. A namespace that a client
// created is skipped, because the shim opened it by path and its descriptor does not read "net:[".
func (s shim) hostLinks() (names []string) {
	for _, path := range s.descriptors("net:[") {
		namespace, err := network.Open(path, nil)
		if err != nil {
			continue
		}
		var inside []netlink.Link
		_ = namespace.Do(func() (err error) { // The kernel removes the links even if they cannot be listed.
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

// socket returns the path on which the shim listens for containerd, or "" if that path is another file in our mount namespace.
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

// removeDeadSocket removes a socket unless it accepts connections, because a newer shim of the same container may be using it.
func removeDeadSocket(path string) {
	conn, err := net.Dial("unix", path)
	if err == nil {
		_ = conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(path) // containerd may be removing it too.
	}
}

// leasesOf lists the lease files of the addresses that nerdctl or ctr allocated for a container. It skips pods: their leases
// are under the bare ID, and the CRI plugin releases them.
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

// releaseLease removes a lease, unless a hook has released it already. It holds the host-local plugin's lock meanwhile.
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

func (c *collector) collectLeases(owner container, paths []string) (err error) {
	for _, path := range paths {
		if l := (Leftover{Kind: Lease, Path: path}); !slices.Contains(c.found, l) {
			err = errors.Join(err, c.collect(l, func() error { return releaseLease(owner, path) }))
		}
	}
	return err
}
