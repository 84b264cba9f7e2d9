//go:build e2e

package e2e

import (
	"net"
	"strings"
	"sync"
	"testing"

	shimapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/ttrpc"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// CRI sends two concurrent deletes when it undoes a failed start. The test calls the shim directly, because containerd hides the
// bug whenever the responses happen to arrive in the right order.
func TestDeletesThatOverlapEachGetTheExitStatus(t *testing.T) {
	r := onAgentvm(t)
	runs := r.TempDir() + "/runs"
	c := r.start(script("exit 7"), edit(func(s *specs.Spec) {
		s.Hooks = &specs.Hooks{Poststop: []specs.Hook{{Path: "/bin/sh", Args: []string{"sh", "-c", "echo poststop >>$0; sleep 2", runs}}}}
	}))
	r.wait(c)
	address := read(bundle(c.ID()) + "/address")
	conn, err := net.Dial("unix", strings.TrimPrefix(address, "unix://"))
	r.check(err)
	defer func() { _ = conn.Close() }()
	shim := shimapi.NewTTRPCTaskClient(ttrpc.NewClient(conn))

	var deletes sync.WaitGroup
	for range 2 {
		deletes.Go(func() {
			if answer, err := shim.Delete(r.ctx, &shimapi.DeleteRequest{ID: c.ID()}); answer.GetExitStatus() != 7 {
				r.Errorf("a delete got the status %d and the error %v", answer.GetExitStatus(), err)
			}
		})
	}
	deletes.Wait()
	r.equal("the hook's runs", read(runs), "poststop\n")
	_, err = client.TaskService().Delete(r.ctx, &tasks.DeleteTaskRequest{ContainerID: c.ID()})
	r.equal("whether a later delete finds nothing", errdefs.IsNotFound(errgrpc.ToNative(err)), true)
}
