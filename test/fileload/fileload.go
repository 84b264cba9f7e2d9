//go:build e2e

// Package fileload is the work whose FUSE requests the suite and the bench count, and the targets for those counts.
package fileload

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// Imports is the Python program whose start is measured.
const Imports = "import json,ssl,asyncio"

// countOpened prints how many files the imports read or map. It leaves out the few that libraries read by themselves,
// such as ld.so.cache, which only makes the target stricter.
const countOpened = Imports + `,os,sys
files = {getattr(m, "__cached__", None) or "" for m in sys.modules.values()} | {line.split()[-1] for line in open("/proc/self/maps")}
print(sum(map(os.path.isfile, files)))`

const filesPerDirectory = 10

// Container is a new one of the Python image, on a shared root, that does nothing by itself.
type Container struct {
	Meter *Meter
	// Run runs a command in it, which must succeed, and returns the output.
	Run func(args ...string) (string, error)
	// Host is a directory that it has at Bind.
	Host, Bind string
}

// Result is what one piece of work cost.
type Result struct {
	Name     string
	Requests Counts
	// Files is how many the work concerned, and Limit the most requests that the target allows.
	Files, Limit int
}

func (c Container) count(args ...string) (counts Counts, output string, err error) {
	counts, err = c.Meter.During(func() (err error) {
		output, err = c.Run(args...)
		return err
	})
	return counts, strings.TrimSpace(output), err
}

// Import must be the container's first work. Each count includes what the exec itself costs.
func (c Container) Import() (first, second Result, err error) {
	first.Name, second.Name, second.Limit = "first imports", "second imports", 10
	for _, r := range []*Result{&first, &second} {
		if r.Requests, _, err = c.count("python3", "-c", Imports); err != nil {
			return first, second, err
		}
	}
	opened, err := c.Run("python3", "-c", countOpened)
	if err == nil {
		first.Files, err = strconv.Atoi(strings.TrimSpace(opened))
	}
	first.Limit, second.Files = 2*first.Files, first.Files
	return first, second, err
}

// GitStatus counts the second of two, in a repository that MakeRepository has made.
func (c Container) GitStatus(files int) (r Result, err error) {
	r = Result{Name: "second git status", Files: files, Limit: 50}
	for range 2 {
		var output string
		if r.Requests, output, err = c.count("git", "-C", c.Bind+"/repository", "status", "--short"); err != nil {
			return r, err
		}
		if output != "M "+fileName(0) {
			return r, fmt.Errorf("git status printed %q, and one file has changed", output)
		}
	}
	return r, nil
}

// Unpack counts GNU tar's work on an archive that MakeArchive has made. As root, it sets each owner, mode and time.
func (c Container) Unpack(files int) (r Result, err error) {
	r = Result{Name: "unpacking", Files: files, Limit: 8 * files}
	if r.Requests, _, err = c.count("tar", "-C", c.Bind, "-xf", c.Bind+"/small.tar"); err != nil {
		return r, err
	}
	return r, CheckFiles(c.Host+"/unpacked", files)
}

// CheckFiles checks that dir contains the files of MakeArchive, MakeRepository or WriteScript. It starts with the last file,
// which is the likeliest to be missing if files are still arriving.
func CheckFiles(dir string, files int) error {
	for i := files - 1; i >= 0; i-- {
		path := filepath.Join(dir, fileName(i))
		if got, err := os.ReadFile(path); err != nil || !bytes.Equal(got, content(i)) {
			return errors.Join(fmt.Errorf("%s does not have its content", path), err)
		}
	}
	return nil
}

func fileName(i int) string { return fmt.Sprintf("dir%d/file%d", i/filesPerDirectory, i) }

func content(i int) []byte { return bytes.Repeat(fmt.Appendf(nil, "%07d\n", i), 128) }

// WriteScript returns a shell script that writes files of 1 KiB below dir, and starts only a few processes to do so.
func WriteScript(dir string, files int) string {
	return fmt.Sprintf(`mkdir %[1]s; cd %[1]s
seq 0 $(((%[2]d - 1) / %[3]d)) | sed s/^/dir/ | xargs mkdir
awk 'BEGIN {
	for (i = 0; i < %[2]d; i++) {
		name = "dir" int(i / %[3]d) "/file" i
		text = sprintf("%%07d\n", i)
		while (length(text) < 1024) text = text text
		printf "%%s", text > name
		close(name)
	}
}'`, dir, files, filesPerDirectory)
}

// MakeRepository commits files of 1 KiB in the directory for a bind mount, and then changes one.
func MakeRepository(host string, files int) error {
	// Git reads a file each time until its index is a second newer.
	dir, earlier := host+"/repository/", time.Now().Add(-time.Hour)
	for i := range files {
		path := dir + fileName(i)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, content(i), 0o644), os.Chtimes(path, earlier, earlier)); err != nil {
			return err
		}
	}
	git := exec.Command("sh", "-ec", "git init -q; git add .; git -c user.name=test -c user.email=test@example.test -c gc.auto=0 commit -qm all")
	git.Dir, git.Env = dir, append(os.Environ(), "GIT_CONFIG_GLOBAL=/dev/null", "GIT_CONFIG_SYSTEM=/dev/null")
	if output, err := git.CombinedOutput(); err != nil {
		return fmt.Errorf("make a repository: %w: %s", err, output)
	}
	return os.WriteFile(dir+fileName(0), []byte("changed\n"), 0o644)
}

// MakeArchive writes an archive of files of 1 KiB into the directory for a bind mount.
func MakeArchive(host string, files int) error {
	var all bytes.Buffer
	archive := tar.NewWriter(&all)
	for i := range files {
		name := "unpacked/" + fileName(i)
		if i%filesPerDirectory == 0 {
			if err := archive.WriteHeader(&tar.Header{Name: filepath.Dir(name) + "/", Mode: 0o755}); err != nil {
				return err
			}
		}
		if err := archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Uid: 1000, Gid: 1000, Size: int64(len(content(i)))}); err != nil {
			return err
		}
		if _, err := archive.Write(content(i)); err != nil {
			return err
		}
	}
	return errors.Join(archive.Close(), os.WriteFile(host+"/small.tar", all.Bytes(), 0o644))
}
