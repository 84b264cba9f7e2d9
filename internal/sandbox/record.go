package sandbox

import (
	"cmp"
	"sync"
	"time"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
)

// recorder holds the record that `agentvm ls` reads.
type recorder struct {
	mu       sync.Mutex // guards the rest
	record   inventory.Record
	lastStep time.Time
	// showSuspended is set only once a suspend is complete, with an API sandbox's memory stored.
	showSuspended bool
}

// updateRecord changes the record, and stores it. Nothing is stored before the create has given it a status.
func (s *Sandbox) updateRecord(change func(*inventory.Record)) {
	s.recorder.mu.Lock()
	defer s.recorder.mu.Unlock()
	change(&s.recorder.record)
	r := s.recorder.record
	if r.Status == "" {
		return
	}
	r.VMM, r.Emulated, r.VCPUs, r.Memory = s.plan.Driver.Name, s.plan.Driver.Emulated, s.plan.Shape.VCPUs, s.plan.Shape.Memory
	r.VMMPID, r.Users, r.Boot = s.machine.PID(), s.plan.Users, cmp.Or(r.Boot, "cold")
	if s.machine.Warm {
		r.Boot = "warm"
	}
	if s.recorder.showSuspended && s.life.Err() == nil {
		r.Status = "suspended"
	} else if r.Status == string(Stopped) {
		r.VMMPID, r.TaskPID, r.VMMTime = 0, 0, s.machine.CPUTime()
	}
	if err := s.plan.Footprint.WriteRecord(r); err != nil {
		log.L.WithError(err).Warn("`agentvm ls` will be out of date")
	}
}

// step notes that a phase of the start has ended.
func (s *Sandbox) step(name string) {
	r := &s.recorder
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	r.record.Phases = append(r.record.Phases, inventory.Phase{Name: name, Took: now.Sub(r.lastStep)})
	r.lastStep = now
}

// title is what messages call the sandbox.
func (s *Sandbox) title() string { return cmp.Or(s.identity.Name, s.identity.Sandbox) }
