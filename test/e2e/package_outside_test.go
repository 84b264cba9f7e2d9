//go:build e2e

package e2e

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
)

// outsider is a running copy of the program in test/e2e/outside.
type outsider struct {
	*exec.Cmd
	input  io.Closer
	stderr *buffer
	ids    []string
}

// startOutsider runs the program from a directory that has no release beside it, and waits until its sandboxes run.
func (r *rig) startOutsider(archive string, count int) outsider {
	r.Helper()
	program := r.write(r.TempDir()+"/bin/outside", read(beside("outside")))
	o := outsider{Cmd: r.command(program, archive, fmt.Sprint(count)), stderr: &buffer{}}
	o.Stderr, o.SysProcAttr = o.stderr, &syscall.SysProcAttr{Setpgid: true}
	var err error
	o.input, err = o.StdinPipe()
	r.check(err)
	output, err := o.StdoutPipe()
	r.check(err)
	r.check(o.Start())
	r.Cleanup(func() { _, _ = o.Process.Kill(), o.Wait() })
	line, _ := bufio.NewReader(output).ReadString('\n')
	if o.ids = strings.Fields(line); len(o.ids) != count {
		_ = o.Wait()
		r.Fatalf("the program has not started its sandboxes: %s", o.stderr)
	}
	return o
}

// watcher returns the PID of the process that cleans up after the program.
func (o outsider) watcher(r *rig) int {
	r.Helper()
	for _, text := range processes() {
		pid := r.number(text)
		if statusField(pid, "PPid") == fmt.Sprint(o.Process.Pid) && strings.Contains(read(proc(pid, "cmdline")), "sandbox-watch") {
			return pid
		}
	}
	r.Fatal("the program has no watcher")
	return 0
}

func (r *rig) runsSandboxesWithoutContainerd(count int) {
	archive := r.exportImage(busybox)
	r.killContainerd()
	defer r.reviveContainerd()
	o := r.startOutsider(archive, count)

	records := listing[inventory.Record](r, "ls")
	r.equal("the number of sandboxes", len(records), count)
	uids := map[string]bool{}
	for _, record := range records {
		r.equal("a sandbox's owner", record.ShimPID, o.Process.Pid)
		uids[statusField(record.VMMPID, "Uid")], uids[statusField(record.TaskPID, "Uid")] = true, true
	}
	if len(uids) != 2*count || uids["0"] || uids[""] {
		r.Errorf("the processes of %d sandboxes have the users %v", count, uids)
	}
	r.equal("what gc finds beside them", r.must("agentvm", "gc"), "no leftovers")

	r.check(o.input.Close())
	err := o.Wait()
	r.equal("what the program has logged", o.stderr.String(), "")
	r.check(err)
	r.equal("the number of owners", countEntries(stateDir+"/owners"), 0)
}

func TestPackageRunsSandboxesWithoutContainerd(t *testing.T) {
	onAgentvm(t).runsSandboxesWithoutContainerd(2)
}

func TestLongPackageRunsTenSandboxesWithoutContainerd(t *testing.T) {
	takesMinutes(t)
	onAgentvm(t).runsSandboxesWithoutContainerd(10)
}

// The check for leaks at the end of each test covers the processes, mounts, cgroups, links and addresses.
func TestPackageSandboxesEndWithTheirProcess(t *testing.T) {
	r := onAgentvm(t)
	o := r.startOutsider(r.exportImage(busybox), 2)
	r.must("agentvm", "suspend", o.ids[0])
	r.check(syscall.Kill(o.watcher(r), syscall.SIGTERM)) // A service manager sends this to all of a service's processes.
	r.check(syscall.Kill(-o.Process.Pid, syscall.SIGKILL))
	r.within(10*time.Second, "the watcher has cleaned up", func() bool { return countEntries(stateDir+"/owners") == 0 })
	r.equal("the sandboxes", r.must("agentvm", "ls", "--json"), "[]")
}

func TestPackageSandboxesWithoutAWatcherAreLeftToGC(t *testing.T) {
	r := onAgentvm(t)
	o := r.startOutsider(r.exportImage(busybox), 1)
	r.sigkill(o.watcher(r))
	r.sigkill(o.Process.Pid)
	_ = o.Wait()
	r.equal("the status", r.sandbox(o.ids[0]).Status, inventory.Lost)

	// After a power loss, the record in the bundle may be empty, and gc must then work from the jail.
	records, _ := filepath.Glob(stateDir + "/owners/*/*/agentvm.json")
	r.equal("the number of bundles", len(records), 1)
	r.check(os.Truncate(records[0], 0))
	r.contains("what gc would remove", r.must("agentvm", "gc", "--dry-run"), stateDir+"/owners/")
	r.contains("what gc removes", r.must("agentvm", "gc"), stateDir+"/jails/")
	r.equal("what is left for gc", r.must("agentvm", "gc"), "no leftovers")
	r.equal("the number of owners", countEntries(stateDir+"/owners"), 0)
}

func TestPackageSaysWhatItNeeds(t *testing.T) {
	r := onAgentvm(t)
	dir := r.TempDir()
	program := r.write(dir+"/outside", read(beside("outside")))
	r.must("chmod", "755", filepath.Dir(dir), dir, program)
	cmd := r.command(program)
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	r.contains("the error without root", r.finish(cmd).stderr, "needs root")

	// This agentvm has no release around it.
	r.fails([]string{"env", "PATH=" + filepath.Dir(r.write(dir+"/bin/agentvm", "")), program}, "agentvm is not installed")
	r.fails([]string{"agentvm", "sandbox-watch", dir, "0.0.1"}, "built with agentvm 0.0.1")
}
