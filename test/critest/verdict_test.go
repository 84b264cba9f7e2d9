package main

import (
	"io"
	"os"
	"testing"
)

func TestOnlyAnUndocumentedDifferenceFails(t *testing.T) {
	for _, c := range []struct {
		runc, agentvm string
		documented    bool
		fails         bool
	}{
		{runc: passed, agentvm: passed},
		{runc: passed, agentvm: passed, documented: true},
		{runc: passed, agentvm: "failed", documented: true},
		{runc: "failed", agentvm: "failed"},
		{runc: skipped, agentvm: "failed"},
		{runc: passed, agentvm: "failed", fails: true},
		{runc: passed, agentvm: skipped, fails: true},
		{runc: passed, agentvm: "", fails: true},
	} {
		exceptions := map[string]string{}
		if c.documented {
			exceptions["a"] = "Mount propagation"
		}
		err := judge(io.Discard, results{"a": c.runc, "b": passed}, results{"a": c.agentvm, "b": passed}, exceptions)
		if (err != nil) != c.fails {
			t.Errorf("%+v: %v", c, err)
		}
	}
	if judge(io.Discard, results{"a": "failed"}, results{"a": "failed"}, nil) == nil {
		t.Error("a run in which nothing works succeeded")
	}
}

func TestExceptionsNeedAValidReason(t *testing.T) {
	page, err := os.ReadFile("../../docs/compatibility.md")
	if err != nil {
		t.Fatal(err)
	}
	if exceptions, err := parseExceptions(string(page)); err != nil || len(exceptions) == 0 {
		t.Errorf("the manual gives %v, %v", exceptions, err)
	}
	if _, err := parseExceptions("\n## critest\n| `a` | Too slow |\n"); err == nil {
		t.Error("any reason will do")
	}
}
