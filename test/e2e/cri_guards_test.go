//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/agentvm/agentvm/test/e2e/world"
)

func mountOf(host, container string, readOnly bool) object {
	return object{"host_path": host, "container_path": container, "readonly": readOnly}
}

// idle starts a container that waits for execs.
func (p *criPod) idle(fields object) *criContainer {
	p.r.Helper()
	fields["command"] = []string{"sleep", "1000"}
	c := p.create(fields)
	p.r.must("crictl", "start", c.id)
	return c
}

func (c *criContainer) refuses(text, message string) {
	c.r.Helper()
	c.r.contains("the failure of "+text, c.sh("! ("+text+") 2>&1"), message)
}

func TestCRIEachContainerOfAPodUsesItsCredential(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	w := r.startWorld()
	r.useResolver(world.Resolver)
	policy := r.policy(fmt.Sprintf(`namespaces: [default]
		trust: [%s]
		credentials: [{env: TOKEN, file: %s, hosts: [api.test]}]
		`, r.write(r.TempDir()+"/ca.pem", string(w.CA)), r.setSecret("token", secret)))
	p := r.runPod(object{"annotations": object{"io.agentvm.policy": policy}, "dns_config": object{"servers": []string{world.Resolver}}})
	// The first container's trust store must still work after the second container's has been created.
	both := []*criContainer{
		p.idle(object{"mounts": []object{mountOf(beside("probe"), "/probe", true)}}),
		p.idle(object{"mounts": []object{mountOf(beside("probe"), "/probe", true)}}),
	}
	for i, c := range both {
		got := c.sh(fmt.Sprintf(`FACTOR=%d /probe 'fetch GET https://api.test/%d bearer $TOKEN'; env`, factor, i))
		r.contains("the answer", got, "200 hello")
		r.equal("whether the container has the secret", strings.Contains(got, secret), false)
	}
	r.equal("the requests with the secret", strings.Count(requests(w), secret), len(both))
	other := p.r.jsonFile(object{"metadata": object{"name": "other"}, "image": object{"image": busybox}, "annotations": object{"io.agentvm.policy": "public"}})
	r.contains("a container with another policy", r.try("crictl", "start", r.must("crictl", "create", p.id, other, p.config)).stderr, "share one network")
}

func TestCRIPathIsProtectedFromTheWholePod(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	dir := r.TempDir()
	r.write(dir+"/kept", "kept")
	p := r.runPod(object{"annotations": object{"io.agentvm.policy": r.policy("namespaces: [default]\nprotect: [/work/kept]\n")}})
	owner := p.idle(object{"mounts": []object{mountOf(dir, "/work", false)}})
	other := p.idle(object{"mounts": []object{mountOf(dir, "/elsewhere", false)}})
	other.refuses("echo x >>/elsewhere/kept", "not permitted")
	r.must("crictl", "stop", "--timeout", "0", owner.id)
	other.refuses("echo x >/elsewhere/free; rm /elsewhere/kept", "not permitted")
	r.equal("the files", read(dir+"/kept")+read(dir+"/free"), "keptx\n")
}

func TestCRIRestartsLeaveNothingInThePod(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	p, dir := r.runPod(nil), r.TempDir()
	var after []int
	for attempt := range 4 {
		c := p.create(object{
			"metadata": object{"name": "main", "attempt": attempt}, "command": []string{"sh", "-c", "ls -R /etc /shared; exit 1"},
			"mounts": []object{mountOf(dir, "/shared", false), mountOf(r.write(r.TempDir()+"/log", ""), "/dev/termination-log", false)},
		})
		r.must("crictl", "start", c.id)
		r.equal("the status", c.exitCode(), 1)
		r.must("crictl", "rm", c.id)
		after = append(after, countEntries(proc(findProcess("agentvm-fs"), "fd")))
	}
	r.equal("the file server's descriptors", after[len(after)-1], after[0])
}

func TestCRIPodInAUserNamespace(t *testing.T) {
	needsCRI(t)
	likeRunc(t, func(r *rig) {
		const podMode, containerMode = 0, 1
		ids := []object{{"container_id": 0, "host_id": 100000, "length": 65536}}
		users := object{"mode": podMode, "uids": ids, "gids": ids}
		dir := r.TempDir()
		r.check(os.Chmod(dir+"/..", 0o755))
		volume := mountOf(dir, "/volume", false)
		volume["uidMappings"], volume["gidMappings"] = ids, ids
		p := r.runPod(object{
			"port_mappings": []object{{"container_port": 80, "host_port": 8080}},
			"linux":         object{"security_context": object{"namespace_options": object{"userns_options": users}}},
		})
		c := p.idle(object{
			"mounts": []object{volume},
			"linux":  object{"security_context": object{"namespace_options": object{"userns_options": users, "pid": containerMode}}},
		})
		r.equal("what it sees", strings.Join(strings.Fields(c.sh(`
			cd /volume; printf page >new; mv new index.html; ln index.html link; touch /own; mv /own /moved
			httpd -h /volume >/dev/null 2>&1; cat /proc/self/uid_map; stat -c %u link /moved /bin/busybox`)), " "), "0 100000 65536 0 0 0")
		r.serves("http://127.0.0.1:8080/", "page")
		var st syscall.Stat_t
		r.check(syscall.Stat(dir+"/link", &st))
		r.equal("the owner on the host", st.Uid, uint32(0))
	})
}
