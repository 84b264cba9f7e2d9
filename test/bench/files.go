//go:build e2e

package main

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/agentvm/agentvm/test/fileload"
)

const filesImage = "agentvm.test/python:latest"

// fileFigures holds the results of the "files" benchmark.
type fileFigures struct {
	// start counts the file requests of a container that runs `true`, from its creation to its exit.
	start  fileload.Counts
	counts []fileload.Result
	// These are the times of the Python imports. The first run on the block root reads the disk, so it is kept separate.
	firstFromBlock       time.Duration
	fromBlock, fromTmpfs samples
}

func timeFiles() error {
	figures, err := measureFiles()
	if err == nil {
		figures.report()
	}
	return err
}

func (f fileFigures) report() {
	const files topic = "Files"
	for _, r := range f.counts {
		name := fmt.Sprintf("Requests on shares, %s, %d files", r.Name, r.Files)
		files.add(row{Name: name, Value: float64(r.Requests.Total()), Goal: atMost(float64(r.Limit))})
		fmt.Println("  by kind:", r.Requests)
	}
	files.add(row{Name: "Requests of a container that runs `true` on a shared root", Value: float64(f.start.Total())})
	files.time("The first imports from a block root", samples{f.firstFromBlock})
	files.time("Later ones", f.fromBlock)
	files.add(row{Name: "Those ÷ the same from a tmpfs", Value: f.fromBlock.over(f.fromTmpfs), Goal: atMost(1.2)})
}

func measureFiles() (f fileFigures, err error) {
	if f.start, err = countStartRequests(); err != nil {
		return f, err
	}
	if f.counts, err = countFileRequests(); err != nil {
		return f, err
	}
	return f, f.timeImports()
}

// openFileMeter finds the file server of the only sandbox.
func openFileMeter() (*fileload.Meter, error) {
	pids, err := fileServers()
	if err != nil {
		return nil, err
	}
	return fileload.OpenMeter(pids[0])
}

// countStartRequests counts the file requests of a short container. It reads them before the delete, which stops the file server.
func countStartRequests() (fileload.Counts, error) {
	defer remove("bench")
	if _, err := output("ctr", "run", "-d", "--null-io", "--runtime", runtime, sharedRoot, image, "bench", "true"); err != nil {
		return nil, err
	}
	meter, err := openFileMeter()
	if err != nil {
		return nil, err
	}
	defer meter.Close() //nolint:errcheck // It is only read.
	for end := time.Now().Add(time.Minute); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
		if tasks, err := output("ctr", "task", "ls"); err != nil {
			return nil, err
		} else if strings.Contains(string(tasks), "STOPPED") {
			return meter.Read()
		}
	}
	return nil, errors.New("`true` has not ended")
}

func countFileRequests() ([]fileload.Result, error) {
	files := fewerInLab(5000)
	dir, err := os.MkdirTemp("", "files")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir) //nolint:errcheck // The environment's /tmp is discarded anyway.
	if err := errors.Join(fileload.MakeRepository(dir, files), fileload.MakeArchive(dir, files)); err != nil {
		return nil, err
	}
	defer remove("bench")
	if err := ours.detach("bench", sharedRoot, "--mount", "type=bind,dst=/w,options=rbind,src="+dir, filesImage); err != nil {
		return nil, err
	}
	meter, err := openFileMeter()
	if err != nil {
		return nil, err
	}
	defer meter.Close() //nolint:errcheck // It is only read.
	c := fileload.Container{Meter: meter, Host: dir, Bind: "/w", Run: func(args ...string) (string, error) {
		printed, err := output(append([]string{"ctr", "task", "exec", "--exec-id", "bench", "bench"}, args...)...)
		return string(printed), err
	}}
	first, second, importErr := c.Import()
	status, gitErr := c.GitStatus(files)
	unpacking, err := c.Unpack(files)
	return []fileload.Result{first, second, status, unpacking}, errors.Join(importErr, gitErr, err)
}

// copyPython fills /copy with the interpreter, its modules and their libraries, so that it can serve as a chroot.
const copyPython = `cd /
libraries=$(ldd /usr/bin/python3 /usr/lib/python3*/lib-dynload/*.so | grep -o '[[:space:]]/[^ ]*' | sort -u)
tar -c usr/bin/python3* usr/lib/python3* etc/python3* etc/ld.so.cache etc/ssl/openssl.cnf usr/lib/ssl usr/lib/locale | tar -xC /copy
cp -L --parents $libraries /copy`

// timeImports alternates between the block root and a tmpfs. Both run under chroot, so that only the filesystem differs. The
// guest measures the time, which excludes the cost of the exec.
func (f *fileFigures) timeImports() error {
	defer remove("bench")
	if err := ours.detach("bench", blockRoot, "--mount", "type=tmpfs,src=tmpfs,dst=/copy,options=exec", filesImage); err != nil {
		return err
	}
	timed := func(root string) (time.Duration, error) {
		printed, err := inContainer("bench", fmt.Sprintf(
			`began=$(date +%%s%%N); chroot %s /usr/bin/python3 -c '%s'; echo $(($(date +%%s%%N) - began))`, root, fileload.Imports))
		if err != nil {
			return 0, err
		}
		return time.ParseDuration(strings.TrimSpace(string(printed)) + "ns")
	}
	var err error
	if f.firstFromBlock, err = timed("/"); err != nil {
		return err
	}
	if _, err := inContainer("bench", copyPython); err != nil {
		return err
	}
	count := min(*rounds, 9)
	if inLab {
		count = fewRounds()
	}
	for range count {
		block, blockErr := timed("/")
		tmpfs, err := timed("/copy")
		if err := errors.Join(blockErr, err); err != nil {
			return err
		}
		f.fromBlock, f.fromTmpfs = append(f.fromBlock, block), append(f.fromTmpfs, tmpfs)
	}
	return nil
}
