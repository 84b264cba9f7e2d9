//go:build e2e

package e2e

import (
	"strings"
	"syscall"
	"testing"

	"github.com/agentvm/agentvm/internal/ops/doctor"
)

func TestAPIImageWithoutATagIsLatest(t *testing.T) {
	r := onAPI(t, busybox)
	r.flags[len(r.flags)-1] = strings.TrimSuffix(busybox, ":latest")
	r.start("serve")
	r.equal("the image", r.api.Want(200, "POST /containers", `{"name":"a"}`).Get("image"), "agentvm.test/busybox:latest")
}

func TestAPINetworkNeedsNoCNIPluginsOnTheHost(t *testing.T) {
	r := onAPI(t, busybox)
	r.startWorld()
	r.check(syscall.Mount("tmpfs", "/opt/cni", "tmpfs", 0, ""))
	r.Cleanup(func() { r.check(syscall.Unmount("/opt/cni", 0)) })
	r.configure(`widest_policy = "open"`, `defaults.policy = "open"`)
	r.start("serve")
	container := r.api.Create()
	r.sh(container, "wget -qO/dev/null http://site.test/")
	r.api.Want(200, "DELETE "+container, "")
	results, _ := r.doctor()
	r.equal("doctor's check", results["api-network"].Status, doctor.OK)
}
