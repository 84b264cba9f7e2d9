//go:build e2e

package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"time"
)

const (
	clones topic = "The first pandas result"

	interpreter = "agentvm.test/interpreter:latest"
	// analyst is a program that prints "ready", and then evaluates one line of input.
	analyst  = "import pandas; print('ready', flush=True); print(eval(input()), flush=True)"
	question = "pandas.DataFrame({'a': [1, 2, 3]}).a.sum()\n"
	answer   = "6"
)

// session is a foreground container that runs analyst.
type session struct {
	cmd    *exec.Cmd
	stdin  io.Writer
	stdout *bufio.Scanner
}

func startSession(id string, flags ...string) (c session, err error) {
	c.cmd = exec.Command("ctr", slices.Concat([]string{"run", "--rm", "--runtime", runtime}, flags, []string{interpreter, id, "python3", "-c", analyst})...)
	c.cmd.Stderr = os.Stderr
	stdin, stdinErr := c.cmd.StdinPipe()
	stdout, stdoutErr := c.cmd.StdoutPipe()
	c.stdin, c.stdout = stdin, bufio.NewScanner(stdout)
	return c, errors.Join(stdinErr, stdoutErr, c.cmd.Start())
}

func (c session) await(line string) error {
	for c.stdout.Scan() {
		if c.stdout.Text() == line {
			return nil
		}
	}
	return fmt.Errorf("%s did not print %q", c.cmd.Args, line)
}

func (c session) ask() error {
	_, err := io.WriteString(c.stdin, question)
	return errors.Join(err, c.await(answer))
}

func timeAnswer(flag string) (time.Duration, error) {
	began := time.Now()
	c, err := startSession("bench", flag)
	if err != nil {
		return 0, err
	}
	err = c.ask()
	return time.Since(began), errors.Join(err, c.cmd.Wait())
}

// timeClones compares a clone with a fresh container. The fresh container gets a block root, on which imports are fastest.
func timeClones() error {
	original, err := startSession("original", blockRoot)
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
	clones.time("A fresh container on a block root", fresh)
	clones.time("A clone", clone)
	clones.add(row{Name: "Fresh ÷ clone", Value: fresh.over(clone), Goal: atLeast(5)})
	return measureCloneMemory(fromTemplate)
}

// measureCloneMemory reports the private memory of an idle clone, summed over all of its host processes.
func measureCloneMemory(fromTemplate string) error {
	const count = 5
	others := processes()
	for i := range count {
		id := fmt.Sprint("clone-", i)
		defer remove(id)
		if err := ours.detach(id, fromTemplate, interpreter); err != nil {
			return err
		}
	}
	time.Sleep(settleTime)
	var private float64
	for _, pid := range processes(others...) {
		private += rollupMiB(pid, "Private_Clean") + rollupMiB(pid, "Private_Dirty")
	}
	clones.add(row{Name: "Private memory of each of 5 idle clones", Unit: "MiB", Value: private / count, Goal: atMost(40).onFirecracker()})
	return nil
}
