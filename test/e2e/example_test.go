//go:build e2e

package e2e

import (
	"bufio"
	"fmt"
	"io"
	"math"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/test/e2e/world"
)

func TestExampleInterpreter(t *testing.T) {
	e := newExampleRig(t, "interpreter")
	saved := e.picture("chart.png")
	e.equal("the answers", e.run("interpreter"), "East earned most: 2184.50 EUR\nIts best month: 'February'")

	// Each product's share of the bars is its share of the revenue. These are Matplotlib's first three colours.
	chart := saved()
	grinders, kettles, mugs := pixelsOf(chart, 0x1f77b4), pixelsOf(chart, 0xff7f0e), pixelsOf(chart, 0x2ca02c)
	if share := float64(grinders) / float64(grinders+kettles+mugs); kettles == 0 || mugs == 0 || math.Abs(share-2736.0/5456) > 0.03 {
		t.Errorf("the bars have %d, %d and %d pixels, but should be as 2736, 1360 and 1360", grinders, kettles, mugs)
	}
	e.equal("what reached the network", e.world.Arrivals(), "")
}

func TestExampleWorker(t *testing.T) {
	e := newExampleRig(t, "interpreter")
	worker := e.example("worker")
	worker.Stderr = os.Stderr
	turns, err := worker.StdinPipe()
	e.check(err)
	stdout, err := worker.StdoutPipe()
	e.check(err)
	e.check(worker.Start())
	defer func() { _, _ = turns.Close(), worker.Wait() }()
	answers := bufio.NewReader(stdout)

	for i, turn := range []string{"to be or", "not to be", "to sleep or"} {
		_, err := fmt.Fprintln(turns, turn)
		e.check(err)
		answer, err := answers.ReadString('\n')
		e.check(err)
		e.equal("the answer", answer, fmt.Sprintf("%d words so far; the sandbox is suspended\n", 3*(i+1)))
		e.equal("the process of the VM between turns", e.onlySandbox().VMMPID, 0)
	}
	e.check(turns.Close())
	report, err := io.ReadAll(answers)
	e.check(err)
	e.equal("the report", string(report), `The report: {"to": 3, "be": 2, "or": 2}`+"\n")
	e.check(worker.Wait())
}

func TestExampleBrowser(t *testing.T) {
	e := newExampleRig(t, "browser")
	e.world.Point("other.test", world.Bad)
	e.world.Mux.HandleFunc("site.test/{$}", func(out http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprint(out, `<!doctype html><body style="font-family: sans-serif; margin: 40px"><h1>An allowed site</h1>
			<p>A script draws the box below.</p><canvas id="box" width="400" height="100"></canvas>
			<script>const pen = box.getContext("2d"); pen.fillStyle = "#1a7f5a"; pen.fillRect(0, 0, 400, 100)</script>
			<script src="wait.js"></script>`)
	})
	// The page cannot finish loading until this request is answered, so its renderer is still running.
	renderers := make(chan string, 1)
	e.world.Mux.HandleFunc("site.test/wait.js", func(http.ResponseWriter, *http.Request) {
		renderers <- e.ctrExec(e.onlySandbox().ID, `for p in $(grep -l 'type=[r]enderer' /proc/[0-9]*/cmdline); do cat ${p%/*}/status; done`)
	})
	saved := e.picture("screenshot.png")
	e.contains("the output", e.run("browser", "http://site.test/", "http://other.test/"), "http://other.test/: ERR_NAME_NOT_RESOLVED")
	e.equal("the pixels of the box", pixelsOf(saved(), 0x1a7f5a), 400*100)

	if len(renderers) == 0 {
		t.Fatal("the page's script was not fetched")
	}
	// Our containers have no seccomp filter and a single PID namespace, so these come from Chromium's internal sandbox.
	status := <-renderers
	e.contains("the renderer's status", status, "Uid:\t1000\t", "Seccomp:\t2")
	e.equal("whether it has a PID namespace of its own", regexp.MustCompile(`NSpid:\t\d+\t\d+`).MatchString(status), true)

	arrivals := e.world.Arrivals()
	e.contains("what arrived", arrivals, "GET http://site.test/")
	e.equal("whether the other site was looked up or reached", strings.Contains(arrivals, "other.test") || strings.Contains(arrivals, world.Bad), false)
}

func TestExampleTofu(t *testing.T) {
	e := newExampleRig(t, "tofu")
	store := &world.AWS{KeyID: "AKIAREALKEYID0000007", Secret: "real/7Hq2+secret/key"}
	e.undo("rm", e.setSecret("aws", fmt.Sprintf("[default]\naws_access_key_id = %s\naws_secret_access_key = %s\n", store.KeyID, store.Secret)))
	watched, checkMemory := e.watch(store, func(request *http.Request) bool { return request.Method == http.MethodPut })
	e.world.Mux.Handle("aws.test/", watched)

	output := e.run("tofu", "site", "--endpoint", "https://aws.test")
	e.contains("the output", output, "Apply complete! Resources: 1 added")
	// The store accepts only requests that are signed with the real key.
	e.equal("the page", string(store.Object("/site/index.html")), "<h1>Applied from a sandbox</h1>")
	e.contains("the state", string(store.Object("/site/example.tfstate")), `"aws_s3_object"`)
	dummy, _, _ := strings.Cut(strings.TrimPrefix(output, "The sandbox's key: "), "\n")
	checkMemory("Credential="+dummy, store.KeyID, store.Secret)
}
