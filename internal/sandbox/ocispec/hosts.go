package ocispec

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

const maxHostsFile = 8 << 20

// Hosts returns the host entries that the container's creator configured, in the format of /etc/hosts. found is false if there
// are none that a guest cannot have changed. Call it before the guest can reach the shares.
//
// A guest can write its /etc/hosts, and the change may outlast the VM. So the file is trusted only if the client rewrites it for
// each start, as Docker and the kubelet do, or if it is read-only. nerdctl keeps a guest's additions, but also passes its own
// entries in an annotation.
func (t *Translation) Hosts(annotations map[string]string) (text string, found bool, err error) {
	inPod := PodOf(annotations).ID != ""
	if !inPod {
		text = nerdctlHosts(annotations)
	}
	i := slices.IndexFunc(t.Shares, func(s share.Share) bool { return s.Target == "/etc/hosts" })
	if i < 0 {
		return text, text != "", nil
	}
	source := t.Shares[i].Source
	if renewed := IsDockers(source, t.id) || inPod && filepath.Base(source) == "etc-hosts"; !renewed && t.isWritable(source) {
		return text, text != "", nil
	}
	f, err := os.OpenFile(source, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return "", false, fmt.Errorf("read the container's /etc/hosts: %w", err)
	}
	defer f.Close() //nolint:errcheck // It is only read.
	content, err := io.ReadAll(io.LimitReader(f, maxHostsFile))
	if err != nil {
		return "", false, fmt.Errorf("read the container's /etc/hosts: %w", err)
	}
	return text + string(content), true, nil
}

func nerdctlHosts(annotations map[string]string) string {
	var entries []string
	_ = json.Unmarshal([]byte(annotations["nerdctl/extraHosts"]), &entries) // Only nerdctl sets this annotation.
	var text strings.Builder
	for _, entry := range entries {
		name, address, _ := strings.Cut(entry, ":")
		fmt.Fprintln(&text, strings.Trim(address, "[]"), name)
	}
	return text.String()
}

// isWritable reports whether a host file is inside any share that the guest can write.
func (t *Translation) isWritable(path string) bool {
	path, err := filepath.EvalSymlinks(path)
	return err != nil || slices.ContainsFunc(t.Shares, func(s share.Share) bool {
		top, _ := filepath.EvalSymlinks(s.Source) // A share that is missing fails the create.
		rest, _ := filepath.Rel(top, path)
		return !s.ReadOnly && filepath.IsLocal(rest)
	})
}
