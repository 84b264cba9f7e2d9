//go:build e2e

// Command bench compares agentvm with other runtimes within one run, and reports the ratios. See docs/performance.md.
//
//	bench [-out FILE] [FLAG...] PART...    under test/with-env; adds its rows to FILE
//	bench -render FILE                     writes report.md and chart.svg beside FILE
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
)

var (
	rounds = flag.Int("rounds", 11, "how often each thing is timed")
	out    = flag.String("out", "", "a file to add the rows to")
	source = flag.String("render", "", "a file of rows to make the report from")
)

var parts = map[string]func() error{
	"start":       timeStarts,
	"host":        timeHost,
	"idle":        measureIdle,
	"kernel":      compareKernels,
	"build":       compareBuildStarts,
	"build-idle":  compareBuildsIdle,
	"build-large": compareFirstStarts,
	"return":      measureFreedMemory,
	"burst":       timeBurst,
	"growth":      timeGrowth,
	"files":       timeFiles,
	"clones":      timeClones,
	"api":         timeAPI,
	"suspend":     timeSuspends,
	"work":        timeWork,
	"writeback":   measureWriteBack,
	"egress":      func() error { return errors.Join(timeGateway(), timeDecisions()) },
}

func main() {
	flag.Parse()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() (err error) {
	if *source != "" {
		return render(*source)
	}
	if os.Getenv("AGENTVM_ENV_DIR") == "" || *rounds < 1 || flag.NArg() == 0 {
		return errors.New("run `make bench`, with at least one round")
	}
	for _, name := range flag.Args() {
		if parts[name] == nil {
			return fmt.Errorf("there is no benchmark %q", name)
		}
	}
	if *out != "" {
		if rows, err = os.OpenFile(*out, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644); err != nil {
			return err
		}
	}
	for _, name := range flag.Args() {
		if failure := parts[name](); failure != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", name, failure))
		}
	}
	return err
}
