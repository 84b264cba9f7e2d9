//go:build e2e

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// row is one measurement in the report: agentvm's value, and the values of runc and gVisor if they were measured.
type row struct {
	Where, Topic, Name, Unit string
	Value                    float64
	Runc, GVisor             float64
	Goal                     goal
	// Charted rows also appear in the chart.
	Charted bool
}

// goal bounds a row's value, or its ratio to runc's. Its zero value is no goal.
type goal struct {
	Bound           float64
	AtLeast, OfRunc bool
}

func atMost(bound float64) goal    { return goal{Bound: bound} }
func atLeast(bound float64) goal   { return goal{Bound: bound, AtLeast: true} }
func timesRunc(bound float64) goal { return goal{Bound: bound, OfRunc: true} }

// onFirecracker drops the goal unless the VMM is Firecracker.
func (g goal) onFirecracker() goal { return g.on("firecracker") }

// onQEMU drops the goal unless the VMM is QEMU.
func (g goal) onQEMU() goal { return g.on("qemu") }

func (g goal) on(vmm string) goal {
	if os.Getenv("AGENTVM_VMM") != vmm {
		return goal{}
	}
	return g
}

// topic is a group of rows.
type topic string

// rows receives each added row as a line of JSON.
var rows = io.Discard

func (t topic) add(r row) {
	r.Where, r.Topic = where(), string(t)
	fmt.Println(r.line())
	if err := json.NewEncoder(rows).Encode(r); err != nil {
		fmt.Fprintln(os.Stderr, "bench: that row is not in the report:", err)
	}
}

// time adds a row with the median of the samples.
func (t topic) time(name string, s samples) {
	t.add(row{Name: name, Unit: "ms", Value: s.millis()})
}

func number(value float64) string {
	decimals := 0
	switch {
	case value == float64(int64(value)) || value >= 100:
	case value >= 10:
		decimals = 1
	default:
		decimals = 2
	}
	return strconv.FormatFloat(value, 'f', decimals, 64)
}

func (r row) quantity(value float64) string { return strings.TrimSpace(number(value) + " " + r.Unit) }

func (r row) verdict() string {
	if r.Goal.Bound == 0 {
		return ""
	}
	value, bound := r.Value, r.quantity(r.Goal.Bound)
	if r.Goal.OfRunc {
		value, bound = r.Value/r.Runc, number(r.Goal.Bound)+" × runc"
	}
	side, met := "at most ", value <= r.Goal.Bound
	if r.Goal.AtLeast {
		side, met = "at least ", value >= r.Goal.Bound
	}
	if met {
		return side + bound + ": met"
	}
	return side + bound + ": **missed**"
}

func (r row) line() string {
	cells := []string{r.Name, "", "", r.quantity(r.Value), "", r.verdict()}
	if r.Runc > 0 {
		cells[1], cells[4] = r.quantity(r.Runc), number(r.Value/r.Runc)
	}
	if r.GVisor > 0 {
		cells[2] = r.quantity(r.GVisor)
	}
	return "| " + strings.Join(cells, " | ") + " |"
}

// render turns a file of rows into report.md and chart.svg, beside it.
func render(path string) error {
	all, err := readRows(path)
	if err != nil {
		return err
	}
	var text strings.Builder
	var last row
	for _, r := range all {
		if r.Where != last.Where {
			fmt.Fprintf(&text, "\n## %s\n", r.Where)
		}
		if r.Where != last.Where || r.Topic != last.Topic {
			fmt.Fprintf(&text, "\n| %s | runc | gVisor | agentvm | ÷ runc | Target |\n|---|---|---|---|---|---|\n", r.Topic)
		}
		last = r
		fmt.Fprintln(&text, r.line())
	}
	fmt.Print(text.String())
	dir := filepath.Dir(path)
	return errors.Join(
		os.WriteFile(filepath.Join(dir, "report.md"), []byte("![runc, gVisor and agentvm side by side](chart.svg)\n"+text.String()), 0o644),
		os.WriteFile(filepath.Join(dir, "chart.svg"), []byte(chart(all)), 0o644),
	)
}

func readRows(path string) (all []row, err error) {
	content, err := os.ReadFile(path)
	for line := range strings.Lines(string(content)) {
		var r row
		if err := json.Unmarshal([]byte(line), &r); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		all = append(all, r)
	}
	return all, err
}
