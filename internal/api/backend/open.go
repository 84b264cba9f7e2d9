package backend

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

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/defaults"

	"github.com/agentvm/agentvm/cni-plugin/subnet"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/filelock"
)

// Deadlines on hardware, which the node's deadline_factor scales.
const (
	// callDeadline is for what does not wait for the user's code, but may wake a VM.
	callDeadline = time.Minute
	// startDeadline allows for making a large image's disk.
	startDeadline = 15 * time.Minute
	// stopGrace is how long a process, or code, has to stop once it is told to.
	stopGrace = 5 * time.Second
)

type service struct {
	Config
	node   settings.Node
	subnet subnet.Subnet
	client *containerd.Client
	// collecting has the ID of each sandbox whose leftover execs are being ended.
	collecting sync.Map
}

// Open connects to containerd.
func Open(ctx context.Context, c Config) (Service, error) {
	s, err := configure(c)
	if err != nil {
		return nil, err
	}
	if s.client, err = containerd.New(s.Address, containerd.WithDefaultNamespace(s.Namespace)); err != nil {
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
	if c.MaxOutput < 0 || c.MaxOutput > 64<<20 {
		return nil, fmt.Errorf("the limit on output is %d bytes, but may be 64 MiB at most", c.MaxOutput)
	}
	if c.Program == "" {
		if c.Program, err = os.Executable(); err != nil {
			return nil, err
		}
	}
	c.CNIPath = cmp.Or(c.CNIPath, c.libDir())
	// The runtime works in another directory.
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

// libDir has the programs that come with Program.
func (c Config) libDir() string { return filepath.Join(filepath.Dir(c.Program), "../lib/agentvm") }

func (s *service) Close() error { return s.client.Close() }

// runDir has the locks, and a directory for each sandbox, with the files that its guest mounts and its execs' FIFOs.
func (s *service) runDir() string { return filepath.Join(s.node.RunDir, "api") }

// dirOf has the namespace in its name, since another server may use another one.
func (s *service) dirOf(id string) string { return filepath.Join(s.runDir(), id+"@"+s.Namespace) }

func (s *service) lockFile(name string) string { return filepath.Join(s.runDir(), name+lockSuffix) }

const lockSuffix = ".lock"

// lock takes a lock that all processes share. A sandbox's is held while it is made, started again or taken down.
func (s *service) lock(ctx context.Context, name string) (unlock func(), err error) {
	if err := os.MkdirAll(s.runDir(), 0o700); err != nil {
		return nil, err
	}
	unlock, err = filelock.Lock(ctx, s.lockFile(name))
	return s.unlocker(name, unlock), err
}

// ifFree runs do under a lock, unless that is taken.
func (s *service) ifFree(name string, do func() error) error {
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
		_ = os.Remove(s.lockFile(name)) // Expire collects one that is left.
		unlock()
	}
}

// regardless is for work that must not stop halfway when its caller gives up.
func (s *service) regardless(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), s.node.Deadline(limit))
}

// bounded blames the sandbox if a call takes too long, beyond the extra time that it may need.
func (s *service) bounded(ctx context.Context, extra time.Duration) (context.Context, context.CancelFunc) {
	limit := s.node.Deadline(callDeadline) + extra
	return context.WithTimeoutCause(ctx, limit, fmt.Errorf("%w: it did not answer within %s", ErrSandbox, limit))
}
