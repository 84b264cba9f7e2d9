// Package prometheus writes a node's sandboxes and their usage in Prometheus' text format.
package prometheus

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/tail"
	"github.com/agentvm/agentvm/internal/usage"
)

// ContentType is the media type of the text that Page returns.
const ContentType = "text/plain; version=0.0.4; charset=utf-8"

const gib = 1 << 30

type run = usage.Checkpoint

// perSandbox lists the metrics of each sandbox. A name that ends in _total is a counter, and any other is a gauge.
var perSandbox = []struct {
	name, help string
	value      func(run) float64
}{
	{"running_seconds_total", "Time not suspended.", func(r run) float64 { return r.Total.RunningSeconds }},
	{"suspended_seconds_total", "Time suspended.", func(r run) float64 { return r.Total.SuspendedSeconds }},
	{"vcpu_seconds_total", "The VM's vCPUs times its running time.", func(r run) float64 { return r.Total.VCPUSeconds }},
	{"memory_byte_seconds_total", "The VM's memory times its running time.", func(r run) float64 { return r.Total.GiBSeconds * gib }},
	{"cpu_seconds_total", "CPU time used on the host.", func(r run) float64 { return r.Total.UsedCPUSeconds }},
	{"resident_byte_seconds_total", "Resident memory over running time.", func(r run) float64 { return r.Total.UsedGiBSeconds * gib }},
	{"snapshot_byte_seconds_total", "The snapshot's size over time.", func(r run) float64 { return r.Total.SnapshotGiBSeconds * gib }},
	{"sent_bytes_total", "Bytes sent to the network.", func(r run) float64 { return float64(r.Total.Sent) }},
	{"received_bytes_total", "Bytes received from the network.", func(r run) float64 { return float64(r.Total.Received) }},
	{"disk_read_bytes_total", "Bytes read from disk.", func(r run) float64 { return float64(r.Total.DiskRead) }},
	{"disk_written_bytes_total", "Bytes written to disk.", func(r run) float64 { return float64(r.Total.DiskWritten) }},
	{"vcpus", "The VM's vCPUs.", func(r run) float64 { return float64(r.Current().VCPUs) }},
	{"memory_bytes", "The VM's memory.", func(r run) float64 { return float64(r.Current().Memory) }},
	{"resident_bytes", "Memory in use on the host.", func(r run) float64 { return float64(r.Resident) }},
	{"snapshot_bytes", "The size of a suspended sandbox's snapshot.", func(r run) float64 { return float64(r.Stored) }},
}

// Page returns the response to a scrape. If a file is unreadable, it also returns an error and sets agentvm_scrape_incomplete.
func Page(node settings.Node, nameOf func(audit.Identity) string) ([]byte, error) {
	records, listErr := inventory.List(node)
	runs, err := usage.Live(node)
	err = errors.Join(listErr, err)

	var p page
	counts := map[string]float64{"created": 0, "running": 0, "paused": 0, "suspended": 0, "stopped": 0, "lost": 0}
	for _, r := range records {
		counts[r.Status]++
	}
	p.family("agentvm_sandboxes", "The sandboxes on this node.")
	for _, status := range slices.Sorted(maps.Keys(counts)) {
		p.sample("{status="+quote(status)+"}", counts[status])
	}

	// Two runs of one container can overlap for a moment, and a series must not appear twice.
	slices.SortFunc(runs, func(a, b run) int { return a.Current().End.Compare(b.Current().End) })
	series := map[string]run{}
	for _, r := range runs {
		c := r.Current().Identity
		series[fmt.Sprintf("{sandbox=%s,namespace=%s,name=%s,pod_namespace=%s}",
			quote(c.Sandbox), quote(c.Namespace), quote(nameOf(c)), quote(c.PodNamespace))] = r
	}
	order := slices.Sorted(maps.Keys(series))
	for _, metric := range perSandbox {
		p.family("agentvm_sandbox_"+metric.name, metric.help)
		for _, labels := range order {
			p.sample(labels, metric.value(series[labels]))
		}
	}

	incomplete := 0.0
	if err != nil {
		incomplete = 1
	}
	p.family("agentvm_scrape_incomplete", "1 if the files of some sandbox could not be read.")
	p.sample("", incomplete)
	return p.Bytes(), err
}

type page struct {
	bytes.Buffer
	name string
}

func (p *page) family(name, help string) {
	p.name = name
	kind := "gauge"
	if strings.HasSuffix(name, "_total") {
		kind = "counter"
	}
	p.WriteString("# HELP " + name + " " + help + "\n# TYPE " + name + " " + kind + "\n")
}

func (p *page) sample(labels string, value float64) {
	p.WriteString(p.name + labels + " " + strconv.FormatFloat(value, 'f', -1, 64) + "\n")
}

// quote formats a label value. After Printable only quotes and backslashes need escaping, which Go and Prometheus do alike.
func quote(value string) string { return strconv.Quote(tail.Printable(value)) }
