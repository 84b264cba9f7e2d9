package ocispec

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/sandbox/resources"
	"github.com/agentvm/agentvm/internal/settings"
)

const defaultCPUPeriod = 100_000

// Resources returns the limits that the guest applies. The guest has no swap or huge pages, and the host limits disk I/O.
func Resources(host *specs.LinuxResources) (*specs.LinuxResources, error) {
	guest := &specs.LinuxResources{}
	if host == nil {
		return guest, nil
	}
	if err := checkResources(host); err != nil {
		return nil, err
	}
	guest.Pids = host.Pids
	if m := host.Memory; m != nil {
		guest.Memory = &specs.LinuxMemory{Limit: unlessZero(m.Limit), Reservation: unlessZero(m.Reservation)}
	}
	if c := host.CPU; c != nil {
		guest.CPU = &specs.LinuxCPU{Shares: unlessZero(c.Shares), Quota: unlessZero(c.Quota), Period: unlessZero(c.Period), Burst: c.Burst}
		if c.Cpus != "" {
			count, err := countCPUs(c.Cpus)
			if err != nil {
				return nil, err
			}
			// The host pins the VMM to the listed CPUs. The guest numbers its vCPUs from zero.
			guest.CPU.Cpus = fmt.Sprintf("0-%d", min(count, cmp.Or(quotaCPUs(withUnifiedQuota(host)), count), settings.MaxVCPUs)-1)
		}
	}
	for file, value := range host.Unified {
		switch controller, _, _ := strings.Cut(file, "."); {
		case strings.HasPrefix(file, "memory.swap."), strings.HasPrefix(file, "memory.zswap."):
		case controller == "memory", controller == "cpu", controller == "pids":
			if guest.Unified == nil {
				guest.Unified = map[string]string{}
			}
			guest.Unified[file] = value
		default:
			return nil, fmt.Errorf("the cgroup setting %s is not supported: the guest has the memory, cpu and pids controllers", file)
		}
	}
	return guest, nil
}

// Complete spells out "no limit" in a result of Resources, so that an update also lifts earlier limits.
func Complete(guest *specs.LinuxResources) *specs.LinuxResources {
	r, none := *guest, new(int64(-1))
	memory, cpu, pids := *cmp.Or(r.Memory, &specs.LinuxMemory{}), *cmp.Or(r.CPU, &specs.LinuxCPU{}), *cmp.Or(r.Pids, &specs.LinuxPids{})
	memory.Limit, pids.Limit = cmp.Or(memory.Limit, none), cmp.Or(unlessZero(pids.Limit), none)
	cpu.Quota, cpu.Period = cmp.Or(cpu.Quota, none), cmp.Or(cpu.Period, new(uint64(defaultCPUPeriod)))
	r.Memory, r.CPU, r.Pids = &memory, &cpu, &pids
	return &r
}

// WithoutCPUSet drops a container's choice of the host's CPUs. A pod's containers all run on the threads of one VMM.
func WithoutCPUSet(host *specs.LinuxResources) *specs.LinuxResources {
	if host == nil || host.CPU == nil {
		return host
	}
	copied, cpu := *host, *host.CPU
	copied.CPU, cpu.Cpus, cpu.Mems = &cpu, "", ""
	return &copied
}

// Limits returns the limits that size the VM and its host cgroup. A limit that r leaves unset keeps its value from before. r must
// have passed Resources.
func Limits(r *specs.LinuxResources, before resources.Limits) resources.Limits {
	l := before
	if r == nil {
		return l
	}
	l.CPU, l.BlockIO = withUnifiedQuota(r), r.BlockIO
	if r.Memory != nil && unlessZero(r.Memory.Limit) != nil {
		l.Memory = max(*r.Memory.Limit, 0)
	}
	if bytes, set := unifiedLimit(r.Unified["memory.max"]); set {
		l.Memory = max(bytes, 0)
	}
	if c := l.CPU; c != nil && (unlessZero(c.Quota) != nil || c.Cpus != "") {
		l.CPUs = quotaCPUs(c)
		if count, err := countCPUs(c.Cpus); err == nil {
			l.CPUs = min(count, cmp.Or(l.CPUs, count))
		}
	}
	return l
}

// unifiedLimit parses a cgroup v2 limit, and returns -1 for "max".
func unifiedLimit(text string) (limit int64, set bool) {
	if text == "max" {
		return -1, true
	}
	limit, err := strconv.ParseInt(text, 10, 64)
	return limit, err == nil
}

// withUnifiedQuota returns r.CPU, in which cpu.max takes precedence, as it does in the guest.
func withUnifiedQuota(r *specs.LinuxResources) *specs.LinuxCPU {
	quotaText, periodText, _ := strings.Cut(strings.TrimSpace(r.Unified["cpu.max"]), " ")
	quota, set := unifiedLimit(quotaText)
	if !set {
		return r.CPU
	}
	cpu := *cmp.Or(r.CPU, &specs.LinuxCPU{})
	cpu.Quota = &quota
	if period, err := strconv.ParseUint(periodText, 10, 64); err == nil {
		cpu.Period = &period
	}
	return &cpu
}

// quotaCPUs is how many CPUs a quota can keep busy, or 0 if there is no quota.
func quotaCPUs(c *specs.LinuxCPU) int {
	if c.Quota == nil || *c.Quota <= 0 {
		return 0
	}
	period := uint64(defaultCPUPeriod)
	if unlessZero(c.Period) != nil {
		period = *c.Period
	}
	return int(min((uint64(*c.Quota)-1)/period+1, settings.MaxVCPUs))
}

// countCPUs counts a list such as 0-3,8.
func countCPUs(list string) (int, error) {
	set := map[uint64]bool{}
	for part := range strings.SplitSeq(list, ",") {
		first, last, _ := strings.Cut(strings.TrimSpace(part), "-")
		from, fromErr := strconv.ParseUint(first, 10, 16)
		to, toErr := strconv.ParseUint(cmp.Or(last, first), 10, 16)
		if fromErr != nil || toErr != nil || to < from {
			return 0, fmt.Errorf("%q is not a list of CPUs, such as 0-3,8", list)
		}
		for cpu := from; cpu <= to; cpu++ {
			set[cpu] = true
		}
	}
	return len(set), nil
}

// unlessZero treats zero as unset, as runc does.
func unlessZero[T int64 | uint64](value *T) *T {
	if value == nil || *value == 0 {
		return nil
	}
	return value
}
