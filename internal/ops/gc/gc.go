// Package gc removes what a power loss, or a killed process, has left on a node.
//
// Each store knows its own leftovers, and tells them from work in progress by a lock. Nothing here reaches a volume, a
// saved template, an audit log, a kept VMM, or the files of a sandbox that has both a shim and a container.
package gc

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/usage"
	"github.com/agentvm/agentvm/rootfs/disk"
	"github.com/agentvm/agentvm/rootfs/image"
)

// The kinds of leftover.
const (
	// Usage is the open record of a run that has ended. It is moved to the ledger.
	Usage = "usage"
	// Sandbox is the jail and the record of one whose shim has died.
	Sandbox = "sandbox"
	// Shim is the process of one that has no container.
	Shim = "shim"
	// Link is the host's end of a veth that such a shim has kept alive.
	Link = "link"
	// Lease is an address that CNI has given to a task that is gone.
	Lease = "lease"
	// Image is an image's disk that is half built, or whose image is gone.
	Image = "image"
	// Partial is a file, volume or template that was being written or deleted.
	Partial = "partial"
)

// Leftover is one thing that was found.
type Leftover struct {
	Kind string `json:"kind"`
	Path string `json:"path"`
	// Bytes is the space that its removal frees.
	Bytes int64 `json:"bytes"`
}

type collector struct {
	node      settings.Node
	dryRun    bool
	found     []Leftover
	leasesDir string
	// silent has the addresses at which a containerd has not answered in time. It is not asked again.
	silent map[string]bool
}

// Run returns what it has removed, or with dryRun what it would. It goes on past a failure, and is safe at any time.
func Run(node settings.Node, dryRun bool) ([]Leftover, error) {
	return (&collector{node: node, dryRun: dryRun, leasesDir: leasesDir, silent: map[string]bool{}}).run()
}

func (c *collector) run() ([]Leftover, error) {
	node := c.node
	shimsErr := c.orphanedShims()
	unfinished, err := usage.Unfinished(node)
	err = errors.Join(err, shimsErr,
		sandbox.Abandoned(node, c.sandbox),
		image.CacheOf(node).Leftovers(c.remover(Image)),
		stored.Leftovers(disk.VolumesOf(node).Dir, c.remover(Partial)),
		stored.Leftovers(snapshot.TemplatesOf(node).Dir, c.remover(Partial)),
		c.partialFiles(),
	)
	// This comes last, because it needs space.
	err = errors.Join(err, c.finishUsage(unfinished))
	return c.found, err
}

func (c *collector) take(l Leftover, remove func() error) error {
	if !c.dryRun {
		if err := remove(); err != nil {
			return err
		}
	}
	c.found = append(c.found, l)
	return nil
}

func (c *collector) remover(kind string) func(path string) error {
	return func(path string) error {
		return c.take(Leftover{kind, path, unshared(path)}, func() error { return os.RemoveAll(path) })
	}
}

func (c *collector) finishUsage(checkpoints []string) (err error) {
	if !c.dryRun {
		err = usage.Recover(c.node)
	}
	for _, path := range checkpoints {
		if _, gone := os.Lstat(path); c.dryRun || gone != nil {
			c.found = append(c.found, Leftover{Kind: Usage, Path: path})
		}
	}
	return err
}

// partialFiles finds package atomicfile's, which have no lock. None takes an hour to write, or lasts through a boot.
func (c *collector) partialFiles() error {
	var uptime unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime); err != nil {
		return err
	}
	var err error
	for _, dir := range []string{"templates/*", "vmms/*", "billing-holds", "node"} {
		names, _ := fs.Glob(os.DirFS(c.node.StateDir), dir+"/.new-*") // The pattern is valid.
		for _, name := range names {
			path := filepath.Join(c.node.StateDir, name)
			if info, gone := os.Lstat(path); gone == nil && time.Since(info.ModTime()) > min(time.Hour, time.Duration(uptime.Nano())) {
				err = errors.Join(err, c.remover(Partial)(path))
			}
		}
	}
	return err
}

// unshared is the space of the files below some paths that have no other name. A jail has links to its template's.
func unshared(paths ...string) (bytes int64) {
	const statBlock = 512
	for _, path := range paths {
		_ = filepath.Walk(path, func(_ string, info fs.FileInfo, err error) error {
			if err != nil {
				return nil // What cannot be read is not counted.
			}
			if stat := info.Sys().(*syscall.Stat_t); stat.Nlink == 1 && !info.IsDir() {
				bytes += stat.Blocks * statBlock
			}
			return nil
		})
	}
	return bytes
}
