//go:build e2e

package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"image/png"
	"strings"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/backend/containerd"
)

const coreInterpreter = "agentvm.test/interpreter:latest"

func onCoreWithPython(t *testing.T, c containerd.Config) coreRig {
	if _, err := client.GetImage(t.Context(), coreInterpreter); err != nil {
		t.Skip("this needs `test/with-env --image interpreter`")
	}
	return onCore(t, c)
}

func (r coreRig) cell(ref backend.Ref, source string, want backend.Outcome) backend.CodeResult {
	r.Helper()
	result, err := r.RunCode(r.ctx, ref, backend.Code{Source: source})
	r.check(err)
	if result.Outcome != want {
		r.Fatalf("%s: it ended as %s, want %s: %+v %s", source, result.Outcome, want, result.Error, result.Stderr)
	}
	return result
}

func TestCoreCodeGivesTextChartsAndFiles(t *testing.T) {
	r := onCoreWithPython(t, containerd.Config{MaxOutput: 5000})
	box := r.newBox(backend.Spec{Image: coreInterpreter, Network: coreOffline})
	r.check(coreError(r.WriteFile(r.ctx, box, "json.py", strings.NewReader("raise SystemExit"))))
	result := r.cell(box, "import sys; print('é'); print('err', file=sys.stderr); open('made', 'w').close(); x = 6; x * 7", backend.Completed)
	r.equal("the result", result.Stdout+result.Stderr+result.Value+" "+coreFiles(result.Files), "é\nerr\n42 made assistant")
	result = r.cell(box, "print('y' * 100000); x / 0", backend.Failed)
	r.equal("a failure", fmt.Sprint(result.Error.Name, len(result.Stdout), result.Truncated, len(result.Files)), "ZeroDivisionError5000 true 0")
	r.contains("its traceback", strings.Join(result.Error.Traceback, "\n"), "x / 0")

	result = r.cell(box, "import matplotlib.pyplot as plt\nplt.figure(figsize=(1, 1)).text(0, 0, 'a'); plt.plot([1]); plt.show(); plt.plot([2]);", backend.Completed)
	r.equal("the number of charts", len(result.Images), 2)
	for _, chart := range result.Images {
		r.check(coreError(png.Decode(bytes.NewReader(chart))))
	}
}

func TestCoreCodeIsStoppedAndRestarted(t *testing.T) {
	r := onCoreWithPython(t, containerd.Config{})
	box := r.newBox(backend.Spec{Image: coreInterpreter, Network: coreOffline, Memory: 160 << 20})
	result, err := r.RunCode(r.ctx, box, backend.Code{Source: "x = 1\nwhile True: pass", Timeout: limit(500 * time.Millisecond)})
	r.check(err)
	r.equal("a timeout", fmt.Sprint(result.Outcome, " ", result.Restarted), "timed_out false")
	interrupted := make(chan error)
	go func() {
		_, err := r.RunCommand(r.ctx, box, coreScript("until [ -e sleeping ]; do sleep 0.2; done"), nil)
		interrupted <- errors.Join(err, r.Interrupt(r.ctx, box))
	}()
	r.equal("the error", r.cell(box, "import time; x += 1; open('sleeping', 'w'); time.sleep(100000)", backend.Interrupted).Error.Name, "KeyboardInterrupt")
	r.check(<-interrupted)
	r.check(r.Interrupt(r.ctx, box)) // With no code running, this does nothing.
	r.equal("the variable", r.cell(box, "time.sleep(0.5); x", backend.Completed).Value, "2")

	const deaf = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); x = 3\nwhile not os.path.exists('go'): time.sleep(0.2)"
	result, err = r.RunCode(r.ctx, box, backend.Code{Source: "import os; " + deaf, Timeout: time.Second})
	r.check(errors.Join(err, coreError(r.WriteFile(r.ctx, box, "go", strings.NewReader("")))))
	r.equal("code that is slow to stop", fmt.Sprint(result.Outcome, " ", r.cell(box, "x", backend.Completed).Value), "timed_out 3")

	result = r.cell(box, "b'x' * (170 << 20)", backend.Failed)
	r.equal("running out of memory", fmt.Sprint(result.Error.Name, " ", result.Restarted), "KernelDied true")
	result = r.cell(box, "'x' in dir()", backend.Completed)
	r.equal("the new kernel", fmt.Sprint(result.Value, " ", result.Restarted), "False false")
}

func TestCoreTemplateKeepsItsKernel(t *testing.T) {
	r := onCoreWithPython(t, containerd.Config{})
	original := r.newBox(backend.Spec{Image: coreInterpreter})
	r.cell(original, "import os, random; x = 'saved'; random.seed(1)", backend.Completed)
	template := r.saveTemplate(original.ID)
	const look = "print(x, os.getenv('TOKEN', 'none')[:19], random.random() == random.Random(1).random())"
	r.equal("the original", r.cell(original, look, backend.Completed).Stdout, "saved none True\n")
	r.check(r.Delete(r.ctx, original))
	r.refused("more memory than the template's", coreError(r.Create(r.ctx, backend.Spec{Owner: "alice", Template: template, Memory: 16 << 30})), backend.ErrInvalid)

	began := time.Now()
	clone := r.newBox(backend.Spec{Template: template, IdleSuspend: limit(time.Second), Network: backend.Network{
		Secrets: []backend.Secret{{Domain: "api.test", Name: "TOKEN", Value: "real"}},
	}})
	created := time.Since(began)
	r.equal("the clone", r.cell(clone, look, backend.Completed).Stdout, "saved agentvm_placeholder False\n")
	r.Logf("created in %s, with its first result after %s", created, time.Since(began))
	r.within(15*time.Second, "it idles with its kernel", func() bool { return r.statusOf(clone) == backend.Suspended })
	r.equal("a fork's variable", r.cell(r.forkBox(clone), "x", backend.Completed).Value, "'saved'")
}
