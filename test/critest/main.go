// Critest runs upstream's critest under runc and under agentvm, against stand-ins for its images, and compares the
// results. scripts/critest starts it in the test environment.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"
)

var (
	program = flag.String("critest", "", "upstream's critest, which gets the other arguments")
	base    = flag.String("base", "", "the first layer of every image")
	manual  = flag.String("exceptions", "", "the page that names the tests which agentvm does not pass")
	out     = flag.String("out", "", "where the logs and reports go")
)

func main() {
	flag.Parse()
	if err := compare(); err != nil {
		fmt.Fprintln(os.Stderr, "agentvm:", err)
		os.Exit(1)
	}
}

func compare() error {
	if os.Getenv("AGENTVM_KUBE") != "cri" {
		return errors.New("this needs the daemons of test/with-env --cri: run `make critest`")
	}
	page, err := os.ReadFile(*manual)
	if err != nil {
		return err
	}
	exceptions, err := parseExceptions(string(page))
	if err != nil {
		return fmt.Errorf("%s: %w", *manual, err)
	}
	if err := startRegistry(*base); err != nil {
		return err
	}
	runc, err := runUnder("runc")
	if err != nil {
		return err
	}
	agentvm, err := runUnder("agentvm")
	if err != nil {
		return err
	}
	return judge(os.Stdout, runc, agentvm, exceptions)
}

func runUnder(handler string) (results, error) {
	files, began := filepath.Join(*out, handler), time.Now()
	fmt.Printf("running critest under %s, with its output in %s.log\n", handler, files)
	if err := os.RemoveAll(files + ".json"); err != nil {
		return nil, err
	}
	log, err := os.Create(files + ".log")
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(*program, append([]string{"-runtime-handler", handler, "-nri-socket", "/run/nri/nri.sock",
		"-ginkgo.no-color", "-ginkgo.silence-skips", "-ginkgo.timeout", "12h", "-ginkgo.json-report", files + ".json"}, flag.Args()...)...)
	cmd.Stdout, cmd.Stderr = log, log
	// The exit status only says whether any test failed, so the report is what counts.
	status := errors.Join(cmd.Run(), log.Close())
	report, err := os.ReadFile(files + ".json")
	if err != nil {
		return nil, fmt.Errorf("critest left no report: %w", errors.Join(status, err))
	}
	fmt.Println("that took", time.Since(began).Round(time.Second))
	return parseReport(report)
}
