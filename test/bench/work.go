//go:build e2e

package main

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"time"
)

var (
	chosenRows  = flag.String("rows", "runc,gvisor,default", "where the part work runs: all, or runc,gvisor,default,block,shared,bind")
	chosenSteps = flag.String("steps", "all", "what the part work does: all, or unpack,clone,copy,remove,pip,npm,cc")
	fileCount   = flag.Int("files", fewerInLab(5000), "the number of small files in the part work")
	smallSets   = flag.Bool("small", inLab, "give pip, npm and the C build only the inputs of the warm-up")
)

// step is a function of work.sh.
type step struct {
	name, title string
	// needs names the step whose result this step uses.
	needs string
	// onlyFiles is set if the step computes next to nothing.
	onlyFiles bool
}

var steps = []step{
	{name: "unpack", title: "Unpack", onlyFiles: true},
	{name: "clone", title: "`git clone`", onlyFiles: true},
	{name: "copy", title: "Copy", needs: "unpack", onlyFiles: true},
	{name: "remove", title: "Remove", needs: "copy", onlyFiles: true},
	{name: "pip", title: "`pip install`"},
	{name: "npm", title: "`npm ci`"},
	{name: "cc", title: "A C build"},
}

// place is a runtime and a filesystem on which the work runs.
type place struct {
	name, title string
	runtime     candidate
	flags       []string
	// bind is set if the work goes to a bind mount, and not to the root.
	bind bool
	// These are the targets for the steps that only handle files, for all steps, and for the time until the exit.
	files, total, exit goal
}

// places lists runc and gVisor first, because their figures appear beside those of each agentvm row.
var places = []place{
	{name: "runc", runtime: runc},
	{name: "gvisor", runtime: gVisor},
	{name: "default", title: "the default root", runtime: ours, total: atMost(3), exit: atMost(1.5)},
	{name: "block", title: "a block root", runtime: ours, flags: []string{blockRoot}},
	{name: "shared", title: "a shared root", runtime: ours, flags: []string{sharedRoot}},
	{name: "bind", title: "a live bind", runtime: ours, bind: true, files: atMost(14).onQEMU(), total: atMost(14).onQEMU()},
}

// choose returns the items that a flag's comma-separated list names, in their own order.
func choose[T any](items []T, list string, nameOf func(T) string) ([]T, error) {
	if list == "all" {
		return items, nil
	}
	names := strings.Split(list, ",")
	for _, name := range names {
		if !slices.ContainsFunc(items, func(item T) bool { return nameOf(item) == name }) {
			return nil, fmt.Errorf("there is no row or step %q: see -help", name)
		}
	}
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !slices.Contains(names, nameOf(item)) }), nil
}

func chooseSteps() ([]step, error) {
	chosen, err := choose(steps, *chosenSteps, func(s step) string { return s.name })
	for _, s := range chosen {
		if s.needs != "" && !slices.ContainsFunc(chosen, func(other step) bool { return other.name == s.needs }) {
			return nil, fmt.Errorf("the step %s needs the step %s", s.name, s.needs)
		}
	}
	return chosen, err
}

// timeWork compares an agent's usual work in each place with the same work on the same container's tmpfs. A place that fails
// does not stop the others.
func timeWork() error {
	chosenPlaces, rowsErr := choose(places, *chosenRows, func(p place) string { return p.name })
	chosen, stepsErr := chooseSteps()
	if err := errors.Join(rowsErr, stepsErr); err != nil {
		return err
	}
	job := workload{steps: chosen, files: *fileCount}
	if err := job.prepare(); err != nil {
		return err
	}
	var failures []error
	var others []workTimes
	for _, p := range chosenPlaces {
		times, err := job.run(p)
		switch {
		case err != nil:
			fmt.Printf("  %s failed: %v\n", p.name, err)
			failures = append(failures, fmt.Errorf("%s: %w", p.name, err))
		case p.runtime.is(ours):
			job.report(times, others)
		default:
			others = append(others, times)
		}
	}
	return errors.Join(failures...)
}

// workTimes is the result of the work in one place.
type workTimes struct {
	place place
	// These hold the time of each step, by its name.
	onTmpfs, inPlace map[string]time.Duration
	// untilExit runs from the start of the work in the place until the client has exited. It is zero for gVisor, which keeps
	// the files out of the host's layer.
	untilExit time.Duration
}

func secondsOf(times map[string]time.Duration, of []step) (total float64) {
	for _, s := range of {
		total += times[s.name].Seconds()
	}
	return total
}

func (t workTimes) overTmpfs(of ...step) float64 {
	return secondsOf(t.inPlace, of) / secondsOf(t.onTmpfs, of)
}

func (t workTimes) exitOverWork() float64 { return t.untilExit.Seconds() / secondsOf(t.inPlace, steps) }

func (w workload) report(own workTimes, others []workTimes) {
	work := topic(fmt.Sprintf("Real work on %s, with %d small files", own.place.title, w.files))
	add := func(r row, figure func(workTimes) float64) {
		for _, t := range append(slices.Clone(others), own) {
			*t.place.runtime.field(&r) = figure(t)
		}
		work.add(r)
	}
	addRatio := func(title string, target goal, of ...step) {
		add(row{Name: title + " ÷ tmpfs", Goal: target}, func(t workTimes) float64 { return t.overTmpfs(of...) })
	}
	fmt.Println(work)
	for _, s := range w.steps {
		addRatio(s.title, goal{}, s)
	}
	if onlyFiles := slices.DeleteFunc(slices.Clone(w.steps), func(s step) bool { return !s.onlyFiles }); len(onlyFiles) > 0 {
		addRatio("The steps with small files", own.place.files, onlyFiles...)
	}
	addRatio("All steps", own.place.total, w.steps...)
	add(row{Name: "The time of all steps", Unit: "s"}, func(t workTimes) float64 { return secondsOf(t.inPlace, w.steps) })
	add(row{Name: "Until the exit, with all files on the host ÷ that time", Goal: own.place.exit}, workTimes.exitOverWork)
}
