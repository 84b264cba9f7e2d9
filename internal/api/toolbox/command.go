package toolbox

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// job is a command, and all that it starts. A steward has one at most, and is the subreaper of its processes, so none
// gets away by leaving its parent, group or session.
type job struct {
	outputs [2]*output
	// exited is closed when the command has, and gone when all its descendants have.
	exited, gone chan struct{}

	mu       sync.Mutex
	outcome  string
	exitCode int
	// verdict is the outcome that a kill has set aside for the exit.
	verdict string
}

// findProgram takes on the command's variables and directory, so that the search is the command's own.
func (c *call) findProgram() (string, error) {
	for name, value := range c.Env {
		if err := os.Setenv(name, value); err != nil {
			return "", fail(Invalid, "the variable %q: %v", name, err)
		}
	}
	dir := c.Dir
	if !filepath.IsAbs(dir) {
		dir = filepath.Join(c.DataDir, dir)
	}
	if err := errors.Join(os.Chdir(dir), os.Setenv("PWD", dir)); err != nil {
		return "", fail(Invalid, "%v", err)
	}
	if len(c.Argv) == 0 {
		return "", fail(Invalid, "the command is empty")
	}
	program, err := exec.LookPath(c.Argv[0])
	if err != nil && !errors.Is(err, exec.ErrDot) {
		return "", fail(Invalid, "%v", err)
	}
	return program, nil
}

// startJob sends the output to stream, if there is one, and otherwise keeps its end.
func (c *call) startJob(stream func(kind byte, data []byte)) (*job, error) {
	program, err := c.findProgram()
	if err != nil {
		return nil, err
	}
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return nil, err
	}
	var ours, theirs [3]*os.File
	for fd := range ours {
		if ours[fd], theirs[fd], err = os.Pipe(); err != nil {
			return nil, err
		}
		if fd == 0 {
			ours[fd], theirs[fd] = theirs[fd], ours[fd]
		}
		defer theirs[fd].Close() //nolint:errcheck // The command has its own.
		// A program may open /dev/stdout again.
		if err := c.account.own(theirs[fd]); err != nil {
			return nil, err
		}
	}
	process, err := os.StartProcess(program, c.Argv, &os.ProcAttr{
		Files: theirs[:], Sys: &syscall.SysProcAttr{Setsid: true, Credential: c.account.credential},
	})
	if err != nil {
		return nil, fail(Invalid, "%v", err)
	}
	go func() {
		_, _ = ours[0].Write(c.Stdin) // A command need not read all of its input.
		_ = ours[0].Close()
	}()
	j := &job{exited: make(chan struct{}), gone: make(chan struct{}), outcome: Running}
	for i, kind := range []byte{Data, Stderr} {
		j.outputs[i] = startOutput(ours[i+1], kind, c.MaxOutput, stream)
	}
	go j.reap(process.Pid)
	if c.Timeout > 0 {
		time.AfterFunc(c.Timeout, func() { j.kill(TimedOut) })
	}
	return j, nil
}

func (j *job) reap(command int) {
	defer close(j.gone)
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WALL, nil)
		if err == syscall.ECHILD {
			return
		}
		if pid != command {
			continue
		}
		j.mu.Lock()
		if j.outcome, j.exitCode = Completed, status.ExitStatus(); status.Signaled() {
			j.exitCode = 128 + int(status.Signal())
		}
		if j.verdict != "" {
			j.outcome = j.verdict
		}
		j.mu.Unlock()
		close(j.exited)
	}
}

// kill returns when no process is left. It sweeps again and again, since one may fork during a sweep.
func (j *job) kill(verdict string) {
	j.mu.Lock()
	if j.verdict == "" {
		j.verdict = verdict
	}
	j.mu.Unlock()
	for {
		children := childrenByParent()
		for doomed := children[os.Getpid()]; len(doomed) > 0; doomed = doomed[1:] {
			_ = syscall.Kill(doomed[0], syscall.SIGKILL) // It may have exited since.
			doomed = append(doomed, children[doomed[0]]...)
			delete(children, doomed[0])
		}
		select {
		case <-j.gone:
			return
		case <-time.After(20 * time.Millisecond):
		}
	}
}

func childrenByParent() map[int][]int {
	children := map[int][]int{}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		stat, _ := os.ReadFile("/proc/" + entry.Name() + "/stat") // It may have exited since.
		if fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:]); len(fields) > 1 {
			parent, _ := strconv.Atoi(string(fields[1]))
			children[parent] = append(children[parent], pid)
		}
	}
	return children
}

// state has all that the command wrote, once it says that the command has ended.
func (j *job) state() (r Reply) {
	j.mu.Lock()
	r.Outcome, r.ExitCode = j.outcome, j.exitCode
	j.mu.Unlock()
	if r.Outcome == TimedOut || r.Outcome == Killed {
		<-j.gone
	}
	for i, text := range []*[]byte{&r.Stdout, &r.Stderr} {
		var cut bool
		*text, cut = j.outputs[i].soFar()
		r.Truncated = r.Truncated || cut
	}
	return r
}

// run is a command in the foreground. What that leaves running when it exits by itself goes on, as in a shell.
func (c *call) run() (Reply, error) {
	var stream func(byte, []byte)
	var writing sync.Mutex
	if c.Stream {
		stream = func(kind byte, data []byte) {
			writing.Lock()
			defer writing.Unlock()
			_ = WriteFrame(os.Stdout, kind, data) // The host ends a command whose output it does not want.
		}
	}
	// A fork lets the command finish. With Ignore, the command would inherit that.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP)
	terminated := make(chan os.Signal, 1)
	signal.Notify(terminated, syscall.SIGTERM)
	j, err := c.startJob(stream)
	if err != nil {
		return Reply{}, err
	}
	select {
	case <-j.exited:
	case <-terminated:
		j.kill(Killed)
	}
	reply := j.state()
	return reply, errors.Join(j.outputs[0].leave(), j.outputs[1].leave())
}
