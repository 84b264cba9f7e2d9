//go:build e2e

package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	interpreter = "agentvm.test/interpreter:latest"
	// analyst answers one line of input, once it has said that it is ready.
	analyst  = "import pandas; print('ready', flush=True); print(eval(input()), flush=True)"
	question = "pandas.DataFrame({'a': [1, 2, 3]}).a.sum()\n"
	answer   = "6"
)

// conversation is a container in the foreground.
type conversation struct {
	cmd    *exec.Cmd
	stdin  io.Writer
	stdout *bufio.Scanner
}

func converse(id string, flags ...string) (c conversation, err error) {
	c.cmd = exec.Command("ctr", slices.Concat([]string{"run", "--rm", "--runtime", runtime}, flags, []string{interpreter, id, "python3", "-c", analyst})...)
	c.cmd.Stderr = os.Stderr
	stdin, stdinErr := c.cmd.StdinPipe()
	stdout, stdoutErr := c.cmd.StdoutPipe()
	c.stdin, c.stdout = stdin, bufio.NewScanner(stdout)
	return c, errors.Join(stdinErr, stdoutErr, c.cmd.Start())
}

func (c conversation) await(line string) error {
	for c.stdout.Scan() {
		if c.stdout.Text() == line {
			return nil
		}
	}
	return fmt.Errorf("%s did not print %q", c.cmd.Args, line)
}

func (c conversation) ask() error {
	_, err := io.WriteString(c.stdin, question)
	return errors.Join(err, c.await(answer))
}

func timeAnswer(flag string) (time.Duration, error) {
	began := time.Now()
	c, err := converse("bench", flag)
	if err != nil {
		return 0, err
	}
	err = c.ask()
	return time.Since(began), errors.Join(err, c.cmd.Wait())
}

// timeClones compares a clone with a fresh container on a block root, which is the faster kind for imports.
func timeClones() error {
	original, err := converse("original", blockRoot)
	if err == nil {
		err = original.await("ready")
	}
	if err != nil {
		return err
	}
	_, err = output("agentvm", "template", "save", "original", "analyst")
	if err := errors.Join(err, original.ask(), original.cmd.Wait()); err != nil {
		return err
	}
	const fromTemplate = "--annotation=io.agentvm.template=analyst"
	var fresh, clone samples
	for round := range fewRounds() + 1 {
		a, freshErr := timeAnswer(blockRoot)
		b, cloneErr := timeAnswer(fromTemplate)
		if err := errors.Join(freshErr, cloneErr); err != nil {
			return err
		}
		if round > 0 {
			fresh, clone = append(fresh, a), append(clone, b)
		}
	}
	heading("from `ctr run` to the first pandas result", fewRounds())
	fresh.print("fresh")
	clone.print("clone")
	fmt.Printf("fresh / clone = %.1f (target: 5 or more)\n", fresh.over(clone))
	return weighClones(fromTemplate)
}

// weighClones counts all of a sandbox's processes: the shim, and those that it has started.
func weighClones(fromTemplate string) error {
	const count = 5
	for i := range count {
		id := fmt.Sprint("clone-", i)
		defer remove(id)
		if err := detach(id, fromTemplate, interpreter); err != nil {
			return err
		}
	}
	time.Sleep(10 * time.Second)
	records, err := listSandboxes()
	if err != nil {
		return err
	}
	fmt.Println("phases of a clone's start, in the shim")
	for _, phase := range records[count-1].Phases {
		samples{phase.Took}.print(phase.Name)
	}
	var all, vmms int
	for _, r := range records {
		vmms, all = vmms+privateKiB(fmt.Sprint(r.VMMPID)), all+privateKiB(fmt.Sprint(r.ShimPID))
		lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", r.ShimPID))
		for _, list := range lists {
			children, _ := os.ReadFile(list)
			for child := range strings.FieldsSeq(string(children)) {
				all += privateKiB(child)
			}
		}
	}
	fmt.Printf("private memory of each of %d idle clones = %.1f MiB, of which the VMM and guest have %.1f (target on Firecracker: 40 or less)\n",
		count, float64(all)/1024/count, float64(vmms)/1024/count)
	return nil
}

func privateKiB(pid string) (total int) {
	rollup, _ := os.ReadFile("/proc/" + pid + "/smaps_rollup")
	for line := range strings.Lines(string(rollup)) {
		var name string
		var size int
		if _, err := fmt.Sscan(line, &name, &size); err == nil && strings.HasPrefix(name, "Private_") {
			total += size
		}
	}
	return total
}
