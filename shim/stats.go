package shim

import (
	"math"
	"strconv"
	"strings"

	"github.com/containerd/cgroups/v3/cgroup2/stats"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// parseStats reads the guest's cgroup files, and takes what it cannot read as zero. Without a limit of its own, a
// container has the room in its VM.
func parseStats(files map[string]string, room uint64) *stats.Metrics {
	number := func(file string) uint64 {
		text := strings.TrimSpace(files[file])
		if text == "max" {
			return math.MaxUint64
		}
		value, _ := strconv.ParseUint(text, 10, 64)
		return value
	}
	m := &stats.Metrics{
		Pids: &stats.PidsStat{Current: number("pids.current"), Limit: number("pids.max")},
		CPU:  &stats.CPUStat{}, Memory: &stats.MemoryStat{}, MemoryEvents: &stats.MemoryEvents{}, Io: &stats.IOStat{},
	}
	fillCounters(m.CPU, files["cpu.stat"])
	fillCounters(m.Memory, files["memory.stat"])
	fillCounters(m.MemoryEvents, files["memory.events"])
	m.Memory.Usage, m.Memory.MaxUsage, m.Memory.UsageLimit = number("memory.current"), number("memory.peak"), min(number("memory.max"), room)
	return m
}

// fillCounters sets each field that a line names. containerd's messages use the kernel's names.
func fillCounters(message proto.Message, content string) {
	m := message.ProtoReflect()
	for line := range strings.Lines(content) {
		name, text, _ := strings.Cut(strings.TrimSpace(line), " ")
		field := m.Descriptor().Fields().ByName(protoreflect.Name(name))
		if value, err := strconv.ParseUint(text, 10, 64); err == nil && field != nil && field.Kind() == protoreflect.Uint64Kind {
			m.Set(field, protoreflect.ValueOfUint64(value))
		}
	}
}
