//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
)

func TestKubeContainersShareTheirPod(t *testing.T) {
	needsCluster(t)
	likeRunc(t, func(r *rig) {
		const parts = "{name: disk, mountPath: /disk, subPath: part}, {name: memory, mountPath: /memory, subPath: part}"
		host := r.TempDir()
		r.write(host+"/in", "from the node\n")
		p := r.pod(`
			volumes:
			- {name: disk, emptyDir: {}}
			- {name: memory, emptyDir: {medium: Memory}}
			- {name: host, hostPath: {path: ` + host + `}}
			initContainers:
			- name: init
			  script: for v in disk memory; do mkdir /$v/part; echo init >/$v/part/log; touch /$v/outside; done
			  volumeMounts: [{name: disk, mountPath: /disk}, {name: memory, mountPath: /memory}]
			- name: sidecar
			  restartPolicy: Always
			  script: echo sidecar >/tmp/index.html; exec httpd -f -p 127.0.0.1:80 -h /tmp
			  volumeMounts: [{name: disk, mountPath: /disk}, {name: memory, mountPath: /memory}]
			containers:
			- name: one
			  volumeMounts: [` + parts + `, {name: host, mountPath: /host}]
			- name: two
			  volumeMounts: [` + parts + `, {name: host, mountPath: /host, readOnly: true}, {name: disk, mountPath: /one-file, subPath: outside}]`).ready()

		r.equal("a file as a subPath", p.sh("two", "stat -c %F /one-file"), "regular empty file")
		r.equal("what the first sees", p.sh("one", `
			echo one | tee -a /disk/log /memory/log /dev/shm/note /host/out >/dev/null
			touch /dev/mqueue/queue /own
			mkfifo /disk/pipe
			(echo piped >/disk/pipe) >/dev/null 2>&1 &
			cat /host/in; ls /memory; wget -qO- http://localhost/`), "from the node\nlog\nsidecar")
		r.equal("what the second sees", p.sh("two", `
			echo two | tee -a /disk/log /memory/log >/dev/null
			cat /dev/shm/note /host/out /disk/pipe; ls /dev/mqueue; hostname
			touch /host/no 2>&1 | grep -o Read-only
			pidof httpd || ls /own 2>/dev/null || echo apart`), "one\none\npiped\nqueue\n"+p.name+"\nRead-only\napart")
		r.equal("the whole volumes", p.sh("sidecar", "cat /disk/part/log /memory/part/log; stat -fc %T /memory"), "init\none\ntwo\ninit\none\ntwo\ntmpfs")
		r.equal("the hostPath on the node", read(host+"/out"), "one\n")
		r.equal("the emptyDir on the node", read(p.onNode("empty-dir", "disk")+"/part/log"), "init\none\ntwo\n")

		r.must("kubectl", "debug", p.name, "--container", "debug", "--target", "sidecar", "--profile", "general",
			"--image", busybox, "--image-pull-policy", "Never", "--", "cat", "/proc/1/comm", "/proc/1/root/tmp/index.html")
		p.until("the ephemeral container ends", func() bool { return p.status("debug").ended() != nil })
		r.equal("what the ephemeral container saw of its target", p.log("debug"), "httpd\nsidecar")
		if r.runtime == agentvm {
			r.equal("the number of VMs", r.countVMs(), 1)
			r.contains("the VMM's cgroups", read(proc(r.sandbox(p.name).VMMPID, "cgroup")), "/kubepods/besteffort/pod"+p.field(".metadata.uid")+"/")
		}
	})
}

func TestKubeSecurityContextsAndASharedPIDNamespace(t *testing.T) {
	needsCluster(t)
	likeRunc(t, func(r *rig) {
		p := r.pod(`
			shareProcessNamespace: true
			securityContext:
			  runAsUser: 1000
			  runAsGroup: 2000
			  fsGroup: 3000
			  supplementalGroups: [4000]
			  sysctls: [{name: net.ipv4.ip_unprivileged_port_start, value: "81"}, {name: kernel.shm_rmid_forced, value: "1"}]
			volumes: [{name: disk, emptyDir: {}}, {name: memory, emptyDir: {medium: Memory}}]
			containers:
			- name: confined
			  volumeMounts: [{name: disk, mountPath: /disk}, {name: memory, mountPath: /memory}]
			  securityContext:
			    readOnlyRootFilesystem: true
			    allowPrivilegeEscalation: false
			    capabilities: {drop: [ALL], add: [CHOWN]}
			    seccompProfile: {type: RuntimeDefault}
			- name: privileged
			  securityContext: {privileged: true, runAsUser: 0}`).ready()

		r.equal("what the confined container sees", p.sh("confined", `
			id -u; id -G
			awk '/^(CapBnd|NoNewPrivs|Seccomp):/ { print $2 }' /proc/self/status
			touch /tmp/no 2>&1 | grep -o Read-only
			touch /disk/file /memory/file; stat -c %u:%g /disk/file /memory/file
			stat -Lc '%g %a' /var/run/secrets/kubernetes.io/serviceaccount/token
			cat /proc/sys/net/ipv4/ip_unprivileged_port_start /proc/sys/kernel/shm_rmid_forced
			stat -c %u /proc/1`),
			"1000\n2000 3000 4000\n0000000000000001\n1\n2\nRead-only\n1000:3000\n1000:3000\n3000 640\n81\n1\n1000")
		r.equal("what the privileged container sees", p.sh("privileged", `
			mount -t tmpfs tmpfs /home; stat -fc %T /home
			readlink /proc/1/exe
			for pid in $(pidof sleep); do stat -c %u /proc/$pid 2>/dev/null || :; done | grep -x 1000`), "tmpfs\n/pause\n1000")
	})
}

func TestKubeProbesAndRestarts(t *testing.T) {
	needsCluster(t)
	likeRunc(t, func(r *rig) {
		// In a shared PID namespace, a container's other processes are not killed when its init process exits.
		p := r.pod(fmt.Sprintf(`
			shareProcessNamespace: true
			containers:
			- name: web
			  script: echo up >/tmp/index.html; exec httpd -f -h /tmp
			  startupProbe: {tcpSocket: {port: 80}, periodSeconds: 1, failureThreshold: 100}
			  readinessProbe: {httpGet: {port: 80, path: /index.html}, periodSeconds: 1, failureThreshold: 1, timeoutSeconds: %[1]d}
			- name: stuck
			  livenessProbe:
			    exec: {command: [sh, -c, "[ ! -e /tmp/hang ] || exec sleep 4321"]}
			    periodSeconds: 2
			    failureThreshold: 1
			    timeoutSeconds: %[1]d
			- name: failing
			  script: until rm /dev/shm/fail 2>/dev/null; do sleep 1; done; echo last words; printf reason >/dev/termination-log; exit 3`, factor)).ready()

		p.sh("stuck", "touch /tmp/hang /dev/shm/fail")
		p.sh("web", "rm /tmp/index.html")
		for _, name := range []string{"failing", "stuck"} {
			p.until(name+" runs again", func() bool { s := p.status(name); return s.RestartCount == 1 && s.State.Running != nil })
		}
		r.equal("how the failing container ended", *p.status("failing").ended(), termination{3, "Error", "reason"})
		r.equal("its previous log", r.must("kubectl", "logs", "--previous", p.name, "--container", "failing"), "last words")
		r.contains("the events", r.must("kubectl", "events", "--for", "pod/"+p.name), "Liveness probe failed", "timed out")
		running := p.sh("web", "ps -o stat,args")
		if strings.Contains(running, "4321") || strings.Count(running, "sleep 10000") != 1 {
			r.Errorf("the probe or the old container has left a process:\n%s", running)
		}
		p.until("the web server is not ready", func() bool { return !p.status("web").Ready })
		r.equal("the web server's restarts", p.status("web").RestartCount, 0)
	})
}

func TestKubeContainerOverItsLimitIsAlwaysOOMKilled(t *testing.T) {
	needsCluster(t)
	likeRunc(t, func(r *rig) {
		p := r.pod(`
			initContainers:
			- {name: sidecar, restartPolicy: Always, resources: {limits: {memory: 32Mi}}}
			containers:
			- name: hog
			  script: exec dd if=/dev/zero of=/dev/null bs=512M count=1
			  resources: {limits: {memory: 128Mi}}`)
		for restarts := range 3 {
			p.until(fmt.Sprint("the container ends after ", restarts, " restarts"), func() bool {
				s := p.status("hog")
				if s.ended() != nil {
					r.equal("how it ended", *s.ended(), termination{137, "OOMKilled", ""})
				}
				return s.RestartCount > restarts || s.RestartCount == restarts && s.State.Terminated != nil
			})
		}
		r.equal("the sidecar's answer", p.sh("sidecar", "echo alive"), "alive")
		r.equal("the sidecar's restarts", p.status("sidecar").RestartCount, 0)
		if r.runtime == agentvm {
			r.equal("the MiB of the pod's VM", r.sandbox(p.name).Memory>>20, int64(256))
		}
	})
}

func TestLongKubePodNearItsLimitIsNotKilledByTheHost(t *testing.T) {
	takesMinutes(t)
	needsCluster(t)
	likeRunc(t, func(r *rig) {
		dir := r.TempDir()
		// Sparse files take no disk space, but fill the guest's and the host's caches like real data.
		r.must("sh", "-ec", "cd $0; truncate -s 64M $(seq 64)", dir)
		p := r.pod(`
			restartPolicy: Never
			volumes: [{name: files, hostPath: {path: ` + dir + `}}]
			containers:
			- name: main
			  image: ` + python + `
			  volumeMounts: [{name: files, mountPath: /files}]
			  resources: {limits: {memory: 1Gi}}`).ready()
		r.equal("the MiB held and read", p.sh("main", `python3 -c 'if True:
			import glob
			held, total = b"x" * (900 << 20), 0
			for name in glob.glob("/files/*"):
				with open(name, "rb", 0) as file:
					while chunk := file.read(1 << 20):
						total += len(chunk)
			print(len(held) >> 20, total >> 20)'`), "900 4096")
		r.equal("the pod's phase", p.field(".status.phase"), "Running")
		cgroup := "kubepods/burstable/pod" + p.field(".metadata.uid")
		kills := r.must("sh", "-ec", `cd /sys/fs/cgroup; [ ! -d memory ] || cd memory
			find $0 \( -name memory.events -o -name memory.oom_control \) -exec grep -h '^oom_kill ' {} + | sort -u`, cgroup)
		r.equal("the kills in the pod's cgroups on the host", kills, "oom_kill 0")
	})
}
