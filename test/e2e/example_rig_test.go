//go:build e2e

package e2e

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"image"
	"image/color"
	"image/png"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/test/e2e/world"
)

var (
	examplesDir = beside("../../examples")
	// The examples run in this directory, and save their pictures there.
	examplesOutput = beside("../examples")
)

// exampleRig runs the programs in examples/ against `agentvm serve` and the mocks.
type exampleRig struct {
	*rig
	world *world.World
	env   []string
}

func needBaseImage(t *testing.T, name string) string {
	ref := "agentvm.test/" + name + ":latest"
	if _, err := client.GetImage(t.Context(), ref); err != nil {
		t.Skipf("this needs `test/with-env --image %s`, as in `make examples`: %v", name, err)
	}
	return ref
}

func newExampleRig(t *testing.T, image string) *exampleRig {
	needBaseImage(t, image)
	r := onAgentvm(t)
	var cancel context.CancelFunc
	r.ctx, cancel = context.WithTimeout(context.Background(), limit(4*time.Minute))
	t.Cleanup(cancel)
	e := &exampleRig{rig: r, world: r.startWorld()}

	cloud := strings.ReplaceAll(read(examplesDir+"/cloud.yaml"), "*.amazonaws.com", "aws.test")
	r.undo("rm", r.write("/etc/agentvm/policies/cloud.yaml", cloud))
	widest := r.policy(fmt.Sprintf("allow: [public]\ntrust: [%s]", r.write(r.TempDir()+"/ca.pem", string(e.world.CA))))
	settings := r.write(r.TempDir()+"/api.toml", fmt.Sprintf("widest_policy = %q\n%s\n[defaults]\ntimeout = '1h'\n[node]\nresolvers = [%q]\n",
		widest, read(examplesDir+"/api.toml"), world.Resolver))
	token := r.must("agentvm", "token", "create", newID())
	e.env = append(os.Environ(), "OPENAI_API_KEY="+token, "OPENAI_BASE_URL="+e.serve(settings), "PYTHONDONTWRITEBYTECODE=1")
	r.check(os.MkdirAll(examplesOutput, 0o755))
	return e
}

// serve starts a server with the given settings, and returns its URL.
func (e *exampleRig) serve(settings string) string {
	var log strings.Builder
	server := exec.Command("agentvm", "serve", "--settings", settings, "--listen", "127.0.0.1:0")
	server.Stderr, server.WaitDelay = &log, limit(time.Second)
	stdout, err := server.StdoutPipe()
	e.check(err)
	e.check(server.Start())
	e.Cleanup(func() {
		_ = server.Process.Signal(syscall.SIGTERM)
		if err := server.Wait(); err != nil || e.Failed() {
			e.Errorf("the server ended with %v, and logged:\n%s", err, &log)
		}
	})
	url, err := bufio.NewReader(stdout).ReadString('\n')
	e.check(err)
	return strings.TrimSpace(url)
}

func (e *exampleRig) example(name string, args ...string) *exec.Cmd {
	cmd := e.command(append([]string{"examples-python", examplesDir + "/" + name + ".py"}, args...)...)
	cmd.Env, cmd.Dir = e.env, examplesOutput
	// An interrupted example still deletes its sandbox.
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(os.Interrupt) }, limit(10*time.Second)
	return cmd
}

func (e *exampleRig) run(name string, args ...string) string {
	e.Helper()
	output := e.succeeded(name, e.finish(e.example(name, args...)))
	e.Log(output)
	return output
}

func (e *exampleRig) onlySandbox() inventory.Record {
	e.Helper()
	records := listing[inventory.Record](e.rig, "ls")
	if len(records) != 1 {
		e.Fatalf("want one sandbox, got %v", records)
	}
	return records[0]
}

// watch wraps a mock. At the first request that picked accepts, it reads the sandbox's memory, while the program that uses the
// secrets waits for its response. The returned function checks that memory.
func (e *exampleRig) watch(mock http.Handler, picked func(*http.Request) bool) (http.Handler, func(placeholder string, secrets ...string)) {
	var mu sync.Mutex
	var memory []byte
	handler := http.HandlerFunc(func(out http.ResponseWriter, request *http.Request) {
		func() {
			mu.Lock()
			defer mu.Unlock()
			if memory == nil && picked(request) {
				memory = e.residentMemory(e.onlySandbox().VMMPID)
			}
		}()
		mock.ServeHTTP(out, request)
	})
	return handler, func(placeholder string, secrets ...string) {
		e.Helper()
		mu.Lock()
		defer mu.Unlock()
		e.equal("whether the guest's memory had "+placeholder, bytes.Contains(memory, []byte(placeholder)), true)
		for _, secret := range secrets {
			e.equal("whether the guest's memory had "+secret, bytes.Contains(memory, []byte(secret)), false)
		}
	}
}

// picture returns a function that reads the image that an example saves under name. It never reads an earlier run's image.
func (e *exampleRig) picture(name string) func() image.Image {
	path := examplesOutput + "/" + name
	e.check(os.RemoveAll(path))
	return func() image.Image {
		e.Helper()
		picture, err := png.Decode(strings.NewReader(read(path)))
		e.check(err)
		return picture
	}
}

// pixelsOf counts the pixels of one colour, given as 0xRRGGBB.
func pixelsOf(picture image.Image, rgb uint32) (count int) {
	want := color.RGBA{R: uint8(rgb >> 16), G: uint8(rgb >> 8), B: uint8(rgb), A: 255}
	for y := range picture.Bounds().Dy() {
		for x := range picture.Bounds().Dx() {
			if color.RGBAModel.Convert(picture.At(x, y)) == want {
				count++
			}
		}
	}
	return count
}
