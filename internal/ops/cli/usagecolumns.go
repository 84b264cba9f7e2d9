package cli

import (
	"cmp"
	"encoding/csv"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/tail"
	"github.com/agentvm/agentvm/internal/usage"
)

// column has the name of its JSON field in a CSV. One without a heading is not in the table.
type column[Row any] struct {
	name, heading string
	value         func(Row) any
}

// sandboxID is shortened in a table.
type sandboxID string

// cost has more decimals in a table than other numbers.
type cost float64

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
	if format == "json" {
		return printJSON(w, rows)
	}
	line := func(cell func(column[Row]) string) (cells []string) {
		for _, c := range columns {
			if format == "csv" || c.heading != "" {
				cells = append(cells, cell(c))
			}
		}
		return cells
	}
	// Both writers keep their first error for the flush.
	if format == "csv" {
		out := csv.NewWriter(w)
		_ = out.Write(line(func(c column[Row]) string { return c.name }))
		for _, row := range rows {
			_ = out.Write(line(func(c column[Row]) string { return csvCell(c.value(row)) }))
		}
		out.Flush()
		return out.Error()
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, strings.Join(line(func(c column[Row]) string { return c.heading }), "\t"))
	for _, row := range rows {
		_, _ = fmt.Fprintln(table, strings.Join(line(func(c column[Row]) string { return tableCell(c.value(row)) }), "\t"))
	}
	return table.Flush()
}

func csvCell(value any) string {
	switch v := value.(type) {
	case float64:
		return strconv.FormatFloat(v, 'f', -1, 64)
	case cost:
		return csvCell(float64(v))
	case time.Time:
		return v.Format(time.RFC3339Nano)
	}
	text := tail.Printable(fmt.Sprint(value))
	if strings.IndexAny(strings.TrimLeft(text, " "), "=+-@") == 0 {
		return "'" + text // A spreadsheet would take it for a formula.
	}
	return text
}

func tableCell(value any) string {
	switch v := value.(type) {
	case float64:
		return strconv.FormatFloat(v, 'f', 1, 64)
	case cost:
		return strconv.FormatFloat(float64(v), 'f', 4, 64)
	case uint64:
		return settings.Size(v).String()
	case time.Time:
		return v.Local().Format(time.DateTime)
	case sandboxID:
		value = shortID(string(v))
	}
	return cmp.Or(tail.Printable(fmt.Sprint(value)), "-")
}
