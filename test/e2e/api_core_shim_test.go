//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"
)

// When a server is killed while a shim starts, containerd removes the bundle without ever calling the shim.
func TestCoreShimThatIsNeverCalledEndsWithItsBundle(t *testing.T) {
	r := onAgentvm(t)
	start := exec.Command("containerd-shim-agentvm-v2", "-namespace", "default", "-id", newID(), "start")
	start.Dir = r.TempDir()
	address, err := start.Output()
	r.check(err)
	socket := strings.TrimPrefix(string(address), "unix://")
	r.equal("its sockets", len(glob(socket)), 1)
	r.check(os.RemoveAll(start.Dir))
	r.within(5*time.Second, "its socket goes", func() bool { return len(glob(socket)) == 0 })
}
