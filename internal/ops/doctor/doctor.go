// Package doctor checks that a node can run sandboxes, and says how to fix each problem that it finds.
package doctor

import (
	"context"
	"errors"
	"os"
	"slices"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/problem"
)

// The values of Result.Status.
const (
	OK   = "ok"
	Warn = "warn"
	Fail = "fail"
	Skip = "skip"
)

// Result is the outcome of one check. A warning or a failure has a fix.
type Result struct {
	Name   string `json:"name"`
	Status string `json:"status"`
	Detail string `json:"detail"`
	Fix    string `json:"fix,omitempty"`
}

// Failed reports whether the check found that the node cannot run sandboxes.
func (r Result) Failed() bool { return r.Status == Fail }

func ok(detail string) Result        { return Result{Status: OK, Detail: detail} }
func warn(detail, fix string) Result { return Result{Status: Warn, Detail: detail, Fix: fix} }
func fail(detail, fix string) Result { return Result{Status: Fail, Detail: detail, Fix: fix} }

// failure turns an error into a result. If err is a problem.Problem, its fix replaces the given fix.
func failure(err error, fix string) Result {
	if problem, ok := errors.AsType[*problem.Problem](err); ok {
		return fail(problem.Cause, problem.Fix)
	}
	return fail(err.Error(), fix)
}

// Examine runs the checks, and calls progress after each. The last check boots a VM, unless an earlier check has failed.
func Examine(ctx context.Context, load func() (settings.Node, error), progress func(Result)) (results []Result) {
	report := func(name string, r Result) {
		r.Name = name
		results = append(results, r)
		progress(r)
	}
	// Without root the other checks would fail too, and give misleading advice.
	if os.Geteuid() != 0 {
		report("user", fail("the checks need root, as containers do: rootless containerd is not supported", "run `sudo agentvm doctor`"))
		return results
	}
	report("user", ok("root"))
	node, err := load()
	if err != nil {
		report("settings", failure(err, "correct the file; docs/settings.md lists the settings"))
		return results
	}
	report("settings", ok("the VMM is "+node.VMM))
	for _, check := range checks {
		report(check.name, check.run(ctx, node))
	}
	if slices.ContainsFunc(results, Result.Failed) {
		report("boot", Result{Status: Skip, Detail: "not tried, because of the failures above"})
	} else {
		report("boot", boot(ctx, node))
	}
	return results
}
