package rootfs

import (
	"strings"
	"testing"

	"github.com/agentvm/agentvm/rootfs/share"
	"github.com/agentvm/agentvm/test/fixtures"
)

func TestOnlyAVolumeWithoutANameIsAnonymous(t *testing.T) {
	id := strings.Repeat("0123456789abcdef", 4)
	for source, want := range map[string]bool{
		"/var/lib/docker/volumes/ID/_data":                                       true,
		"/var/lib/nerdctl/1935db59/volumes/default/ID/_data":                     true,
		"/var/lib/containerd/io.containerd.grpc.v1.cri/containers/c0/volumes/ID": true,
		"/var/lib/docker/volumes/cache/_data":                                    false,
		"/var/lib/docker/volumes/myID/_data":                                     false,
		"/var/lib/docker/volumes/ID/_data/subpath":                               false,
		"/var/lib/nerdctl/1935db59/volumes/ID/named/_data":                       false,
		"/var/lib/kubelet/pods/uid/volumes/kubernetes.io~csi/ID/mount":           false,
		"/home/alice/volumes/ID":                                                 false,
		"/home/alice/ID/_data":                                                   false,
	} {
		s := share.Share{Source: strings.ReplaceAll(source, "ID", id)}
		fixtures.Equal(t, source, IsAnonymousVolume(s), want)
		s.ReadOnly = true
		fixtures.Equal(t, source+", read-only", IsAnonymousVolume(s), false)
		s.ReadOnly, s.Root = false, true
		fixtures.Equal(t, source+", as a root", IsAnonymousVolume(s), false)
	}
}
