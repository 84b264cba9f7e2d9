package sandbox

import (
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/cgroup"
	"github.com/agentvm/agentvm/rootfs/share"
)

const (
	// hostThreads is the limit on the threads of our own processes. The container's limit applies in the guest.
	hostThreads = 256
	// gatewayOverhead is for the egress gateway with all its connections open.
	gatewayOverhead = 96 << 20
)

// Limits is what a sandbox's workloads may use. Zero means no limit.
type Limits struct {
	// CPUs is how many they can keep busy, rounded up.
	CPUs   int
	Memory int64
	// These apply on the host as they are. What is unset keeps its value.
	CPU     *specs.LinuxCPU
	BlockIO *specs.LinuxBlockIO
}

// SetLimits applies limits to the host's cgroup, which holds also against a guest that ignores its own.
func (s *Sandbox) SetLimits(l Limits) error {
	guest := s.Shape.Memory
	if l.Memory > 0 {
		guest = min(guest, l.Memory+s.Shape.Reserve())
	}
	// The limit never falls. A guest gives memory back slowly, and the host would kill the VMM meanwhile.
	s.maxMemory = max(s.maxMemory, guest+s.Driver.Info().Overhead+share.Overhead(guest)+gatewayOverhead)
	return s.group.Set(cgroup.Limits{Memory: s.maxMemory, Pids: hostThreads, CPU: l.CPU, BlockIO: l.BlockIO})
}
