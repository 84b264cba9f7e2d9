// Package containerd implements backend.Service on one node, as a client of containerd and our runtime. A sandbox consists of
// its container's labels, its disk, and a persistent directory with its secrets and any saved memory. Each operation inside
// the sandbox is one exec of the toolbox.
package containerd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/defaults"

	"github.com/agentvm/agentvm/cni-plugin/subnet"
	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/filelock"
)

// These timeouts suit real hardware. The node's deadline_factor scales them.
const (
	// callDeadline bounds an operation that may wake a VM, but does not wait for the user's code.
	callDeadline = time.Minute
	// startDeadline leaves time to build the disk of a large image.
	startDeadline = 15 * time.Minute
	// stopGrace is how long a process or a run of code gets to stop after a signal.
	stopGrace = 5 * time.Second
)

// Config says where containerd and our programs are. Every field has a default.
type Config struct {
	// Address is containerd's socket. The default is $CONTAINERD_ADDRESS, or /run/containerd/containerd.sock.
	Address string
	// Namespace is the containerd namespace of the sandboxes and their images. The default is "default".
	Namespace   string
	Snapshotter string
	// NodeSettings is the runtime's settings file. The default is /etc/agentvm/config.toml.
	NodeSettings string
	// Subnet and Resolvers are the sandboxes' addresses and name servers, with the defaults of subnet.Parse.
	Subnet    string
	Resolvers []string
	// CNIPath is the directory of the standard CNI plugins. The default is the one installed with Program.
	CNIPath string
	// Program is the agentvm command, which the runtime runs as the network's OCI hook. The default is this executable.
	Program string
	// MaxOutput bounds each of a result's stdout, stderr and value, in bytes. The default is 1 MiB.
	MaxOutput int
	// KeepExpired is how long an expired sandbox stays listed. The default is 24 hours.
	KeepExpired time.Duration
	Log         *slog.Logger
}

type service struct {
	Config
	node   settings.Node
	subnet subnet.Subnet
	client *client.Client
	// collecting contains the ID of each sandbox whose leftover execs are being ended.
	collecting sync.Map
}

// Open connects to containerd.
func Open(ctx context.Context, c Config) (backend.Service, error) {
	s, err := configure(c)
	if err != nil {
		return nil, err
	}
	if s.client, err = client.New(s.Address, client.WithDefaultNamespace(s.Namespace)); err != nil {
		return nil, fmt.Errorf("connect to containerd: %w", err)
	}
	if _, err := s.client.Version(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("connect to containerd at %s: %w", s.Address, err), s.Close())
	}
	return s, nil
}

func configure(c Config) (_ *service, err error) {
	c.Address = cmp.Or(c.Address, os.Getenv("CONTAINERD_ADDRESS"), defaults.DefaultAddress)
	c.Namespace, c.Snapshotter = cmp.Or(c.Namespace, "default"), cmp.Or(c.Snapshotter, defaults.DefaultSnapshotter)
	c.Log = cmp.Or(c.Log, slog.Default())
	c.MaxOutput, c.KeepExpired = cmp.Or(c.MaxOutput, 1<<20), cmp.Or(c.KeepExpired, 24*time.Hour)
	if c.Program == "" {
		if c.Program, err = os.Executable(); err != nil {
			return nil, err
		}
	}
	c.CNIPath = cmp.Or(c.CNIPath, c.libDir())
	// The paths must be absolute, because the runtime has another working directory.
	for _, path := range []*string{&c.Program, &c.NodeSettings, &c.CNIPath} {
		if *path != "" {
			if *path, err = filepath.Abs(*path); err != nil {
				return nil, err
			}
		}
	}
	s := &service{Config: c}
	if s.subnet, err = subnet.Parse(c.Subnet, c.Resolvers); err != nil {
		return nil, err
	}
	s.node, err = settings.Load(c.NodeSettings)
	return s, err
}

// libDir contains the programs that are installed with Program.
func (c Config) libDir() string { return filepath.Join(filepath.Dir(c.Program), "../lib/agentvm") }

func (s *service) Close() error { return s.client.Close() }

// runDir contains the locks, and a directory for each sandbox with its bind-mounted files and its execs' FIFOs.
func (s *service) runDir() string { return filepath.Join(s.node.RunDir, "api") }

// dirOf returns a sandbox's directory in runDir. Its name includes the namespace, since servers on one node may use different
// ones.
func (s *service) dirOf(id string) string { return filepath.Join(s.runDir(), id+"@"+s.Namespace) }

func (s *service) lockFile(name string) string { return filepath.Join(s.runDir(), name+lockSuffix) }

const lockSuffix = ".lock"

// lock takes a lock that all processes share. A sandbox's lock is held while the sandbox is created, restarted or removed.
func (s *service) lock(ctx context.Context, name string) (unlock func(), err error) {
	if err := os.MkdirAll(s.runDir(), 0o700); err != nil {
		return nil, err
	}
	unlock, err = filelock.Lock(ctx, s.lockFile(name))
	return s.unlocker(name, unlock), err
}

// tryLocked runs do under a lock, or does nothing if the lock is taken.
func (s *service) tryLocked(name string, do func() error) error {
	unlock, err := filelock.Try(s.lockFile(name))
	if errors.Is(err, syscall.EWOULDBLOCK) {
		return nil
	} else if err != nil {
		return err
	}
	defer s.unlocker(name, unlock)()
	return do()
}

func (s *service) unlocker(name string, unlock func()) func() {
	return func() {
		_ = os.Remove(s.lockFile(name)) // Expire removes a leftover file.
		unlock()
	}
}

// uninterruptible returns the context for work that must not stop halfway when its caller gives up.
func (s *service) uninterruptible(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), s.node.Deadline(limit))
}

// withCallTimeout returns a context that ends with ErrSandbox after callDeadline plus extra.
func (s *service) withCallTimeout(ctx context.Context, extra time.Duration) (context.Context, context.CancelFunc) {
	limit := s.node.Deadline(callDeadline) + extra
	return context.WithTimeoutCause(ctx, limit, fmt.Errorf("%w: it did not answer within %s", backend.ErrSandbox, limit))
}
