package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/agentvm/agentvm/agent/writeback"
	"github.com/agentvm/agentvm/internal/wire"
)

// statusNotWrittenBack replaces the status 0 of a process whose files the host lacks. Clients use it for their own failures.
const statusNotWrittenBack = 125

// startWriteBack connects a new set of trees to the present host.
func (s *service) startWriteBack() error {
	trees, err := writeback.New(s.link.stream(wire.TreesChannel))
	if err == nil {
		s.trees.Store(trees)
	}
	return err
}

// mountDisks mounts a container's disks, and brings its trees into step with the host.
func (s *service) mountDisks(id string, c *container, all *wire.Disks) error {
	if all.GetImage() != "" {
		s.usesImages.Store(true)
	}
	fresh, err := s.disks.Mount(id, all)
	if err != nil {
		return err
	}
	c.barriers.Store(all.GetBarriers())
	for _, t := range all.GetTrees() {
		spec := writeback.Tree{Name: t.GetName(), View: t.GetPath(), WriteBack: t.GetWriteBack(), Compare: t.GetCompare()}
		if spec.View == "" {
			spec.View, spec.Upper = s.disks.Overlay(id)
			spec.Fresh = fresh
		} else if _, err := os.Lstat(spec.View); errors.Is(err, fs.ErrNotExist) {
			spec.Fresh = true
			if err := os.MkdirAll(spec.View, 0o700); err != nil {
				return err
			}
		}
		if !t.GetLasting() {
			s.ownedTrees[id] = append(s.ownedTrees[id], spec.Name)
		}
		if err := s.trees.Load().Add(spec); err != nil {
			return fmt.Errorf("take the host's files: %w", err)
		}
	}
	return nil
}

// unmountDisks undoes mountDisks, however far that got. The caller holds s.changing.
func (s *service) unmountDisks(id string) error {
	for _, name := range s.ownedTrees[id] {
		s.trees.Load().Remove(name)
	}
	delete(s.ownedTrees, id)
	return s.disks.Unmount(id)
}

// barrier is what a container's output waits for.
type barrier struct {
	service   *service
	container *container
}

// isOpen reports whether the host has every file that has been closed.
func (b barrier) isOpen() bool {
	return !b.container.barriers.Load() || b.service.trees.Load().Settled()
}

// wait ignores a failure, which the exit reports. Holding the output back would only hide the workload's own errors.
func (b barrier) wait() { _ = b.service.trees.Load().Sync(writeback.Closed, false) }

// Sync implements wire.TreesService.
func (s *service) Sync(_ context.Context, r *wire.SyncRequest) (*empty, error) {
	urgency := writeback.Background
	if r.GetAll() {
		urgency = writeback.All
	}
	return &empty{}, s.trees.Load().Sync(urgency, true)
}

// SetRoom implements wire.TreesService.
func (s *service) SetRoom(_ context.Context, d *wire.Disk) (*empty, error) {
	return &empty{}, s.disks.SetRoom(d, s.trees.Load().InUse(), s.trees.Load().Backlog())
}
