//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"sync"
	"testing"
)

// prepareDocker lets dockerd create its permanent state, such as its parent cgroup and its mount of the host's network namespace,
// which must not count as any test's leak.
var prepareDocker = sync.OnceValue(func() error {
	lastClean = nil
	for _, flag := range []string{"--network=host", "--runtime=agentvm"} {
		if output, err := exec.Command("docker", "run", "--rm", flag, busybox, "true").CombinedOutput(); err != nil {
			return fmt.Errorf("the first container with %s: %w: %s", flag, err, output)
		}
	}
	return nil
})

// needsDocker must be called before the test's rig is created.
func needsDocker(t *testing.T) *testing.T {
	if os.Getenv("AGENTVM_DOCKER") == "" {
		t.Skip("this needs dockerd: run it under `test/with-env --docker`")
	}
	if err := prepareDocker(); err != nil {
		t.Fatal(err)
	}
	return t
}

// dockerRuntime returns the name of the rig's runtime in daemon.json.
func (r *rig) dockerRuntime() string {
	return map[string]string{agentvm: "agentvm", runc: "runc"}[r.runtime]
}

func (r *rig) docker(args ...string) string {
	r.Helper()
	return r.must(append([]string{"docker"}, args...)...)
}

// dockerRun is the command line that runs a container to its end.
func (r *rig) dockerRun(args ...string) []string {
	return append([]string{"docker", "run", "--rm", "--runtime", r.dockerRuntime()}, args...)
}

// dockerNetwork makes a user-defined network, and returns its name.
func (r *rig) dockerNetwork(subnet string, flags ...string) string {
	r.Helper()
	name := newID()
	r.undo("docker", "network", "rm", name)
	r.docker(slices.Concat([]string{"network", "create", "--subnet", subnet}, flags, []string{name})...)
	return name
}

// dockerContainer is a container that a test drives through Docker's client.
type dockerContainer struct {
	r    *rig
	name string
}

// newDockerContainer creates a container with a Docker subcommand, given as verb.
func (r *rig) newDockerContainer(verb []string, args ...string) dockerContainer {
	r.Helper()
	c := dockerContainer{r, newID()}
	r.undo("docker", "rm", "--force", "--volumes", c.name)
	r.docker(slices.Concat(verb, []string{"--name", c.name}, args)...)
	return c
}

func (r *rig) dockerDetach(args ...string) dockerContainer {
	r.Helper()
	return r.newDockerContainer(append([]string{"run", "--detach", "--runtime", r.dockerRuntime()}, r.rootFlags()...), args...)
}

// servePage is a script that serves its first argument as a web page.
const servePage = `printf "$0" >/tmp/index.html; exec httpd -f -h /tmp`

// dockerPeer starts a container that serves its name as a page. It runs under runc, which avoids starting a VM.
func (r *rig) dockerPeer(network, name, address string) dockerContainer {
	r.Helper()
	c := r.newDockerContainer([]string{"run", "--detach"}, "--network", network, "--network-alias", name, "--ip", address, busybox, "sh", "-c", servePage, name)
	r.serves("http://"+address+"/", name)
	return c
}

// withDockerProbe prepends the flags that give a container the probe.
func withDockerProbe(args ...string) []string {
	return append([]string{"--volume", beside("probe") + ":/probe:ro", "--env", fmt.Sprint("FACTOR=", factor)}, args...)
}

func (c dockerContainer) try(script string) outcome {
	c.r.Helper()
	return c.r.try("docker", "exec", c.name, "sh", "-ec", script)
}

// sh runs a script that must succeed, and returns its trimmed output.
func (c dockerContainer) sh(script string) string {
	c.r.Helper()
	return c.r.succeeded(script, c.try(script))
}

// probe returns the results of some attempts, one per line.
func (c dockerContainer) probe(attempts ...string) string {
	c.r.Helper()
	return c.r.docker(append([]string{"exec", c.name, "/probe"}, attempts...)...)
}

func (c dockerContainer) inspect(format string) string {
	c.r.Helper()
	return c.r.docker("inspect", "--format", format, c.name)
}
