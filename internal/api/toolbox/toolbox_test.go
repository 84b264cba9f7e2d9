package toolbox

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// The test program is its own toolbox.
func TestMain(m *testing.M) {
	if os.Args[0] == processName {
		os.Exit(Main(os.Args[1:]))
	}
	m.Run()
}

type rig struct {
	*testing.T
	data, state string
}

func newRig(t *testing.T) rig {
	// These names are short enough for a socket's address.
	dir, err := os.MkdirTemp("", "toolbox")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	r := rig{t, dir + "/data", dir + "/state"}
	r.check(errors.Join(os.Chmod(dir, 0o755), os.Mkdir(r.data, 0o755)))
	return r
}

func (r rig) check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r rig) equal(what string, got, want any) {
	r.Helper()
	if got != want {
		r.Errorf("%s is %#v, want %#v", what, got, want)
	}
}

func (r rig) eventually(what string, met func() bool) {
	r.Helper()
	for end := time.Now().Add(time.Minute); !met(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(end) {
			r.Fatal("not within a minute:", what)
		}
	}
}

// running is a toolbox that has its request.
type running struct {
	*exec.Cmd
	in  io.WriteCloser
	out io.Reader
}

func (r rig) begin(request Request) (s running) {
	r.Helper()
	if request.Version == 0 {
		request.Version = Version
	}
	request.DataDir, request.StateDir, request.MaxOutput, request.MaxFiles = r.data, r.state, 100, 3
	s.Cmd = &exec.Cmd{Path: self, Args: []string{processName, Serve}}
	var inErr, outErr error
	s.in, inErr = s.StdinPipe()
	s.out, outErr = s.StdoutPipe()
	r.check(errors.Join(inErr, outErr, s.Start(), WriteMessage(s.in, request)))
	r.Cleanup(func() { _, _ = s.Process.Kill(), s.Wait() })
	return s
}

func (r rig) reply(s running) (reply Reply) {
	r.Helper()
	r.check(readMessage(s.out, &reply))
	return reply
}

func (r rig) ask(request Request) Reply {
	r.Helper()
	return r.reply(r.begin(request))
}

func (r rig) refuses(request Request, kind string) {
	r.Helper()
	if f := r.ask(request).Failure; f == nil || f.Kind != kind {
		r.Errorf("%s %s%s: the failure is %+v, want the kind %q", request.Op, request.Path, request.Argv, f, kind)
	}
}

func shell(op Op, script string) Request {
	return Request{Op: op, ID: "cmd_1", Argv: []string{"sh", "-ec", script}}
}

func about(op Op, path string) Request { return Request{Op: op, Path: []byte(path)} }

func (r rig) sh(script string) string {
	r.Helper()
	reply := r.ask(shell(OpRun, script))
	if reply.Failure != nil || reply.ExitCode != 0 {
		r.Fatalf("%s: %v %s", script, reply.Failure, reply.Stderr)
	}
	return strings.TrimSpace(string(reply.Stdout))
}

func (r rig) upload(path, content string) Reply {
	r.Helper()
	s := r.begin(about(OpWrite, path))
	r.check(errors.Join(WriteFrame(s.in, Data, []byte(content)), WriteFrame(s.in, Data, nil)))
	return r.reply(s)
}

func (r rig) listing(dir string) string {
	r.Helper()
	reply := r.ask(about(OpList, dir))
	var each []string
	for _, f := range reply.Files {
		each = append(each, fmt.Sprintf("%s:%d:%t", f.Path, f.Size, f.Uploaded))
	}
	if slices.Sort(each); reply.Truncated {
		each = append(each, "...")
	}
	return strings.Join(each, " ")
}

func TestAFileIsTheUsersUntilItChanges(t *testing.T) {
	r := newRig(t)
	r.upload("a/b\xff", "first")
	r.upload("c", "second")
	r.equal("the files", r.listing("."), "a/b\xff:5:true c:6:true")
	r.sh("chmod 755 c; cp -a c copy; echo >>$(ls a/b*); mkdir .git; touch .git/x; ln -s c link")
	r.equal("the files", r.listing("."), "a/b\xff:6:false c:6:true copy:6:false")
	r.upload("c", "third")
	r.equal("the mode of a replaced file", r.sh("stat -c %a c; touch z"), "755")
	r.equal("too many files", r.listing("."), "c:5:true copy:6:false z:0:false ...")
	r.equal("a hidden directory, by name", r.listing(".git"), ".git/x:0:false")

	s := r.begin(about(OpRead, "link"))
	r.equal("the size", r.reply(s).Files[0].Size, int64(5))
	content, err := io.ReadAll(s.out)
	r.check(err)
	r.equal("the content", string(content), "third")
}

func TestFilesStayInTheDataDirectory(t *testing.T) {
	r := newRig(t)
	r.sh("echo secret >../outside; ln -s .. up; ln -s $PWD/../outside absolute; mkfifo fifo; mkdir dir; touch file")
	for _, op := range []Op{OpRead, OpStat, OpDelete} {
		for path, kind := range map[string]string{
			"up/outside": Invalid, "absolute": Invalid, "../outside": Invalid, "fifo": NotFound, "dir": NotFound, "file/x": NotFound, "none": NotFound,
		} {
			r.refuses(about(op, path), kind)
		}
	}
	r.refuses(about(OpList, "up"), Invalid)
	r.refuses(about(OpList, "file"), Invalid)
	r.refuses(about(OpWrite, "dir"), Invalid)
	for _, path := range []string{"up/outside", "file/x", strings.Repeat("n", 300)} {
		r.equal("the failure of a write to "+path, r.upload(path, "x").Failure.Kind, Invalid)
	}
	r.equal("what there is", r.sh("cat ../outside; echo $(ls -A)"), "secret\nabsolute dir fifo file up")
}

func TestAnUploadThatIsCutShortLeavesTheOldFile(t *testing.T) {
	r := newRig(t)
	r.upload("file", "old")
	for _, cut := range []func(running) error{
		func(s running) error { return s.in.Close() },
		func(s running) error { return s.Process.Signal(syscall.SIGTERM) },
	} {
		s := r.begin(about(OpWrite, "file"))
		r.check(WriteFrame(s.in, Data, []byte("new")))
		r.eventually("the part is there", func() bool { parts, _ := filepath.Glob(r.data + "/" + partPrefix + "*"); return len(parts) == 1 })
		r.equal("the files meanwhile", r.listing("."), "file:3:true")
		r.check(cut(s))
		_ = s.Wait()
		r.equal("what there is", r.sh("ls -A; cat file"), "file\nold")
	}
}

func TestCommand(t *testing.T) {
	r := newRig(t)
	r.sh("mkdir bin; printf '#!/bin/sh\n/bin/cat; echo $PWD $1; printf %%0200d 7 >/dev/stderr; kill -9 $$' >bin/tool; chmod +x bin/tool; touch bin/plain")
	reply := r.ask(Request{Op: OpRun, Argv: []string{"tool", "x"}, Dir: "bin", Env: map[string]string{"PATH": r.data + "/bin"}, Stdin: []byte("in ")})
	r.equal("the result", fmt.Sprintf("%s %d %s %t", reply.Outcome, reply.ExitCode, reply.Stdout, reply.Truncated), "completed 137 in "+r.data+"/bin x\n true")
	r.equal("the end of its errors", string(reply.Stderr), fmt.Sprintf("%0100d", 7))
	for _, op := range []Op{OpRun, OpStart} {
		r.refuses(Request{Op: op, ID: "cmd_1", Argv: []string{"nonesuch"}}, Invalid)
		r.refuses(Request{Op: op, ID: "cmd_1", Argv: []string{"bin/plain"}}, Invalid)
		r.refuses(Request{Op: op, ID: "cmd_1", Argv: []string{"true"}, Dir: "none"}, Invalid)
	}
	r.refuses(Request{Op: OpGet, ID: "cmd_1"}, NotFound)
	r.refuses(Request{Op: OpStat, Version: Version + 1}, "")
	r.refuses(Request{Op: "future"}, "")
}

func TestStreamHasAllTheOutput(t *testing.T) {
	r := newRig(t)
	request := shell(OpRun, "head -c 1000000 /dev/zero; echo error >&2")
	request.Stream = true
	s, got := r.begin(request), map[byte]int{}
	for got[Message] == 0 {
		kind, content, err := ReadFrame(s.out, 1<<20)
		r.check(err)
		got[kind] += len(content)
	}
	r.equal("the sizes", fmt.Sprint(got[Data], got[Stderr]), "1000000 6")
}

// escaping leaves a process that has another parent and session, and ignores SIGTERM.
const escaping = `(setsid sh -c 'trap "" TERM; echo $$ >pid.new; mv pid.new pid; exec sleep 100' &); echo started; `

func (r rig) escapee() (pid int) {
	r.Helper()
	r.eventually("the process starts", func() bool {
		content, _ := os.ReadFile(r.data + "/pid")
		pid, _ = strconv.Atoi(strings.TrimSpace(string(content)))
		return pid != 0
	})
	r.check(os.Remove(r.data + "/pid"))
	return pid
}

func (r rig) endedAs(reply Reply, want string, escapee int) {
	r.Helper()
	r.equal("the result", fmt.Sprintf("%s %d %s", reply.Outcome, reply.ExitCode, reply.Stdout), want+" started\n")
	r.equal("a signal to what it started", syscall.Kill(escapee, 0), error(syscall.ESRCH))
}

func TestNoProcessOutlivesAKillOrTimeout(t *testing.T) {
	r := newRig(t)
	request := shell(OpRun, escaping+"sleep 100")
	s, pid := r.begin(request), r.escapee()
	r.check(s.Process.Signal(syscall.SIGTERM))
	r.endedAs(r.reply(s), "killed 137", pid)

	request.Timeout = 2 * time.Second
	s, pid = r.begin(request), r.escapee()
	r.endedAs(r.reply(s), "timed_out 137", pid)

	r.equal("a start's outcome", r.ask(shell(OpStart, escaping+"exit 4")).Outcome, Running)
	pid = r.escapee()
	r.eventually("the command exits", func() bool { return r.ask(shell(OpGet, "")).Outcome == Completed })
	r.endedAs(r.ask(shell(OpKill, "")), "completed 4", pid)
	r.eventually("the result is in its file", func() bool { content, _ := os.ReadFile(r.state + "/commands/cmd_1"); return len(content) > 0 })
	r.endedAs(r.ask(shell(OpGet, "")), "completed 4", pid)
}

func TestWhatACommandLeavesRunningCanStillWrite(t *testing.T) {
	r := newRig(t)
	s := r.begin(shell(OpRun, "mkfifo go; (cat go; head -c 200000 /dev/zero; touch done) & echo first"))
	r.equal("the output", string(r.reply(s).Stdout), "first\n")
	r.check(s.Wait())
	r.sh("echo >go")
	r.eventually("it finishes", func() bool { return r.ask(about(OpStat, "done")).Failure == nil })
}

func TestOldResultsAreForgotten(t *testing.T) {
	r := newRig(t)
	r.sh(fmt.Sprintf("mkdir ../state/commands; cd ../state/commands; touch -d 2000-01-01 oldest; touch $(seq %d)", maxFinished))
	r.ask(shell(OpStart, "true"))
	r.refuses(Request{Op: OpGet, ID: "oldest"}, NotFound)
	r.equal("the outcome of one that has lost its supervisor", r.ask(Request{Op: OpGet, ID: "1"}).Outcome, Killed)
}

func TestWorkIsDoneAsTheImagesUser(t *testing.T) {
	if os.Getuid() != 0 {
		t.Skip("only root can change its user")
	}
	r := newRig(t)
	request := about(OpWrite, "dir/file")
	request.User = "1234:5678"
	s := r.begin(request)
	r.check(WriteFrame(s.in, Data, nil))
	r.equal("the failure", r.reply(s).Failure, (*Failure)(nil))
	request = shell(OpRun, "echo $(id -u) $(id -G) $(stat -c %u:%g . dir dir/file) >/dev/stdout")
	request.User = "1234:5678"
	r.equal("the owners", string(r.ask(request).Stdout), "1234 5678 1234:5678 1234:5678 1234:5678\n")
	r.refuses(Request{Op: OpStat, User: "no-such-user"}, "")
}

func TestDialPassesBytesAndTheirEnd(t *testing.T) {
	r := newRig(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	r.check(err)
	defer listener.Close() //nolint:errcheck // Nothing is buffered.
	go func() {
		if conn, err := listener.Accept(); err == nil {
			all, _ := io.ReadAll(conn)
			_, _ = conn.Write(bytes.ToUpper(all))
			_ = conn.Close()
		}
	}()
	s := r.begin(Request{Op: OpDial, Port: listener.Addr().(*net.TCPAddr).Port})
	r.equal("the failure", r.reply(s).Failure, (*Failure)(nil))
	_, err = io.WriteString(s.in, "hello")
	r.check(errors.Join(err, s.in.Close()))
	answer, err := io.ReadAll(s.out)
	r.check(err)
	r.equal("the answer", string(answer), "HELLO")
}
