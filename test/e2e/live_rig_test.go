//go:build e2e

package e2e

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
)

// user is a process of test/e2e/fileprobe that works in a shared folder.
type user struct {
	r       *rig
	name    string
	input   io.Writer
	answers chan string
}

// folder is a directory that the host and some containers share.
type folder struct {
	*rig
	dir string
}

func (r *rig) folder() folder { return folder{r, r.TempDir()} }

// mounted starts a container that mounts the folder as its working directory.
func (f folder) mounted(options ...oci.SpecOpts) *task {
	f.Helper()
	return f.start(append(options, bind(f.dir, "/w"), bind(beside("fileprobe"), "/fileprobe", "ro"), oci.WithProcessCwd("/w"))...)
}

// newUser returns a user, and the streams of its process.
func (r *rig) newUser(name string) (u *user, stdin, stdout *os.File) {
	stdin, input, err := os.Pipe()
	r.check(err)
	output, stdout, err := os.Pipe()
	r.check(err)
	u = &user{r, name, input, make(chan string, 16)}
	go func() {
		defer close(u.answers)
		for lines := bufio.NewScanner(output); lines.Scan(); {
			u.answers <- lines.Text()
		}
	}()
	r.Cleanup(func() {
		for _, file := range []*os.File{input, stdin, stdout, output} {
			_ = file.Close()
		}
	})
	return u, stdin, stdout
}

// userOf starts a command that execs fileprobe, and returns it as a user.
func (r *rig) userOf(name string, cmd *exec.Cmd) *user {
	r.Helper()
	u, stdin, stdout := r.newUser(name)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, stdout
	r.check(cmd.Start())
	r.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	return u
}

func (f folder) onHost() *user {
	f.Helper()
	cmd := f.command(beside("fileprobe"))
	cmd.Dir = f.dir
	return f.userOf("the host", cmd)
}

func (t *task) user() *user {
	t.r.Helper()
	u, stdin, stdout := t.r.newUser(t.ID())
	t.r.check(t.add(cio.NewCreator(cio.WithStreams(stdin, stdout, stdout)), false, "/fileprobe").Start(t.r.ctx))
	return u
}

// begin sends a command, and does not wait for its answer.
func (u *user) begin(command ...any) {
	u.r.Helper()
	_, err := fmt.Fprintln(u.input, command...)
	u.r.check(err)
}

func (u *user) answer() string {
	u.r.Helper()
	select {
	case answer := <-u.answers:
		return answer
	case <-u.r.ctx.Done():
		u.r.Fatalf("%s gives no answer", u.name)
		return ""
	}
}

func (u *user) ask(command ...any) string {
	u.r.Helper()
	u.begin(command...)
	return u.answer()
}

// does runs commands that are separated by semicolons. Each must answer "ok", or what follows its arrow.
func (u *user) does(commands string) {
	u.r.Helper()
	for step := range strings.SplitSeq(commands, "; ") {
		command, want, given := strings.Cut(step, " -> ")
		if !given {
			want = "ok"
		}
		if got := u.ask(command); got != want {
			u.r.Fatalf("%s: %s gives %s, want %s", u.name, command, got, want)
		}
	}
}

// together runs each user's command at the same time.
func together(users []*user, command func(i int) string) {
	for i, u := range users {
		u.begin(command(i))
	}
	for i, u := range users {
		u.r.Helper()
		u.r.equal(fmt.Sprint("the answer of ", u.name, " to ", command(i)), u.answer(), "ok")
	}
}
