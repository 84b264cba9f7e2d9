//go:build e2e

package e2e

import (
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
)

func TestNearMissOfAnAnnotationIsRefused(t *testing.T) {
	r := onAgentvm(t)
	r.fails(r.nerdctlRun("--annotation", "agentvm.policy=strict", busybox, "true"), "unknown annotation", "io.agentvm.policy")
	r.must(r.ctrRun([]string{"--annotation", "agentvm/usage.policy=strict"}, "true")...)
}

func TestSettingOfTheWrongTypeIsExplained(t *testing.T) {
	r := onAgentvm(t)
	file := r.write(r.TempDir()+"/config.toml", "# Two CPUs\ndefault_vcpus = \"2\"\n")
	r.fails(r.ctrRun([]string{"--runtime-config-path", file}, "true"), "line 2", "default_vcpus", "a whole number")
}

// The policy is too long for the socket's buffer, so the shim's write to the stopped gateway blocks.
func TestLongGatewayThatStopsReadingDoesNotBlockADelete(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(t)
	c := r.create(r.container(busybox, r.withCredential(r.startWorld())), cio.NullIO)
	r.wire(proc(int(c.Pid()), "ns/net"))
	r.check(c.Start(r.ctx))
	long := "allow:\n"
	for range 6000 {
		long += "- " + newID() + ".a-name-that-is-long-enough-to-fill-a-socket.test\n"
	}
	gateway := findProcess("/agentvm-gateway")
	if gateway == 0 {
		r.Fatal("there is no gateway")
	}
	r.check(syscall.Kill(gateway, syscall.SIGSTOP))
	process, err := os.FindProcess(gateway)
	r.check(err)
	watchdog := time.AfterFunc(limit(20*time.Second), func() { _ = process.Kill() })
	set := r.command("agentvm", "policy", "set", c.ID(), r.policy(long))
	r.check(set.Start())
	defer func() { _ = set.Wait() }()
	time.Sleep(limit(500 * time.Millisecond))
	c.end()
	r.equal("whether the delete has ended in time", watchdog.Stop(), true)
	r.equal("whether the gateway is there", exists(proc(gateway, "")), false)
}
