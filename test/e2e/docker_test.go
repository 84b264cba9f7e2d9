//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/agentvm/agentvm/test/e2e/world"
)

func TestDockerRunPassesStreamsAndStatus(t *testing.T) {
	likeRunc(needsDocker(t), func(r *rig) {
		cmd := r.command(r.dockerRun("--interactive", "--user", "nobody", busybox, "sh", "-c", "cat; id -un >&2; exit 7")...)
		cmd.Stdin = strings.NewReader("typed")
		r.equal("the outcome", r.finish(cmd), outcome{"typed", "nobody\n", 7})

		terminal, boot, _ := strings.Cut(r.must(r.dockerRun("--tty", busybox, "sh", "-c", "tty; cat /proc/sys/kernel/random/boot_id")...), "\r\n")
		r.equal("the terminal", terminal, "/dev/pts/0")
		r.equal("whether the kernel is the host's", boot+"\n" == read("/proc/sys/kernel/random/boot_id"), r.runtime == runc)

		// Docker derives these statuses from the text of the runtime's error.
		for program, status := range map[string]int{"no-such-program": 127, "/etc/passwd": 126} {
			o := r.try(r.dockerRun(busybox, program)...)
			r.equal("the status of "+program, o.status, status)
			r.contains("its error", o.stderr, program)
		}
	})
}

func TestDockerFilesCopyDiffAndCommit(t *testing.T) {
	likeRuncOn(needsDocker(t), defaultAndShared, func(r *rig) {
		dir, volume := r.TempDir(), newID()
		r.write(dir+"/bound/file", "bound")
		r.undo("docker", "volume", "rm", volume)
		c := r.dockerDetach("--volume", volume+":/home", "--volume", dir+"/bound:/var:ro", "--tmpfs", "/tmp", busybox, "sleep", "100000")
		copyIn := func(path, content string) { r.docker("cp", r.write(dir+"/in", content), c.name+":"+path) }
		copyOut := func(path string) string { r.docker("cp", c.name+":"+path, dir+"/out"); return read(dir + "/out") }

		r.equal("the bound file", c.sh("printf root >/root/out; printf volume >/home/out; touch /tmp/gone; rm /bin/yes; cat /var/file"), "bound")
		r.contains("a write to a read-only bind", c.try("touch /var/file").stderr, "Read-only file system")
		r.equal("the copies out", copyOut("/root/out")+" "+copyOut("/home/out"), "root volume")
		// The second copy replaces files that the guest has cached.
		for _, content := range []string{"first", "the second"} {
			copyIn("/root/in", content)
			copyIn("/home/in", content)
			r.equal("the copies in", c.sh("cat /root/in /home/in"), content+content)
		}
		r.equal("the diff", lines(strings.Split(r.docker("diff", c.name), "\n")...), lines("C /bin", "D /bin/yes", "C /root", "A /root/in", "A /root/out"))

		image := "agentvm.test/" + c.name
		r.undo("docker", "rmi", image)
		r.docker("commit", c.name, image)
		c.sh("printf later >/root/out")
		r.equal("the image, and the volume in a second container",
			r.must(r.dockerRun("--volume", volume+":/v", image, "sh", "-c", "cat /root/out /v/out /home/out; test -e /bin/yes || echo .")...), "rootvolume.")

		r.docker("stop", "--time", "0", c.name)
		r.equal("the copy out of a stopped container", copyOut("/root/out"), "later")
		copyIn("/root/in", "stopped")
		r.docker("start", c.name)
		r.equal("the files after a start", c.sh("cat /root/in /home/out; ls /tmp"), "stoppedvolume")
	})
}

func TestDockerStatsAndUpdate(t *testing.T) {
	likeRunc(needsDocker(t), func(r *rig) {
		r.startWorld()
		held := float64(max(scaled(100), 20))
		// sleep never reads the pipe, so dd keeps its block in memory.
		c := r.dockerDetach("--memory", "256m", busybox, "sh", "-c", fmt.Sprintf("dd if=/dev/zero bs=%.0fM count=1 | sleep 100000", held))
		var used, allowed float64
		var pids int
		var received string
		sample := func() {
			_, _ = fmt.Sscanf(r.docker("stats", "--no-stream", "--format", "{{.MemUsage}} {{.PIDs}} {{.NetIO}}", c.name),
				"%fMiB / %fMiB %d %s", &used, &allowed, &pids, &received) // Until dd has begun, the unit is KiB.
		}
		r.within(10*time.Second, "the memory is counted", func() bool { sample(); return used >= held && allowed > 0 })
		if used > held+15 || allowed != 256 || pids != 3 || strings.HasSuffix(received, "MB") {
			r.Errorf("3 idle processes hold %v of 256 MiB, and stats has %d with %v of %v MiB, which received %s", held, pids, used, allowed, received)
		}

		c.sh("wget -qO /dev/null http://" + world.Good + "/bytes/1048576")
		r.docker("update", "--memory", "300m", "--memory-swap", "300m", "--cpus", "0.5", "--pids-limit", "50", c.name)
		sample()
		r.equal("the new limit", allowed, 300.0)
		if !strings.HasPrefix(received, "1.") || !strings.HasSuffix(received, "MB") {
			r.Errorf("1 MiB came, and stats has %s", received)
		}
		r.equal("the limits inside", c.sh("cd /sys/fs/cgroup; cat cpu.max pids.max 2>/dev/null || echo $(cat cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us); cat pids/pids.max 2>/dev/null || true"),
			"50000 100000\n50")
		if r.runtime == agentvm {
			r.contains("the refusal", r.try("docker", "update", "--memory", "1g", "--memory-swap", "1g", c.name).stderr, "a VM cannot grow")
		}
	})
}

func TestDockerReportsOutOfMemory(t *testing.T) {
	likeRunc(needsDocker(t), func(r *rig) {
		c := r.dockerDetach("--memory", "32m", "--memory-swap", "32m", busybox, "sh", "-c", "dd if=/dev/zero of=/dev/null bs=512M count=1; status=$?; sleep 1; exit $status")
		r.equal("the status", r.docker("wait", c.name), "137")
		r.equal("OOMKilled", c.inspect("{{.State.OOMKilled}}"), "true")
	})
}

func TestDockerInitReapsOrphansAndStops(t *testing.T) {
	likeRunc(needsDocker(t), func(r *rig) {
		c := r.dockerDetach("--init", busybox, "sh", "-c", fmt.Sprintf("for i in $(seq %d); do (true &); done; echo orphaned; exec sleep 100000", scaled(100)))
		r.within(10*time.Second, "the orphans are made", func() bool { return r.docker("logs", c.name) == "orphaned" })
		r.within(2*time.Second, "no zombie is left", func() bool { return c.sh("exec ps -o comm") == "COMMAND\ndocker-init\nsleep\nps" })
		r.contains("top", r.docker("top", c.name), c.inspect("{{.State.Pid}}"))
		r.docker("stop", "--time", fmt.Sprint(10*factor), c.name)
		r.equal("the status", c.inspect("{{.State.ExitCode}}"), "143")
	})
}

func TestDockerHealthChecks(t *testing.T) {
	likeRunc(needsDocker(t), func(r *rig) {
		c := r.dockerDetach("--health-cmd", "test ! -e /tmp/hang || exec sleep 12345; cat /tmp/ready", "--health-retries", "1",
			"--health-interval", limit(100*time.Millisecond).String(), "--health-timeout", limit(500*time.Millisecond).String(), busybox, "sleep", "100000")
		becomes := func(status, output string) {
			r.Helper()
			r.within(10*time.Second, "it is "+status+" with "+output, func() bool {
				health := c.inspect("{{json .State.Health}}")
				return strings.Contains(health, `"Status":"`+status+`"`) && strings.Contains(health, output)
			})
		}
		becomes("unhealthy", "No such file")
		c.sh("echo all is well >/tmp/ready")
		becomes("healthy", "all is well")
		c.sh("touch /tmp/hang")
		becomes("unhealthy", "exceeded timeout")
		c.sh("rm /tmp/hang")
		becomes("healthy", "all is well")
		r.equal("the checks that overran and are left", c.sh("ps -o args | grep -c '^sleep 12345' || true"), "0")
	})
}

func TestDockerRestartPolicy(t *testing.T) {
	likeRunc(needsDocker(t), func(r *rig) {
		c := r.dockerDetach("--restart", "on-failure", "--publish", "8080:80", busybox, "sh", "-c",
			"printf x >>/tmp/index.html; sync; test $(cat /tmp/index.html) != x || exit 3; exec httpd -f -h /tmp")
		r.serves("http://127.0.0.1:8080/", "xx")
		// Docker does not restart a container that Docker itself has killed.
		victim := r.number(c.inspect("{{.State.Pid}}"))
		if r.runtime == agentvm {
			victim = r.sandbox(c.name).VMMPID
		}
		r.check(syscall.Kill(victim, syscall.SIGKILL))
		r.serves("http://127.0.0.1:8080/", "xxx")
		r.equal("the restarts", c.inspect("{{.RestartCount}}"), "2")
	})
}

func TestDockerIsToldWhatAVMCannotGive(t *testing.T) {
	r := onAgentvm(needsDocker(t))
	for flag, message := range map[string]string{
		"--volume=/var/run/docker.sock:/var/run/docker.sock": "docker.sock cannot be bound into a VM",
		"--network=host":                     "host network",
		"--pid=host":                         "host PID",
		"--annotation=io.agentvm.polcy=none": `the nearest is "io.agentvm.policy"`,
	} {
		if o := r.try(r.dockerRun(flag, busybox, "true")...); o.status == 0 || !strings.Contains(o.stderr, message) {
			r.Errorf("%s: got %+v, want a failure with %q", flag, o, message)
		}
	}
}
