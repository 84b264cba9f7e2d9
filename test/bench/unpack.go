//go:build e2e

package main

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"
)

// timeUnpacking compares unpacking on both kinds of root. It includes a sync, so that delayed writes gain nothing.
func timeUnpacking() error {
	count := 20_000
	if inLab {
		count /= 20
	}
	const archive = "/tmp/small.tar"
	if err := writeSmallFiles(archive, count); err != nil {
		return err
	}
	var times [2]samples
	for i, root := range []string{"--annotation=io.agentvm.rootfs=shared", blockRoot} {
		took, err := timeUnpack(root, archive, count)
		if err != nil {
			return err
		}
		times[i] = samples{took}
	}
	unpacking := topic(fmt.Sprintf("Unpacking %d files of 1 KiB, and a sync", count))
	unpacking.time("On a shared root", times[0])
	unpacking.time("On a block root", times[1])
	unpacking.add(row{Name: "Shared ÷ block", Value: times[0].over(times[1]), Goal: atLeast(3)})
	return nil
}

func timeUnpack(root, archive string, count int) (time.Duration, error) {
	defer remove("bench")
	if err := ours.detach("bench", root, "--mount", "type=bind,dst=/small.tar,options=rbind:ro,src="+archive, image); err != nil {
		return 0, err
	}
	if _, err := inContainer("bench", "cp /small.tar /dev/shm; mkdir /out"); err != nil {
		return 0, err
	}
	began := time.Now()
	_, err := inContainer("bench", "tar -C /out -xf /dev/shm/small.tar; sync")
	took := time.Since(began)
	found, countErr := inContainer("bench", "ls -1 /out/0 | wc -l; ls /out | wc -l")
	if want := fmt.Sprint("100 ", count/100); err == nil && strings.Join(strings.Fields(string(found)), " ") != want {
		err = fmt.Errorf("the counts of files and directories are %q, want %q", found, want)
	}
	return took, errors.Join(err, countErr)
}

func writeSmallFiles(path string, count int) error {
	var all bytes.Buffer
	archive, content := tar.NewWriter(&all), bytes.Repeat([]byte("content\n"), 128)
	for i := range count {
		if err := archive.WriteHeader(&tar.Header{Name: fmt.Sprintf("%d/%d", i/100, i), Mode: 0o644, Size: int64(len(content))}); err != nil {
			return err
		}
		if _, err := archive.Write(content); err != nil {
			return err
		}
	}
	return errors.Join(archive.Close(), os.WriteFile(path, all.Bytes(), 0o644))
}
