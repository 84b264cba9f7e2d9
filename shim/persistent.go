package shim

import (
	"errors"
	"path/filepath"
	"syscall"
	"time"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
)

// A sandbox of the API has a snapshot.Persistent. Each suspend stores its memory there, and its next task resumes from that
// as a clone would, but on the same disk. For any other container, all that is in this file does nothing.

// usePatience is how long, on hardware, a suspend waits for the API's requests that are about to end.
const usePatience = 250 * time.Millisecond

func (p *pod) persistent() snapshot.Persistent {
	return snapshot.PersistentOf(p.node, p.record.Namespace, p.record.ID)
}

// storeMemory follows a suspend, under the machine's gate. If it fails, the sandbox is suspended all the same.
func (p *pod) storeMemory() {
	all := p.containers()
	if p.kubernetes || len(all) != 1 || all[0].block == nil || len(p.claims) > 0 || !p.persistent().Exists() {
		return
	}
	c, vm := all[0], p.sandbox.Machine
	if !exists(vm.SnapshotDir()) {
		return // The VM could not be saved, and is stopped in place.
	}
	m, err := c.describe(p.life)
	if err == nil {
		err = m.Describe(p.sandbox.Driver.Info(), vm.SnapshotDir(), vm.Disks())
	}
	if err == nil {
		err = p.persistent().StoreMemory(p.life, filepath.Join(p.sandbox.Footprint.Dir, "persistent"), m, c.block.disk)
	}
	if err != nil && p.life.Err() == nil {
		log.L.WithError(err).Error("the suspended sandbox's memory would not outlast its shim")
	}
}

// Waking implements machine.Observer.
func (p *pod) Waking() (done func(started bool), err error) {
	memory, err := p.persistent().WithdrawMemory()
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

// openMemory makes saved memory the container's origin. While there is any, the container starts in no other way.
func (c *container) openMemory() error {
	if c.origin != nil || c.block == nil {
		return errors.New("the container is a suspended sandbox of the API, and can only be resumed")
	}
	saved, err := c.persistent().OpenMemory(c.block.disk)
	if err == nil {
		c.origin, c.record.Boot = &origin{Saved: saved, resumes: true}, "restored"
	}
	return err
}

// signalSuspended reports whether it has dealt with a signal to the init process without a wake, which would cost the saved
// memory. A node that shuts down sends SIGHUP and SIGTERM to every process. The API's init process ignores all signals but
// those that end it.
func (c *container) signalSuspended(sig syscall.Signal) bool {
	resuming := c.origin != nil && c.origin.resumes && c.status(c.first) == created
	if !c.founder || !resuming && !c.persistent().HasMemory() {
		return false
	}
	if sig == syscall.SIGTERM || sig == syscall.SIGKILL {
		c.sandbox.Kill(errEnded)
	}
	return true
}
