package cgroup

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Limits is what a group may use. Memory and Pids are always applied. Unset fields of CPU and BlockIO keep their current values,
// as in an OCI update.
type Limits struct {
	Memory, Pids int64           // 0: unlimited. Memory includes swap.
	CPU          *specs.LinuxCPU // quota, period, burst, shares, cpus, mems, idle
	BlockIO      *specs.LinuxBlockIO
}

// Set applies limits to a created group, and can be repeated. A limit that the
// host cannot enforce is an error, except for Pids and the swap part of Memory.
func (g *Group) Set(l Limits) error {
	if _, err := os.Stat(g.members[0].dir); err != nil {
		return fmt.Errorf("set cgroup limits: %w", err)
	}
	memory, pids := g.controller("memory"), g.controller("pids")
	cpu, cpuset, io := g.controller("cpu"), g.controller("cpuset"), g.controller("blkio")
	setMemory(memory, l.Memory)
	if pids.has("pids.max") {
		pids.set("pids.max", limit(l.Pids, "max"))
	}
	if l.CPU != nil {
		setWeight(cpu, l.CPU)
		setBandwidth(cpu, l.CPU)
		if l.CPU.Cpus != "" {
			cpuset.set("cpuset.cpus", l.CPU.Cpus)
		}
		if l.CPU.Mems != "" {
			cpuset.set("cpuset.mems", l.CPU.Mems)
		}
	}
	if l.BlockIO != nil {
		setIOWeights(io, l.BlockIO)
		setIORates(io, l.BlockIO)
	}
	return errors.Join(memory.err, pids.err, cpu.err, cpuset.err, io.err)
}

// ParentLimits returns the CPU quota and the memory limit of the group's parent. Zero means none.
func (g *Group) ParentLimits() (quota, memory int64) {
	limit := func(name, v1, v2 string) int64 {
		c, file := g.controller(name), v1
		if c.unified {
			file = v2
		}
		// The kernel shows no limit as "max", -1, or a number near the maximum.
		first, _, _ := strings.Cut(c.get("../"+file), " ")
		if n, _ := strconv.ParseInt(first, 10, 64); n > 0 && n < 1<<62 {
			return n
		}
		return 0
	}
	return limit("cpu", "cpu.cfs_quota_us", "cpu.max"), limit("memory", "memory.limit_in_bytes", "memory.max")
}

// controller reads and writes a group's files for one resource. After a failed write it skips the rest, and keeps the error.
type controller struct {
	dir     string // empty if the host lacks the controller
	unified bool
	err     error
}

// controller finds a controller by its v1 name, and falls back to the unified hierarchy.
func (g *Group) controller(name string) *controller {
	c := &controller{}
	for _, m := range g.members {
		if slices.Contains(m.controllers, name) {
			return &controller{dir: m.dir}
		}
		if m.unified {
			c.dir, c.unified = m.dir, true
		}
	}
	return c
}

func (c *controller) has(file string) bool {
	_, err := os.Stat(filepath.Join(c.dir, file))
	return c.dir != "" && err == nil
}

func (c *controller) get(file string) string {
	if c.dir == "" {
		return ""
	}
	value, _ := read(c.dir, file)
	return value
}

func (c *controller) set(file string, value any) {
	switch {
	case c.err != nil:
	case c.has(file):
		c.err = write(c.dir, file, fmt.Sprint(value))
	default:
		name, _, _ := strings.Cut(file, ".")
		c.err = fmt.Errorf("cannot set %s: the host's %s cgroup controller is missing, is not delegated, or lacks that setting", file, name)
	}
}

func limit(n int64, unlimited string) string {
	if n <= 0 {
		return unlimited
	}
	return strconv.FormatInt(n, 10)
}

func valueOf[T any](p *T) (value T) {
	if p != nil {
		value = *p
	}
	return value
}

func setMemory(c *controller, bytes int64) {
	if bytes <= 0 && !c.has("memory.max") && !c.has("memory.limit_in_bytes") {
		return
	}
	if c.unified {
		c.set("memory.max", limit(bytes, "max"))
		if c.has("memory.swap.max") {
			swap := "max"
			if bytes > 0 {
				swap = "0"
			}
			c.set("memory.swap.max", swap)
		}
		return
	}
	// The memory limit may never exceed the memory-plus-swap limit, so the order of the writes depends on the direction.
	files := []string{"memory.limit_in_bytes"}
	if c.has("memory.memsw.limit_in_bytes") {
		files = append(files, "memory.memsw.limit_in_bytes")
		if old, _ := strconv.ParseInt(c.get(files[0]), 10, 64); bytes <= 0 || bytes > old {
			slices.Reverse(files)
		}
	}
	for _, file := range files {
		c.set(file, limit(bytes, "-1"))
	}
}

func setWeight(c *controller, cpu *specs.LinuxCPU) {
	if cpu.Idle != nil && (*cpu.Idle != 0 || c.has("cpu.idle")) {
		c.set("cpu.idle", *cpu.Idle)
	}
	switch shares := valueOf(cpu.Shares); {
	case shares == 0 || c.get("cpu.idle") == "1": // an idle group refuses a weight
	case c.unified:
		c.set("cpu.weight", sharesToWeight(shares))
	default:
		c.set("cpu.shares", shares)
	}
}

// sharesToWeight follows the curve that runc and crun share: on logarithmic
// axes, the parabola through both scales' minimum, default and maximum.
func sharesToWeight(shares uint64) uint64 {
	x := math.Log2(float64(min(max(shares, 2), 1<<18)))
	return uint64(math.Ceil(math.Pow(10, (x-1)*(x+126)/612)))
}

func setBandwidth(c *controller, cpu *specs.LinuxCPU) {
	quota, period := valueOf(cpu.Quota), valueOf(cpu.Period)
	burstFile := "cpu.cfs_burst_us"
	if c.unified {
		burstFile = "cpu.max.burst"
	}
	// The old burst may exceed the new quota, which the kernel refuses.
	if cpu.Burst != nil && c.has(burstFile) {
		c.set(burstFile, 0)
	}
	switch {
	case quota == 0 && period == 0:
	case quota <= 0 && !c.has("cpu.max") && !c.has("cpu.cfs_quota_us"): // no limit is asked for
	case c.unified:
		value, _, _ := strings.Cut(c.get("cpu.max"), " ")
		if quota != 0 {
			value = limit(quota, "max")
		}
		if period != 0 {
			value = fmt.Sprint(value, " ", period)
		}
		c.set("cpu.max", value)
	default:
		// The new period with the old quota may exceed the parent's limit. In that case, write the quota first.
		retry := period != 0 && write(c.dir, "cpu.cfs_period_us", fmt.Sprint(period)) != nil
		if quota != 0 {
			c.set("cpu.cfs_quota_us", limit(quota, "-1"))
		}
		if retry {
			c.set("cpu.cfs_period_us", period)
		}
	}
	if burst := valueOf(cpu.Burst); burst != 0 {
		c.set(burstFile, burst)
	}
}

func setIOWeights(c *controller, io *specs.LinuxBlockIO) {
	file, deviceFile := "blkio.bfq.weight", "blkio.bfq.weight_device"
	scale := func(weight uint16) int { return int(weight) }
	if c.unified {
		file = "io.bfq.weight"
		if !c.has(file) {
			// From OCI's 10 to 1,000 onto 1 to 10,000.
			file, scale = "io.weight", func(weight uint16) int { return 1 + (int(weight)-10)*9999/990 }
		}
		deviceFile = file
	}
	if weight := valueOf(io.Weight); weight != 0 {
		c.set(file, scale(weight))
	}
	for _, d := range io.WeightDevice {
		if weight := valueOf(d.Weight); weight != 0 {
			c.set(deviceFile, fmt.Sprintf("%d:%d %d", d.Major, d.Minor, scale(weight)))
		}
	}
}

func setIORates(c *controller, io *specs.LinuxBlockIO) {
	for _, kind := range []struct {
		v1, v2  string
		devices []specs.LinuxThrottleDevice
	}{
		{"read_bps", "rbps", io.ThrottleReadBpsDevice},
		{"write_bps", "wbps", io.ThrottleWriteBpsDevice},
		{"read_iops", "riops", io.ThrottleReadIOPSDevice},
		{"write_iops", "wiops", io.ThrottleWriteIOPSDevice},
	} {
		for _, d := range kind.devices {
			if !c.unified {
				c.set("blkio.throttle."+kind.v1+"_device", fmt.Sprintf("%d:%d %d", d.Major, d.Minor, d.Rate))
				continue
			}
			// A rate of 0 lifts the limit, which v2 spells as the largest number.
			c.set("io.max", fmt.Sprintf("%d:%d %s=%d", d.Major, d.Minor, kind.v2, cmp.Or(d.Rate, math.MaxUint64)))
		}
	}
}
