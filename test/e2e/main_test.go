//go:build e2e

// Package e2e tests agentvm with real containerd, real clients and real VMs. It runs under test/with-env.
package e2e

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
)

const (
	agentvm = "io.containerd.agentvm.v2"
	runc    = "io.containerd.runc.v2"
	busybox = "agentvm.test/busybox:latest"
	python  = "agentvm.test/python:latest"

	// namedHost is for tests of `hostname -i`. One default host name in 300 is all digits, and the C library never looks such a
	// name up.
	namedHost = "--hostname=named"
)

var (
	long = flag.Bool("long", false, "also run the tests that take minutes")

	vmm       = os.Getenv("AGENTVM_VMM")
	inLab     = os.Getenv("AGENTVM_LAB") == "1"
	envDir    = os.Getenv("AGENTVM_ENV_DIR")
	factor, _ = strconv.Atoi(os.Getenv("AGENTVM_DEADLINE_FACTOR"))

	client *containerd.Client
)

func TestMain(m *testing.M) {
	if envDir == "" {
		fmt.Println("SKIP: the end-to-end suite needs the daemons of test/with-env: run `make test`")
		return
	}
	if err := prepare(); err != nil {
		fmt.Println("cannot prepare the suite:", err)
		os.Exit(1)
	}
	m.Run()
}

// prepare lets the clients create their permanent state, such as nerdctl's bridge, which must not count as any test's leak.
func prepare() (err error) {
	if client, err = containerd.New("/run/containerd/containerd.sock", containerd.WithDefaultNamespace("default")); err != nil {
		return err
	}
	for _, args := range [][]string{
		{"nerdctl", "run", "--rm", "-p", "8080:80", busybox, "true"},
		{"ctr", "run", "--rm", "--runtime", agentvm, busybox, "prepare", "true"},
	} {
		if output, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %s", args, err, output)
		}
	}
	return nil
}

// limit scales a deadline that suits real hardware to the test environment.
func limit(d time.Duration) time.Duration { return d * time.Duration(factor) }

// scaled shrinks a count or size in the lab, the slow emulated host that docs/testing.md describes.
func scaled(n int) int {
	if inLab {
		return max(n/20, 1)
	}
	return n
}

func takesMinutes(t *testing.T) {
	if !*long {
		t.Skip("this takes minutes: run `make test-long`")
	}
}

// rig holds the helpers of one test on one runtime.
type rig struct {
	*testing.T
	ctx     context.Context
	runtime string
	// root is the kind of root that the rig asks for in its containers. It is empty for the default.
	root string
}

// onAgentvm returns a rig for agentvm. The test fails if it leaves anything behind.
func onAgentvm(t *testing.T) *rig { return newRig(t, agentvm) }

func newRig(t *testing.T, runtime string) *rig {
	ctx, cancel := context.WithCancel(context.Background())
	if !*long {
		time.AfterFunc(limit(time.Minute), cancel)
	}
	r := &rig{T: t, ctx: ctx, runtime: runtime}
	r.checkLeaksAtEnd()
	t.Cleanup(cancel)
	return r
}

// likeRunc also runs a test under runc, which shows that its expectations are right. The slow lab skips the runc run.
func likeRunc(t *testing.T, test func(r *rig)) {
	if !inLab {
		t.Run("runc", func(t *testing.T) { test(newRig(t, runc)) })
	}
	t.Run("agentvm", func(t *testing.T) { test(newRig(t, agentvm)) })
}

var lastID atomic.Int64

func newID() string { return fmt.Sprintf("e2e-%d", lastID.Add(1)) }

func (r *rig) check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) equal(what string, got, want any) {
	r.Helper()
	if got != want {
		r.Errorf("%s is %#v, want %#v", what, got, want)
	}
}

func (r *rig) contains(what, got string, wants ...string) {
	r.Helper()
	for _, want := range wants {
		if !strings.Contains(got, want) {
			r.Errorf("%s lacks %q:\n%s", what, want, got)
		}
	}
}

// within waits for a condition. d suits real hardware, and is scaled by limit.
func (r *rig) within(d time.Duration, what string, met func() bool) {
	r.Helper()
	for end := time.Now().Add(limit(d)); !met(); time.Sleep(limit(20 * time.Millisecond)) {
		if time.Now().After(end) {
			r.Fatalf("not within %s: %s", limit(d), what)
		}
	}
}

func (r *rig) write(path, content string) string {
	r.Helper()
	r.check(os.MkdirAll(filepath.Dir(path), 0o755))
	r.check(os.WriteFile(path, []byte(content), 0o755))
	return path
}

// read returns a file's content, or "" if the file is missing.
func read(path string) string {
	content, _ := os.ReadFile(path)
	return string(content)
}

// settings writes a copy of the environment's settings with extra lines, and returns its path.
func (r *rig) settings(lines ...string) string {
	return r.write(filepath.Join(r.TempDir(), "config.toml"), read("/etc/agentvm/config.toml")+strings.Join(lines, "\n")+"\n")
}
