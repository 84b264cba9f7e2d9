package agent

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentvm/agentvm/agent/clock"
	"github.com/agentvm/agentvm/agent/disks"
	"github.com/agentvm/agentvm/agent/fuserelay"
	"github.com/agentvm/agentvm/agent/netconf"
	"github.com/agentvm/agentvm/agent/volumes"
	"github.com/agentvm/agentvm/agent/writeback"
	"github.com/agentvm/agentvm/internal/wire"
)

type empty = emptypb.Empty

// service answers the host's calls. The host enforces the lifecycle, so the service checks only that a process exists.
type service struct {
	link   *link
	netns  *netconf.Netns
	crun   *crun
	shares atomic.Pointer[fuserelay.Relay]
	images *fuserelay.Relay
	// usesImages is true once the host has connected the images' channel.
	usesImages atomic.Bool
	disks      *disks.Set
	trees      atomic.Pointer[writeback.Set]
	clock      clock.Service

	// changing serializes Create and Delete, because the host may give up on a Create and send a Delete. It is taken before mu.
	changing   sync.Mutex
	ownedTrees map[string][]string // by container; guarded by changing
	mu         sync.Mutex
	containers map[string]*container // guarded by mu
}

func (s *service) find(id, exec string) (*container, *process, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.containers[id]; c != nil && c.processes[exec] != nil {
		return c, c.processes[exec], nil
	}
	return nil, nil, fmt.Errorf("the guest has no process %q in container %q", exec, id)
}

func (s *service) Ping(context.Context, *empty) (*wire.PingResponse, error) {
	var name unix.Utsname
	err := unix.Uname(&name)
	return &wire.PingResponse{KernelRelease: unix.ByteSliceToString(name.Release[:])}, err
}

func (s *service) Init(_ context.Context, r *wire.InitRequest) (*empty, error) {
	if err := s.clock.Advance(r.GetUnixNanos()); err != nil {
		return nil, fmt.Errorf("set the clock: %w", err)
	}
	if err := reseed(r.GetEntropy()); err != nil {
		return nil, fmt.Errorf("seed the random number generator: %w", err)
	}
	if err := cacheFilter(r.GetFilter()); err != nil {
		return nil, fmt.Errorf("keep the seccomp filter: %w", err)
	}
	return &empty{}, s.resume(r.GetPurpose())
}

func (s *service) Create(_ context.Context, r *wire.CreateRequest) (*empty, error) {
	s.changing.Lock()
	defer s.changing.Unlock()
	id := r.GetContainer()
	if err := limitPod(r.GetPodMemory()); err != nil {
		return nil, err
	}
	c := &container{cgroup: cgroupOf(id)}
	c.primary.Store(r.GetFounder())
	initProcess, err := s.launch(c, r.GetStdio(), func(stdio *stdio) (*child, error) {
		if err := s.mountDisks(id, c, r.GetDisks()); err != nil {
			return nil, err
		}
		return s.crun.create(r, stdio)
	}, func(exit *wire.Exit) error { return s.afterInitExit(id, c, exit) })
	if err != nil {
		if !r.GetFounder() {
			_ = s.crun.delete(id) // The guest keeps running, so clean up. There may be nothing to delete.
		}
		return nil, err
	}
	if r.GetOwnNetwork() {
		if err := s.netns.Replace(namespacesOf(id) + "/net"); err != nil {
			return nil, fmt.Errorf("take over the container's network namespace: %w", err)
		}
	}
	c.processes = map[string]*process{"": initProcess}
	c.lifetime, c.end = context.WithCancel(context.Background())
	s.mu.Lock()
	defer s.mu.Unlock()
	s.containers[id] = c
	return &empty{}, nil
}

func (s *service) Start(ctx context.Context, r *wire.StartRequest) (*empty, error) {
	if r.GetNetwork() != nil {
		if err := s.netns.Apply(r.GetNetwork()); err != nil {
			return nil, err
		}
	}
	// Refresh the changed files, because the file server's notice may still be on its way.
	for _, path := range r.GetChanged() {
		if err := unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_FORCE_SYNC, unix.STATX_BASIC_STATS, new(unix.Statx_t)); err != nil {
			return nil, fmt.Errorf("look at %s again: %w", path, err)
		}
	}
	if c, _, err := s.find(r.GetContainer(), ""); err == nil && c.adopted.Load() {
		return &empty{}, c.cgroup.freeze(ctx, false)
	}
	return &empty{}, s.crun.start(r.GetContainer())
}

func (s *service) Configure(_ context.Context, r *wire.ConfigureRequest) (*empty, error) {
	return &empty{}, s.netns.Apply(r.GetNetwork())
}

func (s *service) Forward(_ context.Context, r *wire.ForwardRequest) (*empty, error) {
	conn, err := s.netns.DialLoopback(uint16(r.GetPort()))
	if err == nil {
		go s.link.stream(r.GetChannel()).Splice(conn, math.MaxInt64) // No timeout: only the host knows if the client has left.
	}
	return &empty{}, err
}

func (s *service) MakeVolume(_ context.Context, r *wire.Volume) (*empty, error) {
	return &empty{}, volumes.Make(r)
}

func (s *service) Mirror(_ context.Context, r *wire.MirrorRequest) (*empty, error) {
	return &empty{}, volumes.Mirror(wire.VolumesDir+"/"+r.GetVolume(), r)
}

func (s *service) Exec(_ context.Context, r *wire.ExecRequest) (*empty, error) {
	ref := r.GetProcess()
	c, _, err := s.find(ref.GetContainer(), "")
	if err != nil {
		return nil, err
	}
	p, err := s.launch(c, r.GetStdio(), func(stdio *stdio) (*child, error) {
		return s.crun.exec(ref.GetContainer(), r.GetSpec(), stdio)
	}, func(*wire.Exit) error { return s.afterExecExit(c) })
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	c.processes[ref.GetExec()] = p
	return &empty{}, nil
}

func (s *service) Wait(ctx context.Context, r *wire.ProcessRef) (*wire.Exit, error) {
	_, p, err := s.find(r.GetContainer(), r.GetExec())
	if err != nil {
		return nil, err
	}
	select {
	case <-p.done:
		return p.exit, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (s *service) Signal(_ context.Context, r *wire.SignalRequest) (*empty, error) {
	c, p, err := s.find(r.GetProcess().GetContainer(), r.GetProcess().GetExec())
	if err != nil {
		return nil, err
	}
	if r.GetAll() {
		return &empty{}, c.cgroup.signal(syscall.Signal(r.GetSignal()))
	}
	return &empty{}, s.crun.reaper.signal(p.child, syscall.Signal(r.GetSignal()))
}

func (s *service) Resize(_ context.Context, r *wire.ResizeRequest) (*empty, error) {
	_, p, err := s.find(r.GetProcess().GetContainer(), r.GetProcess().GetExec())
	if err != nil {
		return nil, err
	}
	return &empty{}, p.stdio.resize(r.GetColumns(), r.GetRows())
}

func (s *service) Delete(_ context.Context, r *wire.ProcessRef) (*empty, error) {
	if r.GetExec() == "" {
		return &empty{}, s.deleteContainer(r.GetContainer())
	}
	c, p, err := s.find(r.GetContainer(), r.GetExec())
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(c.processes, r.GetExec())
	p.stdio.close()
	return &empty{}, nil
}

// deleteContainer deletes a container, or cleans up after a Create that failed.
func (s *service) deleteContainer(id string) error {
	s.changing.Lock()
	defer s.changing.Unlock()
	c, _, err := s.find(id, "")
	if err != nil {
		return s.unmountDisks(id)
	}
	s.mu.Lock()
	delete(s.containers, id)
	for _, p := range c.processes {
		p.stdio.close()
	}
	s.mu.Unlock()
	c.end()
	return errors.Join(s.crun.delete(id), s.unmountDisks(id))
}

func (s *service) Freeze(ctx context.Context, r *wire.FreezeRequest) (*empty, error) {
	return &empty{}, cgroupOf(r.GetContainer()).freeze(ctx, r.GetFrozen())
}

func (s *service) Update(_ context.Context, r *wire.UpdateRequest) (*empty, error) {
	if err := s.crun.update(r.GetContainer(), r.GetResources()); err != nil {
		return nil, err
	}
	return &empty{}, limitPod(r.GetPodMemory())
}

func (s *service) Stats(_ context.Context, r *wire.ProcessRef) (*wire.StatsResponse, error) {
	files, err := cgroupOf(r.GetContainer()).stats()
	return &wire.StatsResponse{Files: files}, err
}

func (s *service) WaitOOM(ctx context.Context, r *wire.OOMCount) (*wire.OOMCount, error) {
	c, _, err := s.find(r.GetContainer(), "")
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.lifetime, cancel)()
	kills, err := c.cgroup.waitAbove(ctx, "memory.events", "oom_kill", r.GetKills())
	return &wire.OOMCount{Container: r.GetContainer(), Kills: kills}, err
}
