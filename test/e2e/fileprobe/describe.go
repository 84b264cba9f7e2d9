//go:build e2e

package main

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// oldTimes is the bound of the times that the probe sets. A later time came from a clock, and differs from run to run.
const oldTimes = 1_000_000_000

// describe lists a tree with one line for each entry. Two trees that a user could tell apart get different listings.
func describe(top string) (string, error) {
	var listing []string
	firstNames := map[[2]uint64]string{}
	err := filepath.WalkDir(top, func(path string, _ fs.DirEntry, err error) error {
		var st unix.Stat_t
		if err := errors.Join(err, unix.Lstat(path, &st)); err != nil {
			return fmt.Errorf("%q: %w", path, err)
		}
		name := "." + strings.TrimPrefix(path, top)
		line := fmt.Sprintf("%q mode=%o owner=%d:%d", name, st.Mode, st.Uid, st.Gid)
		if st.Mtim.Sec < oldTimes {
			line += fmt.Sprintf(" time=%d.%09d", st.Mtim.Sec, st.Mtim.Nsec)
		}
		if inode := [2]uint64{st.Dev, st.Ino}; st.Mode&unix.S_IFMT != unix.S_IFDIR && st.Nlink > 1 {
			if firstNames[inode] == "" {
				firstNames[inode] = name
			}
			line += fmt.Sprintf(" links=%d first=%q", st.Nlink, firstNames[inode])
		}
		content, err := describeContent(path, st.Mode)
		names, values, xattrErr := xattrs(path)
		for _, name := range names {
			content += fmt.Sprintf(" %s=%x", name, values[name])
		}
		listing = append(listing, line+content)
		return errors.Join(err, xattrErr)
	})
	return strings.Join(listing, "\n"), err
}

func describeContent(path string, mode uint32) (string, error) {
	switch mode & unix.S_IFMT {
	case unix.S_IFREG:
		data, err := os.ReadFile(path)
		return fmt.Sprintf(" size=%d crc=%08x", len(data), crc32.ChecksumIEEE(data)), err
	case unix.S_IFLNK:
		target, err := os.Readlink(path)
		return fmt.Sprintf(" target=%q", target), err
	}
	return "", nil
}

// xattrs returns the extended attributes, with their names in order. It leaves out the label that a host with SELinux adds.
func xattrs(path string) (names []string, values map[string][]byte, err error) {
	buf := make([]byte, 4096)
	n, err := unix.Llistxattr(path, buf)
	if err != nil {
		return nil, nil, err
	}
	values = map[string][]byte{}
	for name := range strings.SplitSeq(string(buf[:n]), "\x00") {
		if name == "" || name == "security.selinux" {
			continue
		}
		if n, err = unix.Lgetxattr(path, name, buf); err != nil {
			return nil, nil, err
		}
		names, values[name] = append(names, name), slices.Clone(buf[:n])
	}
	slices.Sort(names)
	return names, values, nil
}
