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
	"github.com/agentvm/agentvm/agent/writeback"
	"github.com/agentvm/agentvm/internal/wire"
)

func (s *service) Quiesce(ctx context.Context, r *wire.QuiesceRequest) (*empty, error) {
	if err := allContainers.freeze(ctx, true); err != nil {
		return nil, fmt.Errorf("freeze the workload: %w", err)
	}
	// Finish reporting the exits that have happened, or the host would not hear of them until the guest resumes.
	for _, p := range s.allProcesses() {
		select {
		case <-p.child.exited:
			<-p.done
		default:
		}
	}
	if r.GetPurpose() == wire.Purpose_TEMPLATE {
		for _, pid := range cgroupOf(r.GetContainer()).processes() {
			// A file is on a disk's own device only if it is in a volume. A root's files are on their overlay's device.
			if err := inside.CheckNotUsing(pid, append(s.disks.Devices(), s.shares.Load().Device)); err != nil {
				return nil, err
			}
		}
	} else if err := s.trees.Load().Sync(writeback.All, false); err != nil {
		return nil, fmt.Errorf("write the container's files back: %w", err)
	}
	// Make the workload's writes durable, in case the guest never resumes.
	unix.Sync()
	if r.GetPurpose() == wire.Purpose_CHECKPOINT {
		// The file server saves every file that the guest knows, so forget the deleted files that are only cached.
		if err := os.WriteFile("/proc/sys/vm/drop_caches", []byte("2"), 0); err != nil {
			return nil, err
		}
	}
	s.shares.Load().Drain()
	if s.usesImages.Load() { // Otherwise the mount's first request waits for ever.
		s.images.Drain()
	}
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

// resume undoes Quiesce. Under a new host, each container stays frozen until it is adopted and started.
func (s *service) resume(purpose wire.Purpose) error {
	if purpose != wire.Purpose_SUSPEND {
		if err := s.leaveHost(purpose); err != nil {
			return err
		}
	}
	_ = s.trees.Load().Sync(writeback.Background, true) // The host keeps what the guest cannot take, and tries again.
	return allContainers.freeze(context.Background(), false)
}

// leaveHost drops all state that belongs to the host that saved the guest. Execs keep running, but are no longer tracked.
func (s *service) leaveHost(purpose wire.Purpose) (err error) {
	for _, p := range s.allProcesses() {
		p.stdio.attach([3]uint32{})
	}
	s.mu.Lock()
	for _, c := range s.containers {
		c.processes = map[string]*process{"": c.processes[""]}
		c.primary.Store(false)
		err = errors.Join(err, c.cgroup.write("cgroup.freeze", "1"))
	}
	s.mu.Unlock()
	for _, previous := range s.link.reset() {
		defer previous.Close() //nolint:errcheck // It never fails.
	}
	s.trees.Load().Close()
	s.changing.Lock()
	clear(s.ownedTrees)
	s.changing.Unlock()
	err = errors.Join(err, s.startWriteBack())
	s.images.SwitchServer(s.link.stream(wire.ImagesChannel))
	files := s.link.stream(wire.FilesChannel)
	if purpose == wire.Purpose_CHECKPOINT {
		s.shares.Load().SwitchServer(files)
		return err
	}
	if err := errors.Join(err, s.shares.Load().Unmount(), volumes.RemoveAll(), s.disks.ForgetVolumes()); err != nil {
		return err
	}
	if err := allContainers.write("memory.max", "max"); err != nil {
		return err
	}
	shares, err := fuserelay.Mount(wire.SharesDir, files)
	if err == nil {
		s.shares.Store(shares)
	}
	return err
}

func (s *service) Adopt(_ context.Context, r *wire.AdoptRequest) (*wire.OOMCount, error) {
	s.changing.Lock()
	defer s.changing.Unlock()
	c, initProcess, err := s.find(r.GetContainer(), "")
	if err != nil {
		return nil, err
	}
	if err := errors.Join(s.shares.Load().CatchUp(), limitPod(r.GetPodMemory())); err != nil {
		return nil, err
	}
	if err := s.mountDisks(r.GetContainer(), c, r.GetDisks()); err != nil {
		return nil, err
	}
	if err := withSubpaths(r.GetSubpaths(), func() error { return inside.Renew(initProcess.child.pid, r) }); err != nil {
		return nil, err
	}
	for _, pid := range c.cgroup.processes() {
		inside.ResetConnections(pid)
	}
	initProcess.stdio.attach(channelsOf(r.GetStdio()))
	c.primary.Store(r.GetFounder())
	c.adopted.Store(true)
	return &wire.OOMCount{Kills: c.cgroup.oomKills()}, nil
}
