package cli

import (
	"cmp"
	"encoding/csv"
	"io"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/usage"
)

// column is a column of the usage report. A CSV uses name, which is also the JSON key. A table omits it if heading is empty.
type column[Row any] struct {
	name, heading string
	value         func(Row) any
}

var costColumns = []column[usageSum]{
	{"cost", "COST", func(s usageSum) any { return cost(*s.Cost) }},
	{"currency", "CURRENCY", func(s usageSum) any { return s.Currency }},
}

var tokenColumns = slices.Concat([]column[usageSum]{{"token", "TOKEN", func(s usageSum) any { return s.Token }}}, amountColumns)

var namespaceColumns = slices.Concat([]column[usageSum]{
	{"namespace", "NAMESPACE", func(s usageSum) any { return s.Namespace }},
	{"pod_namespace", "POD NAMESPACE", func(s usageSum) any { return s.PodNamespace }},
}, amountColumns)

var amountColumns = []column[usageSum]{
	{"start", "", func(s usageSum) any { return s.Start }},
	{"end", "", func(s usageSum) any { return s.End }},
	{"running_seconds", "RUNNING S", func(s usageSum) any { return s.RunningSeconds }},
	{"suspended_seconds", "SUSPENDED S", func(s usageSum) any { return s.SuspendedSeconds }},
	{"vcpu_seconds", "VCPU-S", func(s usageSum) any { return s.VCPUSeconds }},
	{"gib_seconds", "GIB-S", func(s usageSum) any { return s.GiBSeconds }},
	{"used_cpu_seconds", "USED CPU-S", func(s usageSum) any { return s.UsedCPUSeconds }},
	{"used_gib_seconds", "USED GIB-S", func(s usageSum) any { return s.UsedGiBSeconds }},
	{"snapshot_gib_seconds", "SNAPSHOT GIB-S", func(s usageSum) any { return s.SnapshotGiBSeconds }},
	{"sent_bytes", "SENT", func(s usageSum) any { return s.Sent }},
	{"received_bytes", "RECEIVED", func(s usageSum) any { return s.Received }},
	{"disk_read_bytes", "READ", func(s usageSum) any { return s.DiskRead }},
	{"disk_written_bytes", "WRITTEN", func(s usageSum) any { return s.DiskWritten }},
}

var sandboxColumns = slices.Concat([]column[usageSum]{
	{"sandbox", "ID", func(s usageSum) any { return sandboxID(s.Sandbox) }},
	{"name", "NAME", func(s usageSum) any { return s.Name }},
}, namespaceColumns)

func recordColumns() []column[usage.Record] {
	columns := []column[usage.Record]{{"id", "", func(r usage.Record) any { return r.ID }}}
	for _, c := range sandboxColumns {
		heading := cmp.Or(c.heading, strings.ToUpper(c.name))
		columns = append(columns, column[usage.Record]{c.name, heading, func(r usage.Record) any { return c.value(sumOf(r, "")) }})
	}
	return append(columns, []column[usage.Record]{
		{"vcpus", "", func(r usage.Record) any { return r.VCPUs }},
		{"memory_bytes", "", func(r usage.Record) any { return r.Memory }},
		{"open", "OPEN", func(r usage.Record) any { return r.Open }},
	}...)
}

func printUsage[Row any](w io.Writer, format string, rows []Row, columns []column[Row]) error {
	cells := func(row Row) []any { return mapSlice(columns, func(c column[Row]) any { return c.value(row) }) }
	switch format {
	case "json":
		return printJSON(w, rows)
	case "csv":
		names := mapSlice(columns, func(c column[Row]) string { return c.name })
		lines := mapSlice(rows, func(row Row) []string { return mapSlice(cells(row), csvCell) })
		return csv.NewWriter(w).WriteAll(append([][]string{names}, lines...))
	}
	columns = slices.DeleteFunc(slices.Clone(columns), func(c column[Row]) bool { return c.heading == "" })
	return printTable(w, strings.Join(mapSlice(columns, func(c column[Row]) string { return c.heading }), "\t"), rows, cells)
}
