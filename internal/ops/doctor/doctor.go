// Package doctor checks that a node can run sandboxes, and says how to fix what it cannot.
package doctor

import (
	"context"
	"errors"
	"iter"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/vm"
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

func ok(detail string) Result        { return Result{Status: OK, Detail: detail} }
func warn(detail, fix string) Result { return Result{Status: Warn, Detail: detail, Fix: fix} }
func fail(detail, fix string) Result { return Result{Status: Fail, Detail: detail, Fix: fix} }

// failure uses the fix that comes with err, if one does.
func failure(err error, fix string) Result {
	if problem, ok := errors.AsType[*vm.Problem](err); ok {
		return fail(problem.Cause, problem.Fix)
	}
	return fail(err.Error(), fix)
}

// Examine yields each result as it is known. The last is a real boot, if nothing before it has failed.
func Examine(ctx context.Context, load func() (settings.Node, error)) iter.Seq[Result] {
	return func(yield func(Result) bool) {
		failed := false
		report := func(name string, r Result) bool {
			r.Name, failed = name, failed || r.Status == Fail
			return yield(r)
		}
		// For an ordinary user the other checks would fail too, each with advice that is wrong.
		if !report("user", checkUser()) || failed {
			return
		}
		node, err := load()
		if err != nil {
			report("settings", failure(err, "correct the file; docs/settings.md lists the settings"))
			return
		}
		if !report("settings", ok("the VMM is "+node.VMM)) {
			return
		}
		for _, check := range checks {
			if !report(check.name, check.run(ctx, node)) {
				return
			}
		}
		if failed {
			report("boot", Result{Status: Skip, Detail: "not tried, because of the failures above"})
		} else {
			report("boot", boot(ctx, node))
		}
	}
}
