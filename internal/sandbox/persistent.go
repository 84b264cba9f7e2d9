package sandbox

import (
	"errors"
	"path/filepath"
	"syscall"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/wire"
)

// A sandbox of the API has a snapshot.Persistent directory. Each suspend stores the memory there, and the container's next run
// resumes from it as a clone would, but on the same disk. For any other container, this file does nothing.

func (s *Sandbox) persistent() snapshot.Persistent {
	return snapshot.PersistentOf(s.node, s.identity.Namespace, s.identity.Sandbox)
}

// storeMemory follows a suspend, with the machine's gate held. If it fails, the sandbox is suspended all the same.
func (s *Sandbox) storeMemory() {
	disk, saved := s.primary.root.Layout().Disk, s.machine.SnapshotDir()
	// A halted VM has no snapshot.
	if disk == "" || len(s.claims) > 0 || !s.persistent().Exists() || !stored.Exists(saved) {
		return
	}
	m, err := s.primary.newManifest(s.life, wire.Purpose_SUSPEND)
	if err == nil {
		err = m.Describe(s.plan.Driver, saved, s.machine.Disks())
	}
	if err == nil {
		err = s.withImages(m, func() error {
			return s.persistent().StoreMemory(s.life, filepath.Join(s.plan.Footprint.Dir, "persistent"), m, disk)
		})
	}
	if err != nil && s.life.Err() == nil {
		log.L.WithError(err).Error("the suspended sandbox's memory would not outlast its shim")
	}
}

// withdrawMemory keeps the stored memory from being resumed over a disk that a woken guest has changed.
func (s *Sandbox) withdrawMemory() (done func(started bool), err error) {
	memory, err := s.persistent().WithdrawMemory()
	return func(started bool) {
		finish := memory.Undo
		if started {
			finish = memory.Commit
		}
		if err := finish(); err != nil {
			log.L.WithError(err).Warn("the sandbox's withdrawn memory stays on the disk until its next wake")
		}
	}, err
}

// openMemory makes the stored memory the sandbox's origin. While there is any, the container starts in no other way.
func (s *Sandbox) openMemory() error {
	disk := s.primary.root.Layout().Disk
	if s.origin != nil || disk == "" {
		return errors.New("the container is a suspended sandbox of the API, and can only be resumed")
	}
	saved, err := s.persistent().OpenMemory(disk)
	if err == nil {
		s.origin, s.recorder.record.Boot = &origin{Saved: saved, ownMemory: true}, "restored"
	}
	return err
}

// signalWithoutWaking handles a signal to the init process of a sandbox with stored memory, and reports whether it did. A wake
// would lose that memory, and a node that shuts down sends SIGHUP and SIGTERM to every process. The API's init process ignores
// every signal but those that end it, so the result is the same.
func (c *Container) signalWithoutWaking(sig syscall.Signal) bool {
	s := c.sandbox
	resuming := s.origin != nil && s.origin.ownMemory && c.init.status() == Created
	if !c.isPrimary() || !resuming && !s.persistent().HasMemory() {
		return false
	}
	if sig == syscall.SIGTERM || sig == syscall.SIGKILL {
		s.kill(errEnded)
	}
	return true
}
