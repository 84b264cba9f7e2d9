//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path"
	"strings"
	"syscall"
	"testing"
	"time"
)

const (
	restartedHeader = "X-Sandbox-Restarted-At"
	// recall prints a note from the sandbox's disk, and a note that exists only in its memory.
	recall = `{"command":"cat note; cat /dev/shm/note 2>/dev/null || echo forgotten"}`
)

// recalled returns the output of recall, and whether the response reported a restart.
func (r *apiRig) recalled(container string) string {
	r.Helper()
	a := r.api.Want(200, "POST "+container+"/commands", recall)
	return strings.Join(append(strings.Fields(a.Get("stdout")), a.Get("restarted")), " ")
}

func (r *apiRig) awaitNoTask(container string) {
	r.Helper()
	r.within(10*time.Second, "the task is gone", func() bool { return !strings.Contains(r.must("ctr", "task", "ls", "-q"), path.Base(container)) })
}

func (r *apiRig) killShim(container string) {
	r.Helper()
	r.sigkill(r.sandbox(path.Base(container)).ShimPID)
	r.awaitNoTask(container)
}

func TestAPISandboxOutlastsItsShimAndItsVMM(t *testing.T) {
	r := onAPI(t, python)
	w := r.startWorld()
	r.configure(fmt.Sprintf("widest_policy = %q", r.policy("allow: [api.test, other.test]\ntrust: ["+r.write(r.TempDir()+"/ca.pem", string(w.CA))+"]")))
	r.start("serve")
	container := r.api.Create(`"network_policy":{"type":"allowlist","allowed_domains":["api.test"],` +
		`"domain_secrets":[{"domain":"api.test","name":"KEY","value":"` + secret + `"}]}`)
	checkEgress := func(when string) {
		r.Helper()
		r.sh(container, `curl -fsS -H "Authorization: Bearer $KEY" https://api.test/; ! curl -fs http://other.test/`)
		r.equal("the requests "+when, requests(w), "GET https://api.test/ "+secret)
	}
	r.sh(container, "echo first >note; echo remembered >/dev/shm/note")
	job := container + "/commands/" + r.api.Want(200, "POST "+container+"/commands", `{"command":"sleep 99999","background":true}`).Get("id")

	r.api.Want(200, "POST "+container+"/suspend", "")
	r.killShim(container)
	r.crash()
	r.gc()
	r.equal("its status without a shim", r.status(container), "suspended")
	r.equal("what it has after its shim's death", r.recalled(container), "first remembered false")
	r.equal("its background command", r.api.Want(200, "GET "+job, "").Get("status"), "running")
	checkEgress("after the resume")

	// Nothing here calls sync, and the next request comes before the runtime has seen the death.
	r.sh(container, "echo second >note")
	file := r.api.Upload(200, container, "uploaded", "kept").Get("id")
	r.sigkill(r.sandbox(path.Base(container)).VMMPID)
	download := r.api.Want(200, "GET "+container+"/files/"+file+"/content", "")
	r.equal("the upload", download.Body, "kept")
	r.equal("the time of the restart", download.Header.Get(restartedHeader), r.api.Want(200, "GET "+container, "").Get("restarted_at"))
	r.equal("what it has after its VMM's death", r.recalled(container), "second forgotten true")
	lost := r.api.Want(200, "GET "+job, "")
	r.equal("its background command, with no second notice", lost.Get("status")+lost.Header.Get(restartedHeader), "killed")
	checkEgress("after the boot")

	r.must("agentvm", "policy", "set", path.Base(container), "none")
	answered := r.startWaiting(container)
	r.killShim(container)
	r.equal("the answer to a command that was running", (<-answered).Get("error.code"), "container_stopped")
	r.equal("its status", r.status(container), "stopped")
	text, _ := r.api.MCP("").Call("run_command", fmt.Sprintf(`{"command":"cat note","sandbox_id":%q}`, path.Base(container)), false, "second")
	r.contains("what MCP says", text, "was restarted", "are gone")
	r.sh(container, "! curl -fs http://api.test/")
	r.equal("the requests under the policy that the operator had set", requests(w), "")

	r.equal("whether a removal is logged before the delete", strings.Contains(r.log.String(), "removing"), false)
	r.api.Want(200, "DELETE "+container, "")
	r.awaitOutput(r.log, "removing a sandbox and its data\" sandbox="+path.Base(container))
	r.equal("what is left in the state directory", len(glob(stateDir+"/api/*")), 0)
}

func TestAPISandboxesOutlastAPowerLoss(t *testing.T) {
	r := onAPI(t, busybox)
	r.startWorld()
	r.rig.start(withBlockRoot).end() // This puts its boot template among those that are moved.
	image := r.ext4Image("4G")
	r.moveState(image)
	r.Cleanup(r.deleteAll)
	r.configure(`widest_policy = "open"`, `defaults.policy = "open"`)
	r.start("serve")
	asleep, awake := r.api.Create(), r.api.Create()
	r.must("sync", "--file-system", stateDir) // The kernel would sync within seconds. Later writes must rely on the product's syncs.
	for _, container := range []string{asleep, awake} {
		r.sh(container, "echo first >note; echo remembered >/dev/shm/note")
		r.api.Want(200, "POST "+container+"/suspend", "")
	}
	r.sh(awake, "echo second >note") // Its saved memory is older than its disk from here on.
	r.killServer()
	r.cutPower(image)

	r.gc()
	r.start("serve")
	r.equal("the states", r.status(asleep)+" "+r.status(awake), "suspended stopped")
	r.equal("what the suspended one has", r.recalled(asleep), "first remembered false")
	r.equal("what the running one has", r.recalled(awake), "second forgotten true")
	for _, container := range []string{asleep, awake} {
		r.sh(container, "wget -qO/dev/null http://site.test/")
	}
	r.equal("the addresses in use", len(glob("/var/lib/cni/networks/agentvm-api/10.*")), 2)
}

func TestLongAPIForkOutlastsAShutdownAndDamagedMemory(t *testing.T) {
	takesMinutes(t)
	r := onAPI(t, busybox)
	policy := r.policy("allow: [api.test]")
	r.configure(fmt.Sprintf("defaults.policy = %q", policy))
	r.start("serve")
	parent := r.api.Create()
	r.sh(parent, "echo first >note; echo remembered >/dev/shm/note")
	r.must("agentvm", "policy", "set", path.Base(parent), "none")
	fork := "/containers/" + r.api.Want(200, "POST "+parent+"/fork", "").Get("id")
	r.equal("the fork's policy", r.sandbox(path.Base(fork)).Policy, r.sandbox(path.Base(parent)).Policy)
	r.api.Want(200, "DELETE "+parent, "")

	// A node that shuts down sends these to every process.
	r.api.Want(200, "POST "+fork+"/suspend", "")
	anchor := r.sandbox(path.Base(fork)).TaskPID
	r.check(syscall.Kill(anchor, syscall.SIGHUP))
	r.check(syscall.Kill(anchor, syscall.SIGTERM))
	r.awaitNoTask(fork)
	r.api.Want(200, "POST "+fork+"/suspend", fmt.Sprintf(`{"until":%d}`, time.Now().Add(limit(time.Second)+time.Second).Unix()))
	r.within(30*time.Second, "it wakes at its time", func() bool { return r.status(fork) == "running" })
	r.equal("what it has after a shutdown", r.recalled(fork), "first remembered false")

	r.api.Want(200, "POST "+fork+"/suspend", "")
	r.killShim(fork)
	file := "/etc/agentvm/policies/" + policy + ".yaml"
	r.check(os.Rename(file, file+".away"))
	r.api.Want(500, "POST "+fork+"/resume", "")
	r.check(os.Rename(file+".away", file))
	r.equal("what it has after a fault of the node", r.recalled(fork), "first remembered false")

	r.api.Want(200, "POST "+fork+"/suspend", "")
	r.killShim(fork)
	r.check(os.Truncate(glob(stateDir + "/api/*/memory/state")[0], 1))
	r.equal("what it has after its memory was damaged", r.recalled(fork), "first forgotten true")
	r.equal("what its own fork has", r.recalled("/containers/"+r.api.Want(200, "POST "+fork+"/fork", "").Get("id")), "first forgotten false")
}

func TestLongAPIIdleSandboxOutlastsItsShim(t *testing.T) {
	takesMinutes(t)
	r := onAPI(t, busybox)
	r.start("serve")
	container := r.api.Create(`"idle_suspend":"1s"`)
	r.sh(container, "echo first >note; echo remembered >/dev/shm/note")
	for range 2 { // The second time, a resumed VM is saved.
		r.awaitStatus(path.Base(container), "suspended", time.Minute)
		r.killShim(container)
		r.equal("what it has", r.recalled(container), "first remembered false")
	}
}
