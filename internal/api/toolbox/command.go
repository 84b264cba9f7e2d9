package toolbox

import (
	"bytes"
	"cmp"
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

// job is a command and all its descendants. A toolbox process runs one job at most, and is its subreaper, so no process
// escapes by leaving its parent, process group or session.
type job struct {
	outputs [2]*output
	// exited is closed when the command has exited, and gone when all its descendants have too.
	exited, gone chan struct{}

	mu         sync.Mutex
	outcome    string // guarded by mu
	exitCode   int    // guarded by mu
	killReason string // guarded by mu; it becomes the outcome when the command exits
}

// findProgram applies the command's environment and directory first, so that the search uses the command's PATH.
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

// startJob sends the output to stream, if there is one, and otherwise keeps the last MaxOutput bytes.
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
		defer theirs[fd].Close() //nolint:errcheck // The command has a copy.
		// A program may open /dev/stdout again.
		if err := c.account.Own(theirs[fd]); err != nil {
			return nil, err
		}
	}
	process, err := os.StartProcess(program, c.Argv, &os.ProcAttr{
		Files: theirs[:], Sys: &syscall.SysProcAttr{Setsid: true, Credential: c.account.Credential},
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
		j.outcome, j.exitCode = cmp.Or(j.killReason, Completed), ExitCode(status)
		j.mu.Unlock()
		close(j.exited)
	}
}

// ExitCode returns what a shell reports for a status.
func ExitCode(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}

func (j *job) kill(reason string) {
	j.mu.Lock()
	j.killReason = cmp.Or(j.killReason, reason)
	j.mu.Unlock()
	KillDescendants(j.gone)
}

// KillDescendants kills the descendants of this process until gone is closed. It repeats, since they may fork meanwhile.
func KillDescendants(gone <-chan struct{}) {
	for {
		children := childrenByParent()
		for queue := children[os.Getpid()]; len(queue) > 0; queue = queue[1:] {
			_ = syscall.Kill(queue[0], syscall.SIGKILL) // It may have exited since.
			queue = append(queue, children[queue[0]]...)
			delete(children, queue[0])
		}
		select {
		case <-gone:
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

// state returns the job's outcome and output. If the outcome is not Running, the command's output is complete.
func (j *job) state() (r Reply) {
	j.mu.Lock()
	r.Outcome, r.ExitCode = j.outcome, j.exitCode
	j.mu.Unlock()
	if r.Outcome == TimedOut || r.Outcome == Killed {
		<-j.gone
	}
	for i, text := range []*[]byte{&r.Stdout, &r.Stderr} {
		var cut bool
		*text, cut = j.outputs[i].collect()
		r.Truncated = r.Truncated || cut
	}
	return r
}

// run runs a command in the foreground. As in a shell, its background processes keep running after a normal exit.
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
	// The SIGHUP after a fork must not end the command. Unlike signal.Ignore, Notify is not inherited.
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
	return reply, errors.Join(j.outputs[0].detach(), j.outputs[1].detach())
}
