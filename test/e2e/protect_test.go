//go:build e2e

package e2e

import (
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
)

// allowed runs each attempt in one shell, and returns those that were not refused with EPERM.
func (t *task) allowed(attempts ...string) string {
	t.r.Helper()
	const each = `for attempt; do case $( (eval "$attempt") 2>&1) in *"not permitted"*) ;; *) echo "$attempt" ;; esac; done`
	return t.r.succeeded(attempts, t.try(append([]string{"sh", "-c", each, "sh"}, attempts...)...))
}

func TestProtectedPathsHoldAgainstAPrivilegedGuest(t *testing.T) {
	r := onAgentvm(t)
	dir := r.TempDir()
	r.must("git", "init", "-q", dir)
	config := read(dir + "/.git/config")
	c := r.startWith(cio.NullIO, python, oci.WithPrivileged, oci.WithAllDevicesAllowed, bind(dir, "/w"), bind(dir, "/again"),
		oci.WithProcessCwd("/w"), withPolicy(r.policy("protect: [git, /w/.mcp.json]")))

	r.equal("what was allowed", c.allowed(
		"touch .mcp.json", "touch /again/.mcp.json", "touch .git/hooks/pre-commit", "/bin/echo x >>.git/config",
		"ln .git/config second", "mv .git old", "mkdir -p nested/.git",
	), "")
	r.equal("the config", read(dir+"/.git/config"), config)
	r.equal("whether the protected file exists", exists(dir+"/.mcp.json"), false)

	c.sh("echo work >file; git add file; git -c user.name=a -c user.email=a@example.com commit -qm guest; git init -q /root/own")
	r.equal("the host's log", r.must("git", "-C", dir, "log", "--format=%s"), "guest")
	r.within(5*time.Second, "the audit log has the denials", func() bool {
		log := r.must("agentvm", "audit", "--json", c.ID())
		return strings.Contains(log, "/w/.mcp.json") && strings.Contains(log, "/w/.git/hooks/pre-commit")
	})
}

func TestHostEnforcesAReadOnlyBindInsideAWritableOne(t *testing.T) {
	r := onAgentvm(t)
	dir := r.TempDir()
	r.write(dir+"/ro/file", "kept")
	c := r.start(oci.WithPrivileged, oci.WithAllDevicesAllowed, bind(dir, "/w"), bind(dir+"/ro", "/w/ro", "ro"))
	c.sh("umount /w/ro; echo free >/w/file")
	r.equal("what was allowed", c.allowed("echo x >/w/ro/file", "rm /w/ro/file", "mkdir /w/ro/dir", "mv /w/ro /w/old"), "")
	r.equal("the files", read(dir+"/ro/file")+read(dir+"/file"), "keptfree\n")
}
