package agent

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/agent/fuserelay"
	"github.com/agentvm/agentvm/agent/inside"
	"github.com/agentvm/agentvm/agent/volumes"
	"github.com/agentvm/agentvm/internal/wire"
)

func (s *service) Quiesce(ctx context.Context, r *wire.QuiesceRequest) (*empty, error) {
	if err := everyContainer.freeze(ctx, true); err != nil {
		return nil, fmt.Errorf("freeze the workload: %w", err)
	}
	// An exit that is not told now would wait for the next wake.
	for _, p := range s.allProcesses() {
		select {
		case <-p.child.exited:
			<-p.done
		default:
		}
	}
	if r.GetPurpose() == wire.Purpose_TEMPLATE {
		for _, pid := range cgroupOf(r.GetContainer()).processes() {
			if err := inside.CheckNotUsing(pid, s.shares.Load().Device); err != nil {
				return nil, err
			}
		}
	}
	// What the workload has written is then safe, even if it is never woken.
	unix.Sync()
	if r.GetPurpose() == wire.Purpose_CHECKPOINT {
		// The file server saves each file that the guest knows, also those that are deleted and only cached.
		if err := os.WriteFile("/proc/sys/vm/drop_caches", []byte("2"), 0); err != nil {
			return nil, err
		}
	}
	s.shares.Load().Settle()
	return &empty{}, nil
}

func (s *service) allProcesses() (all []*process) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.containers {
		for _, p := range c.processes {
			all = append(all, p)
		}
	}
	return all
}

// carryOn undoes Quiesce. Under a new host, each container stays frozen until it is adopted and started.
func (s *service) carryOn(purpose wire.Purpose) error {
	if purpose != wire.Purpose_SUSPEND {
		if err := s.leaveHost(purpose); err != nil {
			return err
		}
	}
	return everyContainer.freeze(context.Background(), false)
}

// leaveHost drops all that belongs to the host that the guest was saved under. Execs run on, and are no longer followed.
func (s *service) leaveHost(purpose wire.Purpose) (err error) {
	for _, p := range s.allProcesses() {
		p.stdio.join([3]uint32{})
	}
	s.mu.Lock()
	for _, c := range s.containers {
		c.processes = map[string]*process{"": c.processes[""]}
		c.founder.Store(false)
		err = errors.Join(err, c.cgroup.write("cgroup.freeze", "1"))
	}
	s.mu.Unlock()
	for _, former := range s.link.reset() {
		defer former.Close() //nolint:errcheck // It never fails.
	}
	files := s.link.stream(wire.FilesChannel)
	if purpose == wire.Purpose_CHECKPOINT {
		s.shares.Load().Continue(files)
		return err
	}
	if err := errors.Join(err, s.shares.Load().Unmount(), volumes.RemoveAll(), everyContainer.write("memory.max", "max")); err != nil {
		return err
	}
	shares, err := fuserelay.Mount(wire.SharesDir, files)
	if err == nil {
		s.shares.Store(shares)
	}
	return err
}

func (s *service) Adopt(_ context.Context, r *wire.AdoptRequest) (*wire.OOMCount, error) {
	c, first, err := s.find(r.GetContainer(), "")
	if err != nil {
		return nil, err
	}
	if err := errors.Join(s.shares.Load().CatchUp(), limitPod(r.GetPodMemory()), s.disks.Mount(r.GetContainer(), r.GetDisks())); err != nil {
		return nil, err
	}
	if err := withSubpaths(r.GetSubpaths(), func() error { return inside.Renew(first.child.pid, r) }); err != nil {
		return nil, err
	}
	for _, pid := range c.cgroup.processes() {
		inside.ResetConnections(pid)
	}
	first.stdio.join(channelsOf(r.GetStdio()))
	c.founder.Store(r.GetFounder())
	c.adopted.Store(true)
	return &wire.OOMCount{Kills: c.cgroup.oomKills()}, nil
}
