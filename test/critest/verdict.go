package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"
)

const passed, skipped = "passed", "skipped"

// results maps each test's full name to its state.
type results map[string]string

// labels matches the bracketed tags that critest puts in test names.
var labels = regexp.MustCompile(`\[[^]]*\]`)

// parseReport reads Ginkgo's JSON report.
func parseReport(report []byte) (results, error) {
	var suites []struct {
		SpecReports []struct {
			ContainerHierarchyTexts           []string
			LeafNodeType, LeafNodeText, State string
		}
	}
	if err := json.Unmarshal(report, &suites); err != nil {
		return nil, err
	}
	all := results{}
	for _, suite := range suites {
		for _, spec := range suite.SpecReports {
			text := strings.Join(append(spec.ContainerHierarchyTexts, spec.LeafNodeText), " ")
			if spec.LeafNodeType != "It" || strings.Contains(text, "benchmark") {
				continue
			}
			name := strings.Join(strings.Fields(labels.ReplaceAllString(text, "")), " ")
			if _, taken := all[name]; taken {
				return nil, fmt.Errorf("two tests are named %q", name)
			}
			all[name] = spec.State
		}
	}
	return all, nil
}

func (r results) count(state string) (n int) {
	for _, s := range r {
		if s == state {
			n++
		}
	}
	return n
}

func (r results) String() string {
	return fmt.Sprintf("%d passed, %d failed, %d skipped", r.count(passed), len(r)-r.count(passed)-r.count(skipped), r.count(skipped))
}

var (
	exceptionRow = regexp.MustCompile("(?m)^\\| `(.+)` \\| (.+) \\|$")
	validReason  = regexp.MustCompile(`^(\[Refused\]|Mount propagation|Security module)`)
)

// parseExceptions returns the reason for each test that the manual's critest section names.
func parseExceptions(page string) (map[string]string, error) {
	_, section, found := strings.Cut(page, "\n## critest\n")
	if !found {
		return nil, errors.New("it has no section named critest")
	}
	section, _, _ = strings.Cut(section, "\n## ")
	exceptions := map[string]string{}
	for _, row := range exceptionRow.FindAllStringSubmatch(section, -1) {
		if !validReason.MatchString(row[2]) {
			return nil, fmt.Errorf("the reason for %q must match %s", row[1], validReason)
		}
		exceptions[row[1]] = row[2]
	}
	return exceptions, nil
}

// judge prints each test that did not pass under both runtimes. It fails if a test passes only under runc and is not documented.
func judge(w io.Writer, runc, agentvm results, exceptions map[string]string) error {
	unexpected := 0
	for _, name := range slices.Sorted(maps.Keys(runc)) {
		var verdict string
		switch _, excepted := exceptions[name]; {
		case runc[name] == skipped:
			continue
		case runc[name] != passed:
			verdict = "fails under runc"
		case agentvm[name] == passed && excepted:
			verdict = "passes, though it is documented not to"
		case agentvm[name] == passed:
			continue
		case excepted:
			verdict = "documented"
		default:
			verdict = "UNEXPECTED, " + agentvm[name]
			unexpected++
		}
		_, _ = fmt.Fprintf(w, "%s: %s\n", verdict, name)
	}
	_, _ = fmt.Fprintf(w, "runc:    %s\nagentvm: %s\n", runc, agentvm)
	switch {
	case runc.count(passed) == 0:
		return errors.New("no test passed under runc, so there is nothing to compare")
	case unexpected > 0:
		return fmt.Errorf("%d of the tests that pass under runc neither pass under agentvm nor are documented", unexpected)
	}
	return nil
}
