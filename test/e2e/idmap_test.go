//go:build e2e

package e2e

import (
	"os"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

func TestRecursiveIDMappingCoversTheMountsBelow(t *testing.T) {
	likeRunc(t, func(r *rig) {
		dir := r.TempDir()
		r.check(os.Mkdir(dir+"/below", 0o755))
		r.check(unix.Mount("tmpfs", dir+"/below", "tmpfs", 0, "size=1m"))
		r.Cleanup(func() { _ = unix.Unmount(dir+"/below", unix.MNT_DETACH) })
		ids := []specs.LinuxIDMapping{{ContainerID: 0, HostID: 1000, Size: 1}}
		mapped := func(option string) specs.Mount {
			return specs.Mount{Type: "bind", Source: dir, Destination: "/" + option, Options: []string{"rbind", option}, UIDMappings: ids, GIDMappings: ids}
		}
		c := r.start(oci.WithMounts([]specs.Mount{mapped("idmap"), mapped("ridmap")}))
		r.equal("the owners", c.sh("echo $(stat -c %u /idmap /idmap/below /ridmap /ridmap/below)"), "1000 0 1000 1000")
	})
}
