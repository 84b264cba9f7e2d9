//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/test/e2e/world"
)

func (r *rig) startWorld() *world.World {
	r.Helper()
	w, err := world.Start()
	r.check(err)
	r.Cleanup(func() { r.check(w.Close()) })
	return w
}

// policy installs a policy, and returns its name.
func (r *rig) policy(text string) string {
	name := newID()
	file := r.write("/etc/agentvm/policies/"+name+".yaml", "version: 1\n"+strings.ReplaceAll(text, "\t", ""))
	r.Cleanup(func() { _ = os.Remove(file) })
	return name
}

func withPolicy(name string) oci.SpecOpts { return annotate("policy", name) }

func annotate(key, value string) oci.SpecOpts {
	return oci.WithAnnotations(map[string]string{"io.agentvm." + key: value})
}

// annotation returns the flag that sets an annotation in ctr, nerdctl and docker.
func annotation(key, value string) string { return "--annotation=io.agentvm." + key + "=" + value }

// fails runs a command that must fail with a message.
func (r *rig) fails(args []string, words ...string) {
	r.Helper()
	got := r.try(args...)
	if got.status == 0 {
		r.Errorf("%s succeeded", args)
	}
	r.contains(fmt.Sprint("the error of ", args), got.stderr, words...)
}

// listing returns the rows of one of agentvm's commands.
func listing[T any](r *rig, args ...string) (rows []T) {
	r.Helper()
	r.check(json.Unmarshal([]byte(r.must(append([]string{"agentvm"}, append(args, "--json")...)...)), &rows))
	return rows
}

// in runs a script in one of nerdctl's containers.
func (r *rig) in(container, script string) string {
	r.Helper()
	return r.must("nerdctl", "exec", container, "sh", "-ec", script)
}

// beside returns the path of a program that is built with the suite.
func beside(program string) string {
	self, _ := os.Executable()
	return filepath.Join(filepath.Dir(self), program)
}

// startOnline runs a container that has the probe, both address families and the world's resolver.
func (r *rig) startOnline(image string, options ...oci.SpecOpts) *task {
	r.Helper()
	c := r.create(r.container(image, append(options,
		bind(beside("probe"), "/probe", "ro"), oci.WithEnv([]string{fmt.Sprint("FACTOR=", factor)}),
		bind(r.write(r.TempDir()+"/resolv.conf", "nameserver "+world.Resolver+"\n"), "/etc/resolv.conf"),
	)...), cio.NullIO)
	r.wire(proc(int(c.Pid()), "ns/net"))
	r.check(c.Start(r.ctx))
	return c
}

// probes takes pairs of an attempt and an expected prefix of its result, and checks each pair.
func (t *task) probes(pairs ...string) {
	t.r.Helper()
	args := []string{"/probe"}
	for pair := range slices.Chunk(pairs, 2) {
		args = append(args, pair[0])
	}
	got := t.try(args...)
	for i, result := range strings.Split(t.r.succeeded(args, got), "\n") {
		if want := pairs[2*i+1]; !strings.HasPrefix(result, want) {
			t.r.Errorf("%s: got %q, want %q\n%s", pairs[2*i], result, want, got.stderr)
		}
	}
}

func (r *rig) audited(container string) (records []audit.Record) {
	r.Helper()
	for line := range strings.Lines(r.must("agentvm", "audit", "--json", container)) {
		records = append(records, audit.Record{})
		r.check(json.Unmarshal([]byte(line), &records[len(records)-1]))
	}
	return records
}

// denials lists the targets of a container's denials, in order.
func (r *rig) denials(container string) string {
	r.Helper()
	var targets []string
	for _, record := range r.audited(container) {
		if record.Verdict == audit.Deny {
			targets = append(targets, record.Target)
			if record.Sandbox == "" || record.Rule == "" {
				r.Errorf("%+v does not name its sandbox and its rule", record)
			}
		}
	}
	return strings.Join(targets, " ")
}

func lines(each ...string) string { return strings.Join(slices.Sorted(slices.Values(each)), "\n") }

func (t *task) end() {
	t.r.Helper()
	t.kill(9)
	t.r.wait(t)
	t.remove()
}
