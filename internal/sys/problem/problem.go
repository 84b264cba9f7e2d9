// Package problem describes a fault in the node's setup, together with the way to fix it.
package problem

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Problem is an error that the operator can fix.
type Problem struct {
	Cause string
	Fix   string
}

func (p *Problem) Error() string { return p.Cause + ": " + p.Fix }

// ExplainFullDisk replaces err by a *Problem if the filesystem of dir is full, because a VMM reports a full disk in many
// ways. It counts available blocks only: a VMM cannot use root's reserve, which even a full ext4 counts as free.
func ExplainFullDisk(dir string, err error) error {
	const leastForAJail = 8 << 20
	var disk unix.Statfs_t
	if errors.Is(err, unix.ENOSPC) || unix.Statfs(dir, &disk) == nil && disk.Blocks > 0 && disk.Bavail*uint64(disk.Bsize) < leastForAJail {
		return &Problem{Cause: "no space left on the disk that holds " + dir, Fix: "free some there, or move it with the node's settings"}
	}
	return err
}
