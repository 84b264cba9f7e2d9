//go:build e2e

// Command bench measures ratios within one run: `bench [-rounds N] PART...`, under test/with-env.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
)

var rounds = flag.Int("rounds", 20, "how often each thing is timed")

func main() {
	flag.Parse()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() (err error) {
	if os.Getenv("AGENTVM_ENV_DIR") == "" || *rounds < 1 || flag.NArg() == 0 {
		return errors.New("run `make bench`, with at least one round")
	}
	for _, part := range flag.Args() {
		switch part {
		case "start":
			err = timeStarts()
		case "egress":
			err = errors.Join(timeGateway(), timeDecisions())
		case "clones":
			err = timeClones()
		case "suspend":
			err = timeSuspends()
		case "unpack":
			err = timeUnpacking()
		case "files":
			err = timeFiles()
		case "api":
			err = timeAPI()
		default:
			err = fmt.Errorf("there is no benchmark %q", part)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
