package shim

import (
	"cmp"
	"context"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/log"

	"github.com/agentvm/agentvm/cni-plugin/enforcer"
	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/usage"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/disk"
	"github.com/agentvm/agentvm/rootfs/podvolumes"
)

// pod is a VM, and all that its containers have in common. It lasts as long as its founder, which outside Kubernetes is
// its only container.
type pod struct {
	node    settings.Node
	sandbox *sandbox.Sandbox
	egress  *enforcer.Enforcer
	agent   wire.AgentService
	link    link
	control net.Listener
	meter   *usage.Meter
	// containers lists those whose create has succeeded.
	containers func() []*container
	protection protection
	alarm      alarm
	// origin is nil for a VM that started afresh.
	origin *origin
	// podLifetime is a Kubernetes pod's max-lifetime. Its deadline is set when its first container starts.
	podLifetime time.Duration
	firstStart  sync.Once
	deadline    time.Time
	// saving is held while a template is saved.
	saving sync.Mutex

	// life ends with the founder's first process.
	life context.Context
	end  context.CancelFunc

	// These are as the founder's spec has them.
	kubernetes  bool
	annotations map[string]string
	hostname    string
	claims      []*disk.Claim
	// resolvConf is the host's file at /etc/resolv.conf, and guestResolvConf the copy that the guest gets.
	resolvConf, guestResolvConf string
	// memoryCap is the limit on all of a pod's containers together, or 0. It is under members.
	memoryCap int64

	// members is held while a container joins or leaves, and while the pod is taken apart.
	members sync.Mutex
	volumes *podvolumes.Set
	// blockVolumes are the claims that the VM has been given.
	blockVolumes []*wire.Disk
	// formerShares has the shares that a deleted container has left, by its name in the pod.
	formerShares map[string][]string

	recordMu  sync.Mutex
	record    sandbox.Record
	lastStep  time.Time
	suspended bool
}

// title is what messages call the pod.
func (p *pod) title() string {
	p.recordMu.Lock()
	defer p.recordMu.Unlock()
	return cmp.Or(p.record.Name, p.record.ID)
}

// workloads leaves out a pause container.
func (p *pod) workloads() []*container {
	return slices.DeleteFunc(p.containers(), (*container).isPause)
}

// note changes the record that `agentvm ls` reads, which is stored from the end of the create on.
func (p *pod) note(change func(*sandbox.Record)) {
	p.recordMu.Lock()
	defer p.recordMu.Unlock()
	if change(&p.record); p.record.Status == "" {
		return
	}
	record := p.record
	if p.suspended && p.life.Err() == nil {
		record.Status = "suspended"
	}
	if err := p.sandbox.Publish(record); err != nil {
		log.L.WithError(err).Warn("`agentvm ls` will be out of date")
	}
}

func (p *pod) noteStatus(status tasktypes.Status) {
	p.note(func(r *sandbox.Record) { r.Status = strings.ToLower(status.String()) })
}

// step notes that a phase of the start has ended.
func (p *pod) step(name string) {
	p.recordMu.Lock()
	defer p.recordMu.Unlock()
	now := time.Now()
	p.record.Phases = append(p.record.Phases, sandbox.Phase{Name: name, Took: now.Sub(p.lastStep)})
	p.lastStep = now
}

// stop ends the VM and all that follows it, and completes the audit log. It can be repeated.
func (p *pod) stop(ctx context.Context) {
	p.end()
	p.setAlarm(time.Time{})
	if err := p.meter.Close(); err != nil {
		log.G(ctx).WithError(err).Error("the last of the usage is not recorded")
	}
	p.sandbox.Kill(errEnded)
	if p.sandbox.Files != nil {
		p.sandbox.Files.Kill() // That releases the guest's locks, which others may be waiting for.
	}
	for _, claim := range p.claims {
		claim.Release()
	}
	p.link.close()
	if p.control != nil {
		_ = p.control.Close()
	}
	if err := p.egress.Close(ctx); err != nil {
		log.G(ctx).WithError(err).Warn("stop the egress control")
	}
}
