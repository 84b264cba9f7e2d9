package vm

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Problem is something wrong with the node, and how to put it right.
type Problem struct {
	Cause string
	Fix   string
}

func (p *Problem) Error() string { return p.Cause + ": " + p.Fix }

// ExplainFullDisk replaces err by a *Problem if the filesystem of dir is full. A VMM reports that in many ways.
// It cannot use reserved blocks, which even a full ext4 counts as free.
func ExplainFullDisk(dir string, err error) error {
	const leastForAJail = 8 << 20
	var disk unix.Statfs_t
	if errors.Is(err, unix.ENOSPC) || unix.Statfs(dir, &disk) == nil && disk.Blocks > 0 && disk.Bavail*uint64(disk.Bsize) < leastForAJail {
		return &Problem{Cause: "no space left on the disk that holds " + dir, Fix: "free some there, or move it with the node's settings"}
	}
	return err
}
