// Package gc removes what a power loss or a killed process has left on a node.
//
// Each store finds its leftovers itself, and uses a lock to distinguish them from work in progress. The package never removes
// a volume, a saved template, an audit log, a retained VMM binary, or the files of a sandbox that has a shim and a container.
package gc

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/usage"
	"github.com/agentvm/agentvm/pkg/agentvm/support/owner"
	"github.com/agentvm/agentvm/rootfs/disk"
	"github.com/agentvm/agentvm/rootfs/image"
)

// The kinds of leftover.
const (
	// Usage is the open record of a run that has ended. It is moved to the ledger.
	Usage = "usage"
	// Sandbox is the jail and the record of a sandbox whose shim has died.
	Sandbox = "sandbox"
	// Owner is the directory of a dead program that used the Go package, with its sandboxes and their disks.
	Owner = "owner"
	// Shim is a shim process whose container no longer exists.
	Shim = "shim"
	// Link is the host end of a veth pair that an orphaned shim has kept alive.
	Link = "link"
	// Lease is an address that CNI has given to a task that is gone.
	Lease = "lease"
	// Image is an image disk that is half built, or whose image has been removed.
	Image = "image"
	// Partial is a file, volume or template that was being written or deleted.
	Partial = "partial"
)

// Leftover is a file, process or network resource that Run has found.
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
	// unresponsive holds the containerd addresses that have timed out, so that they are not asked again.
	unresponsive map[string]bool
}

// Run removes leftovers and returns them. With dryRun it removes nothing. It continues after a failure, and is always safe.
func Run(node settings.Node, dryRun bool) ([]Leftover, error) {
	return (&collector{node: node, dryRun: dryRun, leasesDir: leasesDir, unresponsive: map[string]bool{}}).run()
}

func (c *collector) run() ([]Leftover, error) {
	shimsErr := c.orphanedShims()
	unfinished, err := usage.Unfinished(c.node)
	err = errors.Join(err, shimsErr,
		owner.Abandoned(c.node.StateDir, func(dir string) error {
			return c.collect(Leftover{Owner, dir, unsharedBytes(dir)}, func() error { return owner.Remove(dir) })
		}),
		inventory.Abandoned(c.node, c.sandbox),
		image.CacheOf(c.node).Leftovers(c.remover(Image)),
		stored.Leftovers(disk.VolumesOf(c.node).Dir, c.remover(Partial)),
		stored.Leftovers(snapshot.TemplatesOf(c.node).Dir, c.remover(Partial)),
		stored.Leftovers(owner.ImagesDir(c.node.StateDir), c.remover(Partial)),
		c.partialFiles(),
	)
	// Usage records are moved last, because writing them needs the disk space that the other steps free.
	err = errors.Join(err, c.finishUsage(unfinished))
	return c.found, err
}

func (c *collector) collect(l Leftover, remove func() error) error {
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
		return c.collect(Leftover{kind, path, unsharedBytes(path)}, func() error { return os.RemoveAll(path) })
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

// partialFiles removes atomicfile's temporary files. They have no lock, so a file is stale after an hour or a reboot.
func (c *collector) partialFiles() (err error) {
	var uptime unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime) // It cannot fail for this clock.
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

// unsharedBytes returns the disk space of the files below paths. It skips hard links, such as a jail's links to its template.
func unsharedBytes(paths ...string) (bytes int64) {
	const statBlock = 512
	for _, path := range paths {
		_ = filepath.Walk(path, func(_ string, info fs.FileInfo, err error) error {
			if err != nil {
				return nil // An unreadable file is not counted.
			}
			if stat := info.Sys().(*syscall.Stat_t); stat.Nlink == 1 && !info.IsDir() {
				bytes += stat.Blocks * statBlock
			}
			return nil
		})
	}
	return bytes
}
