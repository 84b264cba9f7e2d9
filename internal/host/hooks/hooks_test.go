package hooks

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/test/fixtures"
)

func shell(script, log string) []specs.Hook {
	return []specs.Hook{{Path: "/bin/sh", Args: []string{"sh", "-ec", script, log}}}
}

func TestCreateHookOutlastsItsCallerByTheGrace(t *testing.T) {
	for _, c := range []struct {
		grace  time.Duration
		script string
		killed bool
	}{{time.Minute, "sleep 0.3", false}, {time.Millisecond, "exec sleep 60", true}} {
		log := t.TempDir() + "/log"
		r := New("id", t.TempDir(), &specs.Spec{Hooks: &specs.Hooks{CreateRuntime: shell("touch $0; "+c.script, log)}})
		r.Grace = c.grace
		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			defer cancel()
			for _, err := os.Stat(log); err != nil && ctx.Err() == nil; _, err = os.Stat(log) {
				time.Sleep(time.Millisecond)
			}
		}()
		if err := r.Create(ctx, 1, nil); (err != nil) != c.killed {
			t.Errorf("with a grace of %s, the error is %v", c.grace, err)
		}
	}
}

func TestPoststopGetsAStandInForABundleThatIsGone(t *testing.T) {
	bundle, log, scratch := t.TempDir(), t.TempDir()+"/log", t.TempDir()
	t.Setenv("TMPDIR", scratch)
	r := New("id", bundle, &specs.Spec{
		Hostname: "kept", Process: &specs.Process{Env: []string{"TOKEN=secret"}},
		Hooks: &specs.Hooks{Poststop: shell(`grep -o '"hostname":"[a-z]*"\|TOKEN=[s]' config.json >$0`, log)},
	})
	fixtures.Equal(t, "whether the bundle is gone", r.BundleIsGone(), false)
	fixtures.Must(t, os.Rename(bundle, bundle+"-old"))
	fixtures.Equal(t, "whether a removed bundle is gone", r.BundleIsGone(), true)
	fixtures.Must(t, os.Mkdir(bundle, 0o700))
	fixtures.Equal(t, "whether a replaced bundle is gone", r.BundleIsGone(), true)

	fixtures.Must(t, r.Poststop(t.Context()))
	fixtures.Equal(t, "what the hook has read", string(fixtures.Read(t, log)), `"hostname":"kept"`+"\n")
	left, err := os.ReadDir(scratch)
	fixtures.Must(t, err)
	fixtures.Equal(t, "the number of stand-ins left", len(left), 0)
}
