//go:build e2e

package e2e

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/backend/containerd"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
)

func TestCoreForkHasFilesAndBackgroundCommands(t *testing.T) {
	r := onCore(t, containerd.Config{})
	parent := r.newBox(backend.Spec{Name: "first", Memory: 128 << 20})
	job, err := r.StartCommand(r.ctx, parent, coreScript("mkfifo /tmp/go; echo waiting; cat /tmp/go"))
	r.check(err)
	terminal, err := r.OpenTerminal(r.ctx, parent, backend.TerminalSpec{Argv: []string{"sleep", "100000"}})
	r.check(err)
	r.shell(parent, "echo before >file; until [ -e /tmp/go ] && pidof sleep; do usleep 100000; done")
	fork := r.forkBox(parent)
	r.check(terminal.Close())
	r.equal("the templates", len(listing[snapshot.Template](r.rig, "template", "ls")), 0)
	r.shell(parent, "echo parent >>file")

	r.check(coreError(r.Suspend(r.ctx, fork, time.Time{})))
	r.check(r.Expire(r.ctx))
	all, err := r.List(r.ctx, "alice")
	r.check(err)
	r.equal("the list", fmt.Sprint(len(all), all[0].ID, all[1].Name, all[1].Status, all[1].Memory), fmt.Sprint(2, parent.ID, "first", backend.Suspended, 128<<20))
	r.check(r.Delete(r.ctx, parent))
	r.equal("the fork's file, and its inherited terminals", r.shell(fork, "echo fork >/tmp/go; cat file; pidof sleep | wc -w"), "before\n0")
	r.within(10*time.Second, "the fork's command ends", func() bool {
		job, err = r.GetCommand(r.ctx, fork, job.ID)
		r.check(err)
		return job.Outcome == backend.Completed
	})
	r.equal("its output", string(job.Stdout), "waiting\nfork\n")
}

func TestCoreExpiry(t *testing.T) {
	var logged buffer
	r := onCore(t, containerd.Config{KeepExpired: limit(time.Second), Log: slog.New(slog.NewTextHandler(&logged, nil))})
	after := limit(500 * time.Millisecond)
	box := r.newBox(backend.Spec{ExpiresAfter: after + time.Second})
	busy := make(chan error)
	go func() {
		busy <- coreError(r.RunCommand(r.ctx, box, coreScript(fmt.Sprint("sleep ", after.Seconds()+2)), nil))
	}()
	r.within(20*time.Second, "a command outlasts the expiry", func() bool {
		r.check(r.Expire(r.ctx))
		select {
		case err := <-busy:
			r.check(err)
			return true
		default:
			return false
		}
	})
	r.within(5*time.Second, "it expires", func() bool { return r.statusOf(box) == backend.Expired })
	r.refused("a command", coreError(r.RunCommand(r.ctx, box, coreScript("true"), nil)), backend.ErrExpired)
	r.check(r.Expire(r.ctx))
	r.equal("its status after the sweep", r.statusOf(box), backend.Expired)
	r.equal("its task and disk", strings.Contains(r.must("ctr", "task", "ls")+r.must("ctr", "snapshot", "ls"), box.ID), false)
	r.within(5*time.Second, "it is forgotten", func() bool {
		r.check(r.Expire(r.ctx))
		return errors.Is(coreError(r.Get(r.ctx, box)), backend.ErrNotFound)
	})

	ended := r.newBox(backend.Spec{MaxLifetime: limit(2 * time.Second), Network: coreOffline})
	r.refused("a command that outlasts the lifetime", coreError(r.RunCommand(r.ctx, ended, coreScript("sleep 100000"), nil)), backend.ErrExpired)
	r.check(r.Expire(r.ctx))
	r.equal("its task", strings.Contains(r.must("ctr", "task", "ls"), ended.ID), false)
	r.contains("the log", logged.String(), box.ID+` token=alice reason="it has expired`, ended.ID+` token=alice reason="it has reached its lifetime`)
}

const coreVictim = "AGENTVM_TEST_VICTIM"

// The suite re-executes itself as a client that a test will kill. That client runs in init, because TestMain would start
// containers.
func init() {
	id := os.Getenv(coreVictim)
	if id == "" {
		return
	}
	fmt.Println(forkDuringACommand(backend.Ref{Owner: "alice", ID: id}))
	os.Exit(1)
}

func forkDuringACommand(box backend.Ref) error {
	program, _ := exec.LookPath("agentvm")
	service, err := containerd.Open(context.Background(), containerd.Config{Program: program})
	if err != nil {
		return err
	}
	return coreError(service.RunCommand(context.Background(), box, coreScript("echo started; sleep 100000"), func(backend.Chunk) error {
		fmt.Println("forking")
		return coreError(service.Fork(context.Background(), box, ""))
	}))
}

func TestCoreCollectsWhatAKilledClientLeaves(t *testing.T) {
	r := onCore(t, containerd.Config{})
	box := r.newBox(backend.Spec{})
	job, err := r.StartCommand(r.ctx, box, coreScript("tail -f /dev/null"))
	r.check(err)
	self, _ := os.Executable()
	victim := exec.CommandContext(r.ctx, self)
	victim.Env = append(os.Environ(), coreVictim+"="+box.ID)
	output, err := victim.StdoutPipe()
	r.check(errors.Join(err, victim.Start()))
	said, _ := bufio.NewReader(output).ReadString('\n')
	r.equal("what the client says", said, "forking\n")
	templates := func() int { return len(glob("/var/lib/agentvm/saved/_/cntr_*")) }
	r.within(20*time.Second, "the fork's template is there", func() bool {
		r.check(r.Expire(r.ctx)) // Expire must not disturb the work of a live client.
		return templates() == 1
	})
	r.check(victim.Process.Kill())
	_ = victim.Wait()
	containers := func() int { return strings.Count(r.must("ctr", "container", "ls", "-q"), "cntr_") }
	r.equal("the containers before the sweep", containers(), 2)
	all, err := r.List(r.ctx, "alice")
	r.check(err)
	r.equal("the sandboxes that are listed", len(all), 1)

	r.within(20*time.Second, "the half-made fork is collected", func() bool { return r.Expire(r.ctx) == nil && containers() == 1 })
	r.equal("the templates", templates(), 0)
	r.equal("the dead client's commands", r.shell(box, "pidof sleep | wc -w"), "0")
	job, err = r.GetCommand(r.ctx, box, job.ID)
	r.check(err)
	r.equal("the background command", job.Outcome, backend.InProgress)
}

func TestCoreNetworkGoesWithTheTask(t *testing.T) {
	r := onCore(t, containerd.Config{})
	box := r.newBox(backend.Spec{Network: backend.Network{Secrets: []backend.Secret{{Domain: "api.test", Name: "TOKEN", Value: "real"}}}})
	held := func() int {
		return len(glob("/var/lib/cni/networks/agentvm-api/10.*")) + len(glob("/etc/agentvm/policies/cntr_*"))
	}
	r.equal("the address and the policy", held(), 2)
	r.must("ctr", "task", "rm", "-f", box.ID)
	r.equal("what is left of them", held(), 0)
	r.check(r.Expire(r.ctx))
	r.equal("the status", r.statusOf(box), backend.Stopped)
	secrets := stateDir + "/api/*/secrets/*"
	r.equal("the secrets of the stopped sandbox", len(glob(secrets)), 1)
	r.must("ctr", "container", "rm", box.ID)
	r.check(r.Expire(r.ctx))
	r.equal("the secrets once its container is gone", len(glob(secrets)), 0)
}
