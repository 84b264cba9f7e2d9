//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/backend/containerd"
	"github.com/agentvm/agentvm/test/e2e/world"
)

// coreRig calls the containerd backend directly, without a server.
type coreRig struct {
	*rig
	backend.Service
}

func onCore(t *testing.T, c containerd.Config) coreRig {
	r := onAgentvm(t)
	var err error
	c.Program, err = exec.LookPath("agentvm")
	r.check(err)
	c.Resolvers = []string{world.Resolver}
	service, err := containerd.Open(r.ctx, c)
	r.check(err)
	r.Cleanup(func() {
		all, err := service.List(context.Background(), backend.AnyOwner)
		for _, s := range all {
			err = errors.Join(err, service.Delete(context.Background(), backend.Ref{Owner: s.Owner, ID: s.ID}))
		}
		r.check(errors.Join(err, service.Close()))
	})
	return coreRig{r, service}
}

// newBox creates a sandbox for alice, from busybox unless the spec names another source.
func (r coreRig) newBox(spec backend.Spec) backend.Ref {
	r.Helper()
	if spec.Owner = "alice"; spec.Image == "" && spec.Template == "" {
		spec.Image = busybox
	}
	s, err := r.Create(r.ctx, spec)
	r.check(err)
	r.equal("a new sandbox's status", s.Status, backend.Running)
	return backend.Ref{Owner: s.Owner, ID: s.ID}
}

func (r coreRig) forkBox(parent backend.Ref) backend.Ref {
	r.Helper()
	s, err := r.Fork(r.ctx, parent, "")
	r.check(err)
	r.equal("a fork's parent", s.Parent, parent.ID)
	return backend.Ref{Owner: s.Owner, ID: s.ID}
}

func coreScript(script string) backend.Command {
	return backend.Command{Argv: []string{"sh", "-ec", script}}
}

func (r coreRig) shell(ref backend.Ref, script string) string {
	r.Helper()
	result, err := r.RunCommand(r.ctx, ref, coreScript(script), nil)
	r.check(err)
	if result.ExitCode != 0 {
		r.Fatalf("%s: status %d: %s%s", script, result.ExitCode, result.Stdout, result.Stderr)
	}
	return strings.TrimSpace(string(result.Stdout))
}

func (r coreRig) statusOf(ref backend.Ref) backend.Status {
	r.Helper()
	s, err := r.Get(r.ctx, ref)
	r.check(err)
	return s.Status
}

func (r coreRig) refused(what string, err, want error) {
	r.Helper()
	if !errors.Is(err, want) {
		r.Errorf("%s: the error is %v, want %v", what, err, want)
	}
}

func coreError[T any](_ T, err error) error { return err }

func coreFiles(files []backend.File) string {
	var each []string
	for _, f := range files {
		each = append(each, fmt.Sprint(strings.TrimPrefix(f.Path, backend.DataDir+"/"), " ", f.Source))
	}
	return lines(each...)
}

var coreOffline = backend.Network{Disabled: true}

func TestCoreFiles(t *testing.T) {
	r := onCore(t, containerd.Config{})
	box := r.newBox(backend.Spec{Network: coreOffline})
	content := make([]byte, scaled(3<<20))
	rand.Read(content)
	written, err := r.WriteFile(r.ctx, box, "in/data.bin", bytes.NewReader(content))
	r.check(err)
	path, err := backend.FilePath(written.ID)
	r.check(err)
	file, reader, err := r.ReadFile(r.ctx, box, path)
	r.check(err)
	got, err := io.ReadAll(reader)
	r.check(errors.Join(err, reader.Close()))
	r.equal("the file", fmt.Sprint(file.ID, file.Size, bytes.Equal(got, content)), fmt.Sprint(written.ID, int64(len(content)), true))

	_, reader, err = r.ReadFile(r.ctx, box, path)
	r.check(errors.Join(err, reader.Close())) // The download is closed unread.
	r.refused("a failed upload", coreError(r.WriteFile(r.ctx, box, path, io.MultiReader(strings.NewReader("half"), iotest.ErrReader(io.ErrClosedPipe)))), io.ErrClosedPipe)
	r.equal("what the sandbox has", r.shell(box, "ls -A; wc -c <in/data.bin; echo made >out; ln -s /etc etc"), fmt.Sprint("in\n", len(content)))
	files, _, err := r.ListFiles(r.ctx, box, "")
	r.check(err)
	r.equal("the files", coreFiles(files), "in/data.bin user\nout assistant")

	r.refused("a path through a link", coreError(r.StatFile(r.ctx, box, "etc/passwd")), backend.ErrInvalid)
	r.refused("a path outside", coreError(r.StatFile(r.ctx, box, "../../etc/passwd")), backend.ErrInvalid)
	r.refused("a large write to a directory", coreError(r.WriteFile(r.ctx, box, "in", bytes.NewReader(content))), backend.ErrInvalid)
	r.refused("another owner", coreError(r.StatFile(r.ctx, backend.Ref{Owner: "bob", ID: box.ID}, path)), backend.ErrNotFound)
	r.check(r.DeleteFile(r.ctx, box, path))
	r.refused("a deleted file", coreError(r.StatFile(r.ctx, box, path)), backend.ErrNotFound)
	r.refused("code in busybox", coreError(r.RunCode(r.ctx, box, backend.Code{Source: "1"})), backend.ErrNoKernel)
}

func TestCoreCommandsLeaveNoProcess(t *testing.T) {
	r := onCore(t, containerd.Config{MaxOutput: 1000})
	box := r.newBox(backend.Spec{Network: coreOffline})
	result, err := r.RunCommand(r.ctx, box, backend.Command{
		Argv: []string{"sh", "-c", "cat; echo $A $PWD; seq 2000 >&2; exit 3"}, Stdin: []byte("in "), Env: map[string]string{"A": "a"}, Dir: "/tmp",
	}, nil)
	r.check(err)
	r.equal("the result", fmt.Sprintf("%s %d %s %d %t", result.Outcome, result.ExitCode, result.Stdout, len(result.Stderr), result.Truncated), "completed 3 in a /tmp\n 1000 true")
	r.refused("a missing program", coreError(r.RunCommand(r.ctx, box, backend.Command{Argv: []string{"nonesuch"}}, nil)), backend.ErrInvalid)

	escaping := coreScript("(setsid sleep 100000 &); echo started; sleep 100000")
	r.refused("a stream that fails", coreError(r.RunCommand(r.ctx, box, escaping, func(backend.Chunk) error { return io.ErrClosedPipe })), io.ErrClosedPipe)
	background, err := r.StartCommand(r.ctx, box, escaping)
	r.check(err)
	escaping.Timeout = limit(250 * time.Millisecond)
	result, err = r.RunCommand(r.ctx, box, escaping, nil)
	r.check(err)
	r.equal("a timeout's result", fmt.Sprintf("%s %s", result.Outcome, result.Stdout), "timed_out started\n")
	r.equal("the background's sleepers", r.shell(box, "pidof sleep | wc -w"), "2")
	result, err = r.KillCommand(r.ctx, box, background.ID)
	r.check(err)
	r.equal("a kill's result", fmt.Sprintf("%s %d %s", result.Outcome, result.ExitCode, result.Stdout), "killed 137 started\n")
	r.equal("the sleepers", r.shell(box, "pidof sleep | wc -w"), "0")
}

func TestCoreTerminalAndPort(t *testing.T) {
	r := onCore(t, containerd.Config{})
	box := r.newBox(backend.Spec{})
	terminal, err := r.OpenTerminal(r.ctx, box, backend.TerminalSpec{Rows: 30, Columns: 100, Argv: []string{"sh", "-c", "stty size; read x; stty size; pwd; exit 7"}})
	r.check(err)
	first := make([]byte, len("30 100"))
	r.check(coreError(io.ReadFull(terminal, first)))
	r.check(terminal.Resize(40, 120))
	r.check(coreError(io.WriteString(terminal, "\n")))
	rest, err := io.ReadAll(terminal)
	r.check(errors.Join(err, terminal.Close()))
	r.contains("the screen", string(first)+string(rest), "30 100", "40 120", backend.DataDir)
	r.equal("the terminal's status", terminal.ExitCode(), 7)

	r.refused("a closed port", coreError(r.DialPort(r.ctx, box, 8000)), backend.ErrUnreachable)
	r.shell(box, "echo served >index.html; httpd -p 127.0.0.1:8000")
	conn, err := r.DialPort(r.ctx, box, 8000)
	r.check(err)
	r.check(coreError(io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")))
	answer, err := io.ReadAll(conn)
	r.check(errors.Join(err, conn.Close()))
	r.contains("the answer", string(answer), "200 OK", "served")
}
