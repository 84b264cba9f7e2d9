//go:build e2e

package e2e

import (
	"errors"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
)

// outcome is how a command or a process in a container ended.
type outcome struct {
	stdout, stderr string
	status         int
}

func (r *rig) command(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(r.ctx, args[0], args[1:]...)
	cmd.WaitDelay = limit(time.Second)
	return cmd
}

// clientNoise is what nerdctl sometimes prints, under any runtime, when its logger exits after the shim.
var clientNoise = regexp.MustCompile(`(?m)^time=.*msg="forward signal child exited".*\n`)

// finish runs a command to its end, and captures each output stream that the caller has not redirected.
func (r *rig) finish(cmd *exec.Cmd) outcome {
	r.Helper()
	var stdout, stderr strings.Builder
	if cmd.Stdout == nil {
		cmd.Stdout = &stdout
	}
	cmd.Stderr = &stderr
	err := cmd.Run()
	if _, exited := errors.AsType[*exec.ExitError](err); err != nil && !exited || r.ctx.Err() != nil {
		r.Fatalf("%s: %v\n%s", cmd.Args, errors.Join(err, r.ctx.Err()), &stderr)
	}
	return outcome{stdout.String(), clientNoise.ReplaceAllString(stderr.String(), ""), cmd.ProcessState.ExitCode()}
}

func (r *rig) try(args ...string) outcome {
	r.Helper()
	return r.finish(r.command(args...))
}

// succeeded fails the test unless the outcome is a success, and returns the trimmed output.
func (r *rig) succeeded(what any, o outcome) string {
	r.Helper()
	if o.status != 0 {
		r.Fatalf("%v exited with %d:\n%s%s", what, o.status, o.stdout, o.stderr)
	}
	return strings.TrimSpace(o.stdout)
}

func (r *rig) must(args ...string) string {
	r.Helper()
	return r.succeeded(args, r.try(args...))
}

// undo runs a clean-up command when the test ends, and ignores its failure.
func (r *rig) undo(args ...string) {
	r.Cleanup(func() { _ = exec.Command(args[0], args[1:]...).Run() })
}

// ctrRun is the command line that runs busybox to its end.
func (r *rig) ctrRun(flags []string, args ...string) []string {
	return slices.Concat([]string{"ctr", "run", "--rm", "--runtime", r.runtime}, flags, []string{busybox, newID()}, args)
}

// ctrDetach starts a container with ctr, and returns its ID. The flags end with the image.
func (r *rig) ctrDetach(flags []string, args ...string) string {
	r.Helper()
	id := newID()
	r.undo("ctr", "container", "rm", id)
	r.undo("ctr", "task", "rm", "-f", id)
	r.must(slices.Concat([]string{"ctr", "run", "-d", "--null-io", "--runtime", r.runtime}, flags, []string{id}, args)...)
	return id
}

func (r *rig) ctrExec(id, script string) string {
	r.Helper()
	return r.must("ctr", "task", "exec", "--exec-id", newID(), id, "sh", "-ec", script)
}

func (r *rig) nerdctlRun(args ...string) []string {
	return append([]string{"nerdctl", "run", "--rm", "--runtime", r.runtime}, args...)
}

// detach starts a container with nerdctl, and returns its name.
func (r *rig) detach(args ...string) string {
	r.Helper()
	name := newID()
	r.undo("nerdctl", "rm", "-f", name)
	r.must(slices.Concat([]string{"nerdctl", "run", "-d", "--name", name, "--runtime", r.runtime}, r.rootFlags(), args)...)
	return name
}

// sandbox returns what `agentvm ls` says of a container.
func (r *rig) sandbox(name string) inventory.Record {
	r.Helper()
	records := listing[inventory.Record](r, "ls")
	for _, record := range records {
		if record.ID == name || record.Name == name {
			return record
		}
	}
	r.Fatalf("agentvm ls does not list %s: %v", name, records)
	return inventory.Record{}
}
