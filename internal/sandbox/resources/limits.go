package resources

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/host/cgroup"
	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/share"
)

const (
	// hostThreads is the limit on the threads of our own processes. The container's limit applies in the guest.
	hostThreads = 256
	// podThreads also has room for an anchor for each container.
	podThreads = 1024
	// gatewayOverhead is for the egress gateway with all its connections open.
	gatewayOverhead = 96 << 20
)

// Limits is what a sandbox's workloads may use. Zero means no limit.
type Limits struct {
	// CPUs is how many CPUs the workloads can keep busy, rounded up.
	CPUs   int
	Memory int64
	// CPU and BlockIO are applied to the host's cgroup unchanged. A field that is unset keeps its present value.
	CPU     *specs.LinuxCPU
	BlockIO *specs.LinuxBlockIO
	// Pod marks the sums over a pod's containers, which leave out any that has no limit.
	Pod bool
}

func tooSmall(format string, args ...any) error {
	return control.ErrTooSmall.WithMessage(fmt.Sprintf(format, args...) + ", and a VM cannot grow")
}

// fit returns the size of the VM.
func (s *Set) fit() (driver.Shape, error) {
	l, node := s.options.Limits, s.options.Node
	if saved := s.options.Shape; saved != (driver.Shape{}) {
		if l.Memory > saved.Room() && !s.driver.Info().GrowsMemory {
			return saved, tooSmall("a limit of %d MiB is more than the saved VM holds (%d MiB)", l.Memory>>20, saved.Room()>>20)
		}
		if l.CPU != nil && l.CPU.Cpus != "" && l.CPUs > saved.VCPUs {
			return saved, tooSmall("a set of %d CPUs is more than the saved VM has (%d)", l.CPUs, saved.VCPUs)
		}
		return saved, nil
	}
	unlimited := driver.Shape{VCPUs: node.DefaultVCPUs, Memory: int64(node.DefaultMemory)}
	// kubelet limits a pod's cgroup only if each container has that limit, and such a pod is of the class Burstable.
	if l.Pod && strings.Contains(s.plan.Footprint.Cgroup, "burstable") {
		quota, memory := s.group.ParentLimits()
		if l.CPUs > 0 && quota == 0 {
			l.CPUs += node.DefaultVCPUs
		}
		if l.Memory > 0 && memory == 0 {
			l.Memory += unlimited.Room()
		}
	}
	const sharesPerCPU = 1024
	if l.Pod && l.CPUs == 0 && l.CPU.Shares != nil && *l.CPU.Shares > uint64(node.DefaultVCPUs)*sharesPerCPU {
		l.CPUs = int((*l.CPU.Shares-1)/sharesPerCPU + 1) // It has requested more than the default.
	}
	unlimited.Slots, unlimited.RootDisk = s.options.Slots, s.options.RootDisk
	return driver.Fit(l.CPUs, l.Memory, unlimited)
}

// diskRate is the lowest of the node's limits and those that the container has for any device of the host.
func (s *Set) diskRate() driver.Rate {
	lowest := func(limit int64, lists ...[]specs.LinuxThrottleDevice) int64 {
		for _, device := range slices.Concat(lists...) {
			if rate := int64(min(device.Rate, 1<<40)); rate > 0 && (limit == 0 || rate < limit) {
				limit = rate
			}
		}
		return limit
	}
	own := cmp.Or(s.options.Limits.BlockIO, &specs.LinuxBlockIO{})
	return driver.Rate{
		Bytes:      lowest(int64(s.options.Node.DiskBandwidth), own.ThrottleReadBpsDevice, own.ThrottleWriteBpsDevice),
		Operations: lowest(s.options.Node.DiskIOPS, own.ThrottleReadIOPSDevice, own.ThrottleWriteIOPSDevice),
	}
}

func (s *Set) flushTime() time.Duration {
	if rate := s.diskRate().Bytes; len(s.plan.Shape.SlotNumbers()) > 0 && rate > 0 {
		return min(time.Duration(wire.MaxDirty/rate)*time.Second, 3*time.Minute)
	}
	return 0
}

// podMemory falls short of the limits only where the pod's overhead does not cover the VM's usual cost. Most of that
// is the guest's page structures.
func podMemory(limits, outer int64, shape driver.Shape) int64 {
	if outer == 0 {
		return 0
	}
	cost := 112<<20 + shape.Memory/48
	return min(limits, max(outer-cost, limits/2))
}

// SetLimits applies limits to the host's cgroup, so they hold even against a guest that ignores them.
func (s *Set) SetLimits(l Limits) error {
	guest, threads := s.plan.Shape.Memory, int64(hostThreads)
	if l.Pod {
		threads = podThreads
	} else if l.Memory > 0 {
		guest = min(guest, l.Memory+s.plan.Shape.Reserve())
	}
	// The limit never falls. A guest gives memory back slowly, and the host would kill the VMM meanwhile.
	s.maxMemory = max(s.maxMemory, guest+s.plan.Driver.Overhead+share.Overhead(guest)+gatewayOverhead)
	return s.group.Set(cgroup.Limits{Memory: s.maxMemory, Pids: threads, CPU: l.CPU, BlockIO: l.BlockIO})
}
