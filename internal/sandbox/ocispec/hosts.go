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

// Hosts returns, in the format of /etc/hosts, the addresses that a container's creator has given names. found is false
// if the container has no such list that is safe from guests. It must be called before the guest can reach the shares.
//
// A guest can write its /etc/hosts, and that may outlast it. So the file counts only if its client writes it anew for each
// start, as Docker and the kubelet do, or if it is read-only. nerdctl keeps what a guest has added, but also passes its
// own entries in an annotation.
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
	_ = json.Unmarshal([]byte(annotations["nerdctl/extraHosts"]), &entries) // Other clients have none.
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
