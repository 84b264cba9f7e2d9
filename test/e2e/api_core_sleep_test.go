//go:build e2e

package e2e

import (
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/backend/containerd"
)

func TestCoreSleepsUntilItsTimeWithoutExpiring(t *testing.T) {
	r := onCore(t, containerd.Config{})
	expiry := limit(time.Second)
	box := r.newBox(backend.Spec{ExpiresAfter: expiry, Network: coreOffline})
	r.check(coreError(r.StartCommand(r.ctx, box, coreScript("exec httpd -f -p 8000"))))
	var closePort func() error
	r.within(5*time.Second, "the port answers", func() bool {
		conn, err := r.DialPort(r.ctx, box, 8000)
		if err == nil {
			closePort = conn.Close
		}
		return err == nil
	})
	r.check(coreError(r.Suspend(r.ctx, box, time.Now().Add(time.Hour))))
	r.check(closePort())
	time.Sleep(expiry + time.Second)
	r.check(r.Expire(r.ctx))
	r.equal("its status after a connection has closed and its expiry has passed", r.statusOf(box), backend.Suspended)
}
