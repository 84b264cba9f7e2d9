//go:build e2e

package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/console"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/sys/rpc"
	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/usage"
	"github.com/agentvm/agentvm/test/e2e/world"
)

// suspend suspends a container, and checks that its VMM has exited.
func (r *rig) suspend(name string, flags ...string) {
	r.Helper()
	vmm := r.sandbox(name).VMMPID
	r.must(append([]string{"agentvm", "suspend", name}, flags...)...)
	r.equal("whether the VMM is there", exists(proc(vmm, "")), false)
	r.equal("the status after a suspend", r.sandbox(name).Status, "suspended")
}

func (r *rig) awaitStatus(name, status string, d time.Duration) {
	r.Helper()
	r.within(d, name+" is "+status, func() bool {
		time.Sleep(limit(50 * time.Millisecond))
		return r.sandbox(name).Status == status
	})
}

func (r *rig) awaitOutput(b *buffer, want string) {
	r.Helper()
	r.within(10*time.Second, fmt.Sprintf("the output has %q", want), func() bool { return strings.Contains(b.String(), want) })
}

// startInteractive runs a shell that reads what is written to stdin.
func (r *rig) startInteractive(options ...oci.SpecOpts) (c *task, stdin io.Writer, stdout *buffer) {
	r.Helper()
	from, to := io.Pipe()
	r.Cleanup(func() { _ = to.Close() })
	stdout = &buffer{}
	return r.startWith(cio.NewCreator(cio.WithStreams(from, stdout, stdout)), busybox, append(options, script("exec sh"))...), to, stdout
}

// fetchOnce makes one attempt.
func (r *rig) fetchOnce(url string) string {
	r.Helper()
	response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: limit(10 * time.Second)}).Get(url)
	r.check(err)
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	r.check(err)
	return strings.TrimSpace(string(body))
}

func TestSuspendKeepsEverythingAndIsWokenByUse(t *testing.T) {
	r := onAgentvm(t)
	dir := r.TempDir()
	c, stdin, stdout := r.startInteractive(bind(dir, "/shared"))
	say := func(command, want string) {
		r.Helper()
		_, err := fmt.Fprintln(stdin, command)
		r.check(err)
		r.awaitOutput(stdout, want)
	}
	say("exec 3>/shared/log 4>/tmp/gone; rm /tmp/gone; echo one >&3; kept=memory; trap 'exit 7' USR1; echo ready", "ready")
	server := c.add(cio.NullIO, false, "sh", "-c", "trap 'exit 42' TERM; touch /tmp/up; while sleep 1; do :; done")
	r.check(server.Start(r.ctx))
	c.sh("until [ -e /tmp/up ]; do sleep 0.1; done")

	r.suspend(c.ID())
	r.must("agentvm", "suspend", c.ID())
	r.equal("the status that the client sees", c.status(), containerd.Running)
	_, err := c.Pids(r.ctx)
	r.check(err)
	r.contains("the statistics", r.must("ctr", "task", "metrics", c.ID()), "memory.usage")
	r.write(dir+"/meanwhile", "from the host\n")
	r.equal("the status after those calls", r.sandbox(c.ID()).Status, "suspended")
	say("echo two >&3; echo x >&4 && cat /shared/meanwhile && echo $kept", "from the host\nmemory")
	r.equal("the open file", read(dir+"/log"), "one\ntwo\n")

	r.suspend(c.ID())
	r.equal("an exec's output", c.sh("echo woken"), "woken")
	r.suspend(c.ID())
	r.check(server.Kill(r.ctx, syscall.SIGTERM))
	r.equal("the exec's status", r.wait(server), 42)
	r.suspend(c.ID())
	_, err = server.Delete(r.ctx)
	r.check(err)
	time.Sleep(limit(200 * time.Millisecond))
	r.equal("the status after an exec's delete", r.sandbox(c.ID()).Status, "suspended")
	r.must("agentvm", "resume", c.ID())
	r.equal("the status after resume", r.sandbox(c.ID()).Status, "running")

	r.check(c.Pause(r.ctx))
	r.suspend(c.ID())
	r.equal("the status of a paused container", c.status(), containerd.Paused)
	r.check(c.Resume(r.ctx))
	r.suspend(c.ID(), "--until", "1h")
	c.kill(syscall.SIGUSR1)
	_, _ = fmt.Fprintln(stdin) // The shell runs its trap after the next line.
	r.equal("the container's status", r.wait(c), 7)
	r.equal("the time to wake one that has ended", r.sandbox(c.ID()).WakeAt, time.Time{})
}

func TestSuspendKeepsATerminal(t *testing.T) {
	r := onAgentvm(t)
	name := r.detach("--network=none", busybox, "sleep", "100000")
	terminal, path, err := console.NewPty()
	r.check(err)
	defer func() { _ = terminal.Close() }()
	r.check(terminal.Resize(console.WinSize{Height: 40, Width: 120}))
	peer, err := os.OpenFile(path, os.O_RDWR|syscall.O_NOCTTY, 0)
	r.check(err)
	defer func() { _ = peer.Close() }()
	cmd := r.command("nerdctl", "exec", "-it", name, "sh", "-c", "echo ready; read line; echo got $line $(stty size)")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = peer, peer, peer
	r.check(cmd.Start())
	var output buffer
	go func() { _, _ = io.Copy(&output, terminal) }()
	r.awaitOutput(&output, "ready")
	r.suspend(name)
	_, _ = terminal.Write([]byte("typed\r"))
	r.awaitOutput(&output, "got typed 40 120")
	r.check(cmd.Wait())
}

func TestClockIsRightAtTheFirstReadingAfterAWake(t *testing.T) {
	r := onAgentvm(t)
	var stdout buffer
	// The workload reads the clock continuously, and reports the first jump.
	c := r.startWith(into(&stdout, &stdout), busybox, edit(func(s *specs.Spec) {
		s.Process.Args = []string{"awk", `BEGIN { print "ready"; fflush(); for (a = systime(); (b = systime()) - a < 3; a = b); print b }`}
	}))
	r.awaitOutput(&stdout, "ready")
	r.suspend(c.ID())
	time.Sleep(4 * time.Second)
	began := time.Now().Unix()
	r.must("agentvm", "resume", c.ID())
	ended := time.Now().Unix()
	r.equal("the status", r.wait(c), 0)
	if read := int64(r.number(strings.TrimPrefix(stdout.String(), "ready"))); read < began-1 || read > ended+1 {
		r.Errorf("the guest read %d, and was woken between %d and %d", read, began, ended)
	}
}

func TestInboundTrafficWakesAndIsAnswered(t *testing.T) {
	r := onAgentvm(t)
	name := r.detach("-p", "8080:80", "-p", "8081:81", busybox, "sh", "-c", "nc -ll -p 81 -e cat & "+servePage, "page")
	r.serves("http://127.0.0.1:8080/", "page")
	conn, err := net.Dial("tcp", "127.0.0.1:8081")
	r.check(err)
	defer func() { _ = conn.Close() }()
	echo := func(text string) {
		r.Helper()
		r.check(conn.SetDeadline(time.Now().Add(limit(10 * time.Second))))
		_, _ = conn.Write([]byte(text))
		back := make([]byte, len(text))
		_, err := io.ReadFull(conn, back)
		r.check(err)
		r.equal("the echo", string(back), text)
	}
	echo("before")
	r.suspend(name)
	r.equal("the first request", r.fetchOnce("http://127.0.0.1:8080/"), "page")
	r.suspend(name)
	echo("on a connection that was open")
	r.suspend(name, "--until", "3s")
	r.awaitStatus(name, "running", 10*time.Second)

	r.detainTheOnlySandbox()
	_, _ = conn.Write([]byte("unheard"))
	time.Sleep(limit(500 * time.Millisecond))
	r.equal("the status of one that is detained", r.sandbox(name).Status, "suspended") // It is removed while suspended.
}

func (r *rig) detainTheOnlySandbox() {
	r.Helper()
	records, err := inventory.List(nodeSettings(r))
	r.check(err)
	_, err = control.Call(r.ctx, records[0], control.Detain, rpc.Nothing{})
	r.check(err)
}

func TestLongDetainedSandboxStaysSoThroughASave(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(t)
	c, stdin, _ := r.startInteractive(withBlockRoot)
	r.detainTheOnlySandbox()
	r.saveTemplate(c.ID())
	_, _ = fmt.Fprintln(stdin, "echo unheard")
	time.Sleep(limit(500 * time.Millisecond))
	r.equal("the status", r.sandbox(c.ID()).Status, "suspended")
}

func TestSlowReaderWakesAWriterThatWaitsForIt(t *testing.T) {
	r := onAgentvm(t)
	from, to := io.Pipe()
	defer func() { _ = from.Close() }()
	c := r.startWith(into(to, io.Discard), busybox, annotate("idle-suspend", "2s"), script("head -c 3000000 /dev/zero"))
	r.awaitStatus(c.ID(), "suspended", 10*time.Second)
	time.AfterFunc(limit(20*time.Second), func() { _ = to.Close() })
	_, err := io.CopyN(io.Discard, from, 3000000)
	r.check(err)
	r.equal("the status", r.wait(c), 0)
}

func TestSuspendedSizeFollowsTheMemoryInUse(t *testing.T) {
	r := onAgentvm(t)
	c := r.start()
	size := func() int64 {
		r.suspend(c.ID())
		defer r.must("agentvm", "resume", c.ID())
		return sparse.Used(glob("/var/lib/agentvm/jails/*/vm/suspended/*")...) >> 20
	}
	c.sh("head -c 1000000 /dev/urandom >/dev/one; for dir in /dev /dev/shm; do cat $(yes /dev/one | head -60) >$dir/held; done")
	full := size()
	if full < 114 || full > 300 {
		r.Errorf("a VM of 2 GiB that holds 114 MiB takes %d MiB", full)
	}
	c.sh("cmp /dev/held /dev/shm/held; rm /dev/held /dev/shm/held")
	r.within(20*time.Second, "the snapshot shrinks", func() bool {
		time.Sleep(5 * time.Second) // The guest reports free pages a while later.
		return size() < full-80
	})
	c.sh("cat $(yes /dev/one | head -60) >/dev/held")
	size()
	c.sh("cat $(yes /dev/one | head -60) | cmp - /dev/held")
}

func TestOutputHasNoGapThroughPausesAndSuspends(t *testing.T) { streamThrough(onAgentvm(t), 5) }

func TestLongOutputHasNoGapThroughPausesAndSuspends(t *testing.T) {
	takesMinutes(t)
	streamThrough(onAgentvm(t), scaled(100))
}

func streamThrough(r *rig, times int) {
	var stdout buffer
	c := r.startWith(into(&stdout, &stdout), busybox, script("i=0; until [ -e /tmp/stop ]; do seq $((i+1)) $((i+=200)); done; echo end; exec sleep 100000"))
	for range times {
		before := len(stdout.String())
		r.within(10*time.Second, "more is written", func() bool { return len(stdout.String()) > before })
		r.check(c.Pause(r.ctx))
		r.check(c.Resume(r.ctx))
		r.must("agentvm", "suspend", c.ID())
		r.must("agentvm", "resume", c.ID())
	}
	c.sh("touch /tmp/stop")
	r.awaitOutput(&stdout, "end")
	for i, line := range strings.Fields(strings.TrimSuffix(stdout.String(), "end\n")) {
		if line != fmt.Sprint(i+1) {
			r.Fatalf("line %d is %q", i+1, line)
		}
	}
	used := func() float64 { return listing[usage.Amounts](r, "usage", c.ID())[0].UsedCPUSeconds }
	time.Sleep(2 * time.Second)
	before := used()
	time.Sleep(4 * time.Second)
	if spent := used() - before; spent > 0.4 {
		r.Errorf("the idle sandbox used %.2f s of CPU in 4 s", spent)
	}
}

func TestOnlyTheIdleAreSuspended(t *testing.T) { idleAmongBusy(t, 3*time.Second, 10*time.Second) }

func TestLongOnlyTheIdleAreSuspended(t *testing.T) {
	takesMinutes(t)
	idleAmongBusy(t, 10*time.Second, time.Minute)
}

func idleAmongBusy(t *testing.T, idleLimit, work time.Duration) {
	r := onAgentvm(t)
	w := r.startWorld()
	asked, answer := make(chan bool), make(chan bool)
	w.Mux.HandleFunc("/slow", func(out http.ResponseWriter, _ *http.Request) {
		asked <- true
		<-answer
		_, _ = fmt.Fprint(out, "answered")
	})
	idle := annotation("idle-suspend", idleLimit.String())
	server := r.detach(idle, "-p", "8080:80", busybox, "sh", "-c", servePage, "page")
	waiting := r.detach(idle, busybox, "sh", "-c", "wget -qO /tmp/got http://"+world.Good+"/slow; exec sleep 100000")
	<-asked
	attached := r.detach(idle, "--network=none", busybox, "sleep", "100000")
	exec := r.command("nerdctl", "exec", attached, "sh", "-c", "echo ready; exec sleep 100000")
	var output buffer
	exec.Stdout = &output
	r.check(exec.Start())
	r.awaitOutput(&output, "ready")
	build := r.detach(idle, "--network=none", busybox, "sh", "-c", "while :; do :; done")

	slept := func(name string) float64 { return listing[usage.Amounts](r, "usage", name)[0].SuspendedSeconds }
	before := slept(attached) // It may have slept before the exec.
	for end := time.Now().Add(work); time.Now().Before(end); time.Sleep(time.Second) {
		r.must("ctr", "task", "metrics", r.sandbox(server).ID)
	}
	r.equal("the time that the build slept", slept(build), 0.0)
	r.must("nerdctl", "rm", "-f", build)
	r.equal("the time that the waiting client slept", slept(waiting), 0.0)
	r.equal("the time slept with an exec attached", slept(attached), before)
	r.awaitStatus(server, "suspended", 5*time.Second)
	r.equal("the first request", r.fetchOnce("http://127.0.0.1:8080/"), "page")

	close(answer)
	r.check(exec.Process.Kill())
	_ = exec.Wait()
	for _, name := range []string{waiting, attached, server} {
		r.awaitStatus(name, "suspended", idleLimit+5*time.Second)
	}
	r.equal("what the client got", r.in(waiting, "cat /tmp/got"), "answered")
}

func TestLongMaxLifetime(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(t)
	began := time.Now()
	deaf := r.start(annotate("max-lifetime", "1s"))
	dir := r.TempDir()
	polite := r.start(annotate("max-lifetime", limit(time.Second).String()), bind(dir, "/w"),
		script("trap 'exit 3' TERM; touch /w/up; sleep 100000 & wait"))
	r.within(time.Second, "the trap is set", func() bool { return exists(dir + "/up") })
	r.must("agentvm", "suspend", polite.ID())
	r.equal("the status of one that was asleep", r.wait(polite), 3)
	r.equal("the status of one that ignores SIGTERM", r.wait(deaf), 137)
	if lived := time.Since(began); lived < 11*time.Second {
		r.Errorf("it was killed after %s", lived)
	}
	ceiling := []string{"--runtime-config-path", r.settings(fmt.Sprintf("max_lifetime = %q", limit(time.Second/2)))}
	r.equal("the status under the node's ceiling", r.try(r.ctrRun(ceiling, "sh", "-c", "trap 'exit 3' TERM; sleep 100000 & wait")...).status, 3)
	r.fails(r.ctrRun(append(ceiling, annotation("max-lifetime", "8h")), "true"), "io.agentvm.max-lifetime", "max_lifetime")
}

func TestUsageAndMetrics(t *testing.T) {
	r := onAgentvm(t)
	r.startWorld()
	began := time.Now()
	c := r.startOnline(busybox, withBlockRoot)
	c.sh("wget -qO /file http://" + world.Good + "/bytes/2000000; sync")
	r.suspend(c.ID())
	time.Sleep(2 * time.Second)
	r.inBackground("", "agentvm", "metrics", "--listen", "127.0.0.1:9464")
	r.within(10*time.Second, "the metrics are served", func() bool { return r.try("curl", "-s", "127.0.0.1:9464/metrics").status == 0 })
	r.contains("the metrics", r.fetchOnce("http://127.0.0.1:9464/metrics"), `status="suspended"} 1`, c.ID())
	c.sh("true")
	killShim(r, c.ID())
	r.within(10*time.Second, "the clean-up has ended", func() bool { return findProcess("/containerd-shim-agentvm-v2") == 0 })

	got, lived := listing[usage.Amounts](r, "usage", c.ID())[0], time.Since(began).Seconds()
	for what, within := range map[string][3]float64{
		"suspended seconds": {2, got.SuspendedSeconds, lived - got.RunningSeconds},
		"vCPU-seconds":      {1.99 * got.RunningSeconds, got.VCPUSeconds, 2.01 * got.RunningSeconds},
		"GiB-seconds":       {1.99 * got.RunningSeconds, got.GiBSeconds, 2.01 * got.RunningSeconds},
		"used GiB-seconds":  {0.001, got.UsedGiBSeconds, got.GiBSeconds},
		"CPU seconds":       {0.01, got.UsedCPUSeconds, 3 * lived},
		"bytes received":    {2e6, float64(got.Received), 4e6},
		"bytes sent":        {1, float64(got.Sent), 1e6},
		"bytes written":     {2e6, float64(got.DiskWritten), 16e6},
	} {
		if within[1] < within[0] || within[1] > within[2] {
			r.Errorf("%s: %v is not from %v to %v", what, within[1], within[0], within[2])
		}
	}
	r.contains("the CSV", r.must("agentvm", "usage", "--format", "csv"), "vcpu_seconds", c.ID())
}
