//go:build e2e

package e2e

import (
	"encoding/json"
	"strings"
	"testing"
	"time"
)

// inBackground runs a command until the test ends, and returns its output. Its input stays open.
func (r *rig) inBackground(input string, args ...string) *buffer {
	r.Helper()
	cmd, output := r.command(args...), &buffer{}
	cmd.Stdout, cmd.Stderr = output, output
	stdin, err := cmd.StdinPipe()
	r.check(err)
	r.check(cmd.Start())
	r.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	_, err = stdin.Write([]byte(input))
	r.check(err)
	return output
}

func TestKubeLogsExecAttachPortForwardAndStatistics(t *testing.T) {
	needsCluster(t)
	likeRunc(t, func(r *rig) {
		p := r.pod(`
			containers:
			- name: main
			  stdin: true
			  resources: {limits: {memory: 32Mi}}
			  script: |
			    mkdir /any /local; echo any >/any/index.html; echo local >/local/index.html
			    httpd -p 0.0.0.0:81 -h /any; httpd -p 127.0.0.1:82 -h /local
			    echo out; echo err >&2
			    while read -r line; do echo "heard $line"; done
			- name: holder
			  script: dd if=/dev/zero bs=50M count=1 | sleep 10000`).ready()
		p.until("both streams are logged", func() bool { return lines(strings.Fields(p.log("main"))...) == "err\nout" })

		piped := r.command("kubectl", "exec", "--stdin", p.name, "--container", "main", "--", "sh", "-c", "wc -c; echo problem >&2; exit 7")
		piped.Stdin = strings.NewReader(strings.Repeat("x", 1<<20))
		r.equal("an exec's outcome", r.finish(piped), outcome{"1048576\n", "problem\ncommand terminated with exit code 7\n", 7})

		followed := r.inBackground("", "kubectl", "logs", "--follow", p.name, "--container", "main")
		attached := r.inBackground("hello\n", "kubectl", "attach", "--stdin", p.name, "--container", "main")
		r.within(10*time.Second, "the answer is attached and followed", func() bool {
			return strings.Contains(attached.String(), "heard hello\n") && strings.Contains(followed.String(), "heard hello\n")
		})

		r.inBackground("", "kubectl", "port-forward", p.name, "8081:81", "8082:82")
		r.serves("http://127.0.0.1:8081/", "any\n")
		r.serves("http://127.0.0.1:8082/", "local\n")

		var used map[string]containerUsage
		p.until("the kubelet counts the 50 MiB", func() bool { used = p.usage(); return used["holder"].Memory.WorkingSetBytes >= 50<<20 })
		if holder, main := used["holder"], used["main"]; holder.Memory.WorkingSetBytes > 70<<20 || main.Memory.WorkingSetBytes > 20<<20 || holder.CPU.UsageCoreNanoSeconds == 0 {
			r.Errorf("the statistics are %+v", used)
		}
		if r.runtime == agentvm && r.sandbox(p.name).Memory < 2<<30 {
			r.Error("the VM has no room for the container without a limit")
		}
	})
}

type containerUsage struct {
	Name   string
	CPU    struct{ UsageCoreNanoSeconds int64 }
	Memory struct{ WorkingSetBytes int64 }
}

// usage returns each container's usage, as the kubelet reports it to a metrics server.
func (p *pod) usage() map[string]containerUsage {
	p.r.Helper()
	var summary struct {
		Pods []struct {
			PodRef     struct{ Name string }
			Containers []containerUsage
		}
	}
	p.r.check(json.Unmarshal([]byte(p.r.must("kubectl", "get", "--raw", "/api/v1/nodes/node/proxy/stats/summary")), &summary))
	used := map[string]containerUsage{}
	for _, each := range summary.Pods {
		for _, c := range each.Containers {
			if each.PodRef.Name == p.name {
				used[c.Name] = c
			}
		}
	}
	return used
}
