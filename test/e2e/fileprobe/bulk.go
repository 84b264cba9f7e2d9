//go:build e2e

package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// runBulk runs the commands that work on large files or on whole trees.
func runBulk(verb string, w words) (string, error) {
	switch verb {
	case "plant": // DIRECTORY
		return "", plant(w[0], 3)
	case "scramble": // DIRECTORY SEED COUNT
		return "", scramble(w[0], w.number(1), w.number(2))
	case "describe": // DIRECTORY
		return describe(w[0])
	case "fill": // FILE SIZE VERSION
		return "", fill(w[0], w.number(1), w.number(2))
	case "allocate": // FILE SIZE
		return "", withFile(w[0], os.O_WRONLY|os.O_CREATE, func(file *os.File) error {
			return unix.Fallocate(int(file.Fd()), 0, 0, int64(w.number(1)))
		})
	case "churn": // DIRECTORY FILES SIZE FIRST RECEIPT
		return "", churn(w[0], w.number(1), w.number(2), w.number(3), w[4])
	}
	return "", errors.New("no such command")
}

// fill writes and syncs a file in which every line of 8 bytes is the version.
func fill(path string, size, version int) error {
	block := bytes.Repeat(fmt.Appendf(nil, "%07d\n", version), min(size, 1<<20)/8)
	return withFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, func(file *os.File) error {
		for ; size > 0; size -= len(block) {
			if _, err := file.Write(block[:min(size, len(block))]); err != nil {
				return err
			}
		}
		return file.Sync()
	})
}

// churn replaces the files in dir/whole in turn, for ever. Version n goes to the file n%files, and also replaces the mark in
// dir/marks. Once a version is durable, churn writes its number to the receipt. It prints the number after each full round.
func churn(dir string, files, size, version int, receipt string) error {
	err := errors.Join(os.MkdirAll(dir+"/whole", 0o755), os.MkdirAll(dir+"/marks", 0o755))
	for ; err == nil; version++ {
		err = errors.Join(fill(dir+"/draft", size, version), os.Rename(dir+"/draft", fmt.Sprint(dir, "/whole/", version%files)),
			os.WriteFile(fmt.Sprint(dir, "/marks/", version), nil, 0o644), os.RemoveAll(fmt.Sprint(dir, "/marks/", version-1)),
			withFile(dir+"/whole", os.O_RDONLY, (*os.File).Sync))
		if err != nil {
			break
		}
		err = withFile(receipt, os.O_WRONLY, func(file *os.File) error {
			_, err := fmt.Fprintf(file, "%7d", version)
			return err
		})
		if version%files == files-1 {
			fmt.Println(version)
		}
	}
	return err
}
