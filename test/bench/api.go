//go:build e2e

package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"syscall"
	"time"
)

const apiSocket = "/run/agentvm-bench.sock"

// timeAPI measures the time from creating an API sandbox from a template to its first pandas result, and compares it with a
// warm start of the same image under nerdctl. It needs `test/with-env --image interpreter`.
func timeAPI() (err error) {
	stop, err := startServer()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, stop()) }()
	if err := saveTemplate(); err != nil {
		return err
	}
	var plain, creates, results samples
	// The two measurements alternate, as in interleave. Round 0 only fills the caches.
	for round := range fewRounds() + 1 {
		began := time.Now()
		if _, err := output("nerdctl", "run", "--rm", "--runtime", runtime, interpreter, "python3", "-c", "pass"); err != nil {
			return err
		}
		took := time.Since(began)
		created, answered, err := firstResult(round)
		if err != nil {
			return err
		}
		if round > 0 {
			plain, creates, results = append(plain, took), append(creates, created), append(results, answered)
		}
	}
	clones.time("A warm `nerdctl run --rm … python3 -c pass`", plain)
	clones.time("Through the API and a template", results)
	clones.time("The create in that", creates)
	clones.add(row{Name: "API ÷ nerdctl", Value: results.over(plain), Goal: atMost(2)})
	return nil
}

func startServer() (stop func() error, err error) {
	const path = "/etc/agentvm/bench-api.toml"
	text := fmt.Sprintf("[images]\ninterpreter = %q\n[templates.pandas]\n[defaults]\ntimeout = '1h'\n", interpreter)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		return nil, err
	}
	var log bytes.Buffer
	server := exec.Command("agentvm", "serve", "--settings", path, "--listen", "unix:"+apiSocket)
	server.Stderr = &log
	stdout, err := server.StdoutPipe()
	if err == nil {
		err = server.Start()
	}
	if err != nil {
		return nil, err
	}
	if _, err := bufio.NewReader(stdout).ReadString('\n'); err != nil {
		return nil, fmt.Errorf("agentvm serve: %w: %s", errors.Join(err, server.Wait()), &log)
	}
	return func() error { return errors.Join(server.Process.Signal(syscall.SIGTERM), server.Wait()) }, nil
}

// saveTemplate saves a sandbox whose Python kernel has imported pandas, as the manual tells operators to do.
func saveTemplate() error {
	box, err := callAPI(http.MethodPost, "", map[string]string{"name": "source", "image": "interpreter"})
	if err != nil {
		return err
	}
	if _, err = runCode(box.ID, "import pandas"); err == nil {
		_, err = output("agentvm", "template", "save", "--force", box.ID, "pandas")
	}
	return errors.Join(err, deleteContainer(box.ID))
}

// firstResult returns the time until the sandbox is created, and the time until its code returns a result.
func firstResult(n int) (created, answered time.Duration, err error) {
	began := time.Now()
	box, err := callAPI(http.MethodPost, "", map[string]string{"name": "bench", "template": "pandas"})
	if err != nil {
		return 0, 0, err
	}
	created = time.Since(began)
	sum, err := runCode(box.ID, fmt.Sprintf("import pandas\nint(pandas.DataFrame({'a': [%d, 40, 2]}).a.sum())", n))
	answered = time.Since(began)
	if err == nil && sum != fmt.Sprint(n+42) {
		err = fmt.Errorf("pandas gave %q, want %d", sum, n+42)
	}
	return created, answered, errors.Join(err, deleteContainer(box.ID))
}

func runCode(id, code string) (result string, err error) {
	run, err := callAPI(http.MethodPost, "/"+id+"/code", map[string]string{"code": code})
	if err == nil && run.Status != "completed" {
		err = fmt.Errorf("%q is %s: %s", code, run.Status, run.Error)
	}
	return run.Result, err
}

func deleteContainer(id string) error {
	_, err := callAPI(http.MethodDelete, "/"+id, nil)
	return err
}

// apiAnswer holds the fields that the benchmark reads from a container or a code run.
type apiAnswer struct {
	ID, Status, Result string
	Error              json.RawMessage
}

var apiClient = http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "unix", apiSocket)
}}}

func callAPI(method, path string, fields map[string]string) (answer apiAnswer, err error) {
	var body io.Reader
	if fields != nil {
		encoded, _ := json.Marshal(fields) // Strings always encode.
		body = bytes.NewReader(encoded)
	}
	request, err := http.NewRequest(method, "http://localhost/v1/containers"+path, body)
	if err != nil {
		return answer, err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := apiClient.Do(request)
	if err != nil {
		return answer, err
	}
	defer func() { _ = response.Body.Close() }()
	err = json.NewDecoder(response.Body).Decode(&answer)
	if response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s %s: %s: %s", method, request.URL.Path, response.Status, answer.Error)
	}
	return answer, err
}
