//go:build e2e

package e2e

import (
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"

	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/test/e2e/world"
)

func (r *rig) saveTemplate(container string, flags ...string) (name string) {
	r.Helper()
	name = newID()
	r.undo("agentvm", "template", "rm", r.must(append([]string{"agentvm", "template", "save", container, name}, flags...)...))
	return name
}

// counter serves a random value that exists only in its memory, and the number of requests so far.
const counter = `secret=$(head -c 12 /dev/urandom | base64); n=0; mkfifo /tmp/asks /tmp/answers; echo on-disk >/file
	mkdir -p /www/cgi-bin; printf '#!/bin/sh\necho; echo >/tmp/asks; cat /tmp/answers' >/www/cgi-bin/count; chmod +x /www/cgi-bin/count
	httpd -h /www; echo started; while :; do read </tmp/asks || continue; echo $secret $((n+=1)) >/tmp/answers; echo asked $n; done`

func counterAt(port int) string { return fmt.Sprintf("http://127.0.0.1:%d/cgi-bin/count", port) }

// firstCount waits for a counter to start, and returns its value.
func (r *rig) firstCount(port int) (secret string) {
	r.Helper()
	r.within(10*time.Second, "the counter listens", func() bool { return r.try("curl", "-sm", "2", fmt.Sprint("127.0.0.1:", port)).status == 0 })
	secret, _, _ = strings.Cut(r.fetchOnce(counterAt(port)), " ")
	return secret
}

func TestClonesGoOnFromTheTemplateAndShareNothing(t *testing.T) {
	r := onAgentvm(t)
	r.write("/tmp/original/which", "original")
	original := r.detach(blockRoot, "-p", "8080:80", "-v", "/tmp/original:/shared", "-v", "/tmp/original:/only", busybox, "sh", "-c", counter)
	secret := r.firstCount(8080)
	r.in(original, "cat /shared/which /etc/hosts")
	template := r.saveTemplate(original)
	r.equal("the original's count", r.fetchOnce(counterAt(8080)), secret+" 2")
	r.in(original, "echo later >/file")
	r.equal("the listing's source", listing[snapshot.Template](r, "template", "ls")[0].Source, original)
	r.fails([]string{"agentvm", "template", "save", original, template}, "exists", "--force")
	r.must("nerdctl", "rm", "-f", original)

	var clones [2]string
	for i := range clones {
		dir := r.TempDir()
		r.write(dir+"/which", fmt.Sprint("clone ", i))
		clones[i] = r.detach(annotation("template", template), "-p", fmt.Sprint(8081+i, ":80"), "--hostname", fmt.Sprint("host", i), "-v", dir+":/shared:ro", busybox, "false")
	}
	r.must("agentvm", "template", "rm", template)
	generations := map[string]bool{}
	for i, name := range clones {
		r.equal("a clone's count", r.fetchOnce(counterAt(8081+i)), secret+" 2")
		address := r.must("nerdctl", "inspect", "-f", "{{.NetworkSettings.IPAddress}}", name)
		r.equal("what a clone has", r.in(name, `cat /file; echo $(hostname) >/file; hostname; cat /shared/which; echo; hostname -i
			ip -4 -o addr show eth0 | awk '{print $4}'; ls /only; touch /shared/x 2>/dev/null || echo read-only`),
			fmt.Sprintf("on-disk\nhost%d\nclone %[1]d\n%s\n%[2]s/24\nread-only", i, address))
		generations[r.in(name, "cat /dev/agentvm-generation")] = true
		r.equal("its log", r.must("nerdctl", "logs", name), "asked 2")
		r.equal("how it started", r.sandbox(name).Boot, "clone")
	}
	r.equal("the number of generations", len(generations), 2)

	r.suspend(clones[0])
	r.equal("the count after a suspend", r.fetchOnce(counterAt(8081)), secret+" 3")
	r.equal("the file", r.in(clones[0], "cat /file"), "host0")
	r.fails(r.nerdctlRun(annotation("template", template), busybox), "no template "+template)
}

func TestCloneThatIsStartedAgainKeepsItsFiles(t *testing.T) {
	r := onAgentvm(t)
	original := r.start(withBlockRoot, withCgroupfs)
	original.sh("echo template >/file")
	clone := r.detach(annotation("template", r.saveTemplate(original.ID())), "--network=none", "--memory=100m", busybox, "sleep", "100001")
	r.equal("its limit", r.in(clone, "echo clone >>/file; cat /sys/fs/cgroup/memory.max"), fmt.Sprint(100<<20))
	r.must("nerdctl", "restart", "-t", "0", clone)
	r.equal("its files and command", r.in(clone, "cat /file; tr '\\0' ' ' </proc/1/cmdline"), "template\nclone\nsleep 100001")
}

func TestTenClonesReadTheirOwnRandomBytesAndTheTime(t *testing.T) {
	r := onAgentvm(t)
	original, stdin, stdout := r.startInteractive(withBlockRoot)
	_, _ = fmt.Fprintln(stdin, "exec 3</dev/urandom; echo ready")
	r.awaitOutput(stdout, "ready")
	template := r.saveTemplate(original.ID())
	original.end()
	seen := map[string]bool{}
	for range 10 {
		began := time.Now().Unix()
		clone, stdin, stdout := r.startInteractive(annotate("template", template))
		_, _ = io.WriteString(stdin, "echo $(head -c 16 <&3 | md5sum) $(date +%s); exit 5\n")
		r.equal("the status", r.wait(clone), 5)
		fields := strings.Fields(stdout.String())
		if seen[fields[0]] = true; int64(r.number(fields[2])) < began-1 {
			r.Errorf("a clone that began at %d read the time %s", began, fields[2])
		}
		clone.remove()
	}
	r.equal("the number of different readings", len(seen), 10)
}

func TestClonesUseTheirOwnSecretsAndPolicy(t *testing.T) {
	r := onAgentvm(t)
	w := r.startWorld()
	withSecret := func(value string) oci.SpecOpts {
		return withPolicy(r.policy(fmt.Sprintf("allow: [api.test, %s]\ntrust: [%s]\ncredentials: [{env: TOKEN, file: %s, hosts: [api.test]}]",
			world.Good+":9999", r.write(r.TempDir()+"/ca.pem", string(w.CA)), r.setSecret(newID(), value))))
	}
	// Before the save, the shell has read its placeholder and nc is connected. The copy of the CA bundle stands for a program
	// that has already loaded the bundle.
	original := r.startOnline(busybox, withBlockRoot, withSecret("real-original"), script(`cp $SSL_CERT_FILE /roots; cp /probe /own; mkfifo /ask /answer
		(sleep 100000 | (nc `+world.Good+` 9999; touch /reset)) &
		while :; do read what </ask || continue; SSL_CERT_FILE=/roots /own "fetch GET https://api.test/$what bearer $TOKEN" >/answer; done`))
	ask := func(c *task, what string) string {
		return c.sh("until [ -e /answer ]; do sleep 0.1; done; echo " + what + " >/ask; cat /answer")
	}
	r.equal("the original's answer", ask(original, "original"), "200 hello")
	template := annotate("template", r.saveTemplate(original.ID()))
	original.sh("[ ! -e /reset ]")
	original.end()
	for _, part := range glob("/var/lib/agentvm/saved/*/*/*") {
		if r.try("grep", "-q", "real-original", part).status != 1 && !strings.Contains(part, "slot") {
			r.Errorf("%s has the secret", part)
		}
	}
	for _, name := range []string{"one", "two"} {
		clone := r.startOnline(busybox, template, withSecret("real-"+name))
		r.equal("a clone's answer", ask(clone, name), "200 hello")
		clone.sh("until [ -e /reset ]; do sleep 0.1; done")
		clone.end()
	}
	r.contains("the answer under a policy of none", ask(r.startOnline(busybox, template, withPolicy("none")), "denied"), "failed")
	r.equal("the requests", requests(w), lines(
		"GET https://api.test/original real-original", "GET https://api.test/one real-one", "GET https://api.test/two real-two"))
}

func TestTemplateIsRefusedWithTheReason(t *testing.T) {
	r := onAgentvm(t)
	save := func(c *task) []string { return []string{"agentvm", "template", "save", c.ID(), "refused"} }
	shared := r.start(withSharedRoot)
	r.fails(save(shared), "a template needs", "io.agentvm.rootfs")
	shared.end()

	c := r.start(withBlockRoot, bind(r.TempDir(), "/shared"))
	holder := c.add(cio.NullIO, false, "sh", "-c", "exec sleep 1000 3>/shared/held")
	r.check(holder.Start(r.ctx))
	c.sh("until [ -e /shared/held ]; do sleep 0.1; done")
	r.fails(save(c), "/shared/held")
	r.suspend(c.ID())
	r.fails(save(c), "/shared/held")
	r.equal("the status of one that was suspended", r.sandbox(c.ID()).Status, "suspended")
	r.check(holder.Kill(r.ctx, 9))
	r.wait(holder)
	template, forPods := r.saveTemplate(c.ID()), r.saveTemplate(c.ID(), "--namespace", "agents")
	c.end()

	from := annotation("template", template)
	r.fails([]string{"ctr", "run", "--rm", "--runtime", agentvm, from, r.commit(r.detach("--runtime", runc, "--network=none", busybox, "sh", "-c", "touch /x; sleep 1000")), newID()}, "another image")
	r.fails(r.ctrRun([]string{annotation("template", forPods)}), "outside Kubernetes")
	r.fails(r.ctrRun([]string{from, "--memory-limit", fmt.Sprint(8 << 30)}), "cannot grow")
	r.fails(r.ctrRun([]string{from, "--cpuset-cpus", "0-7"}), "a set of 8 CPUs", "cannot grow")
	r.fails(r.ctrRun([]string{from, annotation("rootfs", "shared")}), "has a native or a block root")

	dir := "/var/lib/agentvm/saved/_/" + template
	manifest := read(dir + "/manifest.json")
	for reason, change := range map[string][2]string{
		"another CPU": {`"model":"`, `"model":"other `}, "lacks: future": {`"features":[`, `"features":["future",`}, "format version 2": {`"version":1`, `"version":2`},
	} {
		r.write(dir+"/manifest.json", strings.Replace(manifest, change[0], change[1], 1))
		r.fails(r.ctrRun([]string{from}), template, reason)
	}
	r.write(dir+"/manifest.json", manifest)
	r.check(os.Truncate(dir+"/state", 10))
	r.fails(r.ctrRun([]string{from}), template, "damaged")
}
