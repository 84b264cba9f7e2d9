// Package sandbox is the runtime's core: a VM and its containers, from create to delete, with suspends, snapshots and the
// control socket. It runs OCI bundles, and knows nothing of who asks: the shim and package agentvm both adapt it.
//
// A Sandbox is created with its primary Container, and lasts as long as that. Outside Kubernetes there is no other container.
// The host keeps every status and enforces every rule, and believes the guest only about exits.
//
// Lock order, outermost first:
//
//  1. Sandbox.savingTemplate
//  2. Container.transition
//  3. Process.starting
//  4. Sandbox.membership
//  5. the network's lock (egress.Link)
//  6. the machine's gate, which every call to the guest takes but Wait and WaitOOM (vm.Machine)
//  7. the enforcer's lock
//  8. protection.mu, alarm.mu, room.mu
//  9. Sandbox.mu
//  10. recorder.mu
//  11. the lock on the machine's state
package sandbox

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/sandbox/resources"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/usage"
	"github.com/agentvm/agentvm/internal/vm"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/disk"
	"github.com/agentvm/agentvm/rootfs/podvolumes"
)

var (
	// errEnded is the reason for a VM's end that the user need not be told.
	errEnded   = errors.New("the container has ended")
	errHostOOM = errors.New("the host's out-of-memory killer ended the sandbox")
)

// Sandbox is a VM, and all that its containers have in common.
type Sandbox struct {
	platform Platform
	node     settings.Node
	identity audit.Identity
	primary  *Container
	// isPod is true under Kubernetes, where the primary container is the pause container.
	isPod bool
	// origin is nil for a VM that was not restored from a workload's snapshot.
	origin *origin
	// life ends when the primary container's init process does.
	life context.Context
	end  context.CancelFunc

	// Create sets these, and they do not change afterwards.
	host    Host
	plan    resources.Plan
	network Network
	files   resources.FileServer
	machine *vm.Machine // also set under mu, because kill may be called during Create
	meter   *usage.Meter
	control io.Closer
	claims  []*disk.Claim
	// newDisk is the path of the empty root disk that the VM has come with, or is empty.
	newDisk string

	// hasLayers is true once the file server has been given a layer.
	hasLayers  atomic.Bool
	room       room
	recorder   recorder
	protection protection
	alarm      alarm
	// podDeadline starts the clock of a pod's max-lifetime at its first call. It is nil if there is no such limit.
	podDeadline    func() time.Time
	savingTemplate sync.Mutex

	// membership is held while a container joins or leaves, and while the sandbox is taken apart. It guards this group.
	membership sync.Mutex
	// podMemory is the limit on all of a pod's containers together, or 0.
	podMemory  int64
	podVolumes *podvolumes.Set
	emptyDirs  emptyDirs
	// blockVolumes are the claims that have been attached to the VM.
	blockVolumes []*wire.Disk
	// formerShares holds the shares that a deleted container has left, by the container's name in the pod.
	formerShares map[string][]string

	// mu guards this group, and the fields of each Container and Process that say so.
	mu sync.Mutex
	// containers lists those that have been created and not yet deleted.
	containers []*Container
	killReason error
}

// Node returns the settings that the sandbox was created with.
func (s *Sandbox) Node() settings.Node { return s.node }

func (s *Sandbox) allContainers() []*Container {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.containers)
}

// workloads leaves out a pause container.
func (s *Sandbox) workloads() []*Container {
	return slices.DeleteFunc(s.allContainers(), (*Container).isPause)
}

// kill ends the VM, or fails the create that is under way. Only the first reason is kept.
func (s *Sandbox) kill(reason error) {
	s.mu.Lock()
	if s.killReason == nil {
		s.killReason = reason
	}
	machine := s.machine
	s.mu.Unlock()
	if machine != nil {
		machine.Close()
	}
}

// killedFor returns the first reason that kill was given, or nil.
func (s *Sandbox) killedFor() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.killReason
}

// whyLost explains a VM that has been lost, and makes sure that it is gone.
func (s *Sandbox) whyLost() error {
	if s.host.OOMKilled() {
		s.machine.Close()
		return errHostOOM
	}
	s.kill(s.machine.Why())
	return s.killedFor()
}

// explain replaces the failure of a call by the reason for the VM's loss, if that loss made the call fail.
func (s *Sandbox) explain(err error) error {
	if errors.Is(err, vm.ErrLost) {
		return s.whyLost()
	}
	return err
}

// stop ends the VM and all that works for it, and completes the audit log and the usage. It can be repeated.
func (s *Sandbox) stop(ctx context.Context) {
	s.end()
	s.setAlarm(time.Time{})
	if err := s.meter.Close(); err != nil {
		log.G(ctx).WithError(err).Error("the last of the usage is not recorded")
	}
	s.kill(errEnded)
	if s.files != nil {
		s.files.Kill() // This releases the guest's file locks, which others may be waiting for.
	}
	for _, claim := range s.claims {
		claim.Release()
	}
	if s.control != nil {
		_ = s.control.Close() // It may be closed already.
	}
	if err := s.network.Close(ctx); err != nil {
		log.G(ctx).WithError(err).Warn("stop the egress control")
	}
}
