//go:build e2e

package main

import (
	"bufio"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/agentvm/agentvm/test/fileload"
)

const (
	workImage = "agentvm.test/workbench:latest"

	// The environment has a private /tmp, on the same disk as the containers' layers.
	workInputs = "/tmp/work-inputs"
	workBind   = "/tmp/work-bind"
)

//go:embed work.sh
var workScript string

// workload runs work.sh in a container.
type workload struct {
	steps []step
	files int
}

// prepare writes the inputs that the image does not contain.
func (w workload) prepare() error {
	const warmUpFiles = 10
	if w.files < 1 {
		return errors.New("-files must be positive")
	}
	if _, err := readImage(workImage); err != nil {
		return err
	}
	for name, files := range map[string]int{"warm-up": warmUpFiles, "timed": w.files} {
		dir := filepath.Join(workInputs, name)
		repository := filepath.Join(dir, "repository")
		if err := errors.Join(fileload.MakeRepository(dir, files), fileload.MakeArchive(dir, files)); err != nil {
			return err
		}
		// A clone of a directory would only link or copy its objects. A bundle is received and indexed, like a remote's pack.
		if _, err := output("git", "-C", repository, "bundle", "create", repository+".bundle", "--all"); err != nil {
			return err
		}
		if err := os.RemoveAll(repository); err != nil {
			return err
		}
	}
	return nil
}

func (w workload) command(p place) *exec.Cmd {
	args := slices.Concat([]string{"run"}, p.runtime.flags, p.flags, []string{
		"--mount", "type=tmpfs,src=tmpfs,dst=/fast,options=exec",
		"--mount", "type=bind,dst=/host,options=rbind:ro,src=" + workInputs,
	})
	if p.bind {
		args = append(args, "--mount", "type=bind,dst=/work,options=rbind,src="+workBind)
	}
	size := "full"
	if *smallSets {
		size = "small"
	}
	args = append(args, workImage, "bench", "bash", "-c", workScript, "work.sh", size)
	for _, s := range w.steps {
		args = append(args, s.name)
	}
	return exec.Command("ctr", args...)
}

// run does the work in a new container, and checks that the host has all of its files once the client has exited.
func (w workload) run(p place) (workTimes, error) {
	if err := errors.Join(os.RemoveAll(workBind), os.Mkdir(workBind, 0o755)); err != nil {
		return workTimes{}, err
	}
	defer remove("bench")
	client := w.command(p)
	client.Stderr = os.Stderr
	stdin, stdinErr := client.StdinPipe()
	stdout, stdoutErr := client.StdoutPipe()
	if err := errors.Join(stdinErr, stdoutErr, client.Start()); err != nil {
		return workTimes{}, err
	}
	progress := workProgress{
		workTimes: workTimes{place: p, onTmpfs: map[string]time.Duration{}, inPlace: map[string]time.Duration{}},
		sizes:     map[string]int64{},
	}
	if err := errors.Join(progress.follow(stdin, stdout), client.Wait()); err != nil {
		return workTimes{}, err
	}
	untilExit, times := time.Since(progress.began), progress.workTimes
	if len(times.inPlace) != len(w.steps) {
		return times, fmt.Errorf("the container reported %d of %d steps", len(times.inPlace), len(w.steps))
	}
	fmt.Printf("  %s: all steps %.2f s, %.2f × tmpfs\n", p.name, secondsOf(times.inPlace, steps), times.overTmpfs(steps...))
	if p.runtime.is(gVisor) {
		return times, nil
	}
	times.untilExit = untilExit
	fmt.Printf("  %s: until the exit %.2f s, %.2f × the work\n", p.name, untilExit.Seconds(), times.exitOverWork())
	return times, w.checkHost(p, progress.sizes)
}

// workProgress collects what work.sh prints.
type workProgress struct {
	workTimes
	// sizes lists the files that the work left on the tmpfs.
	sizes map[string]int64
	// began is when the container was told to start the work in the place.
	began time.Time
}

// follow reads to the end even after an error, so that the client can exit.
func (p *workProgress) follow(stdin io.Writer, stdout io.Reader) (err error) {
	lines := bufio.NewScanner(stdout)
	for lines.Scan() {
		if lines.Text() != "ready" {
			err = errors.Join(err, p.record(lines.Text()))
			continue
		}
		p.began = time.Now()
		_, writeErr := io.WriteString(stdin, "\n")
		err = errors.Join(err, writeErr)
	}
	return errors.Join(err, lines.Err())
}

// record takes a line of the form "KIND NAME NUMBER". The name of a file may contain spaces.
func (p *workProgress) record(line string) error {
	kind, rest, _ := strings.Cut(line, " ")
	last := strings.LastIndexByte(rest, ' ')
	n, err := strconv.ParseInt(rest[last+1:], 10, 64)
	if last < 0 || err != nil {
		return fmt.Errorf("the container printed %q", line)
	}
	name, took := rest[:last], time.Duration(n)*time.Microsecond
	switch kind {
	case "file":
		p.sizes[name] = n
		return nil
	case "tmpfs":
		p.onTmpfs[name] = took
	case "work":
		p.inPlace[name] = took
		fmt.Printf("  %s: %s %.2f s, %.2f × tmpfs\n", p.place.name, name, took.Seconds(), p.overTmpfs(step{name: name}))
		return nil
	}
	fmt.Printf("  %s: %s (%s) %.2f s\n", p.place.name, name, kind, took.Seconds())
	return nil
}

// checkHost compares the host's files with those on the tmpfs by name and size, because some contain a time. It also checks the
// content of the small files.
func (w workload) checkHost(p place, want map[string]int64) error {
	dir := filepath.Join(workBind, "results")
	if !p.bind {
		layer, err := hostLayer("bench")
		if err != nil {
			return err
		}
		dir = filepath.Join(layer, "work", "results")
	}
	if err := checkSizes(dir, want); err != nil {
		return fmt.Errorf("the host's files differ from the container's: %w", err)
	}
	trees := map[string]string{"unpack": "unpacked", "clone": "cloned"}
	for _, s := range w.steps {
		if trees[s.name] == "" {
			continue
		}
		if err := fileload.CheckFiles(filepath.Join(dir, trees[s.name]), w.files); err != nil {
			return err
		}
	}
	fmt.Printf("  %s: the host has all %d files\n", p.name, len(want))
	return nil
}

// checkSizes fails unless the regular files below dir are exactly those that want lists.
func checkSizes(dir string, want map[string]int64) error {
	found := 0
	err := filepath.Walk(dir, func(path string, info os.FileInfo, err error) error {
		if err != nil || !info.Mode().IsRegular() {
			return err
		}
		size, listed := want[strings.TrimPrefix(path, dir+"/")]
		if !listed {
			return fmt.Errorf("%s should not exist", path)
		}
		if size != info.Size() {
			return fmt.Errorf("%s has %d bytes, want %d", path, info.Size(), size)
		}
		found++
		return nil
	})
	if err == nil && found != len(want) {
		err = fmt.Errorf("%s has %d of %d files", dir, found, len(want))
	}
	return err
}
