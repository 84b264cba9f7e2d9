package containerd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/toolbox"
	"github.com/agentvm/agentvm/internal/sys/filelock"
)

// maxExecs bounds the execs that one sandbox's callers can make its shim hold.
const maxExecs = 128

// execution is one exec of the toolbox. Reads and writes go to its standard output and input, through FIFOs in its directory. The
// runtime keeps an exec whose client has died, so a lock file beside the directory tells Expire that the client is alive.
type execution struct {
	s   *service
	ctx context.Context
	box *box
	id  string

	stdin, stdout *os.File
	// finished means that the process will exit by itself. Otherwise end sends it signal.
	finished atomic.Bool
	signal   syscall.Signal
	// end stops the process and releases its resources. It is idempotent, and is also called when ctx ends.
	end func()
}

func (s *service) execDir(sandbox, id string) string { return filepath.Join(s.dirOf(sandbox), id) }

func (e *execution) Read(p []byte) (int, error)  { return e.stdout.Read(p) }
func (e *execution) Write(p []byte) (int, error) { return e.stdin.Write(p) }

func (e *execution) Close() error {
	e.end()
	return nil
}

// startToolbox starts a toolbox process that waits for one request.
func (s *service) startToolbox(ctx context.Context, ref backend.Ref, foreground bool) (*execution, error) {
	return withVM(ctx, s, ref, func(b *box) (*execution, error) {
		return s.startExec(ctx, b, toolbox.Process(b.env, toolbox.First, toolbox.Serve), foreground)
	})
}

// reserveExec makes an exec's directory and takes its lock, if the sandbox has room for one more.
func (s *service) reserveExec(sandbox, id string) (unlock func(), err error) {
	unlockAll, err := filelock.Existing(s.dirOf(sandbox), filelock.Exclusive)
	if err != nil {
		return nil, err
	}
	defer unlockAll()
	if open := s.execsOf(sandbox); len(open) >= maxExecs {
		return nil, fmt.Errorf("%w: the sandbox has %d calls, terminals and connections open", backend.ErrQuota, len(open))
	}
	dir := s.execDir(sandbox, id)
	if unlock, err = filelock.Try(dir + lockSuffix); err != nil {
		return nil, err
	}
	if err := os.Mkdir(dir, 0o700); err != nil {
		unlock()
		return nil, errors.Join(err, os.Remove(dir+lockSuffix))
	}
	return unlock, nil
}

// startExec sends the process no input, so a failure has had no effect. A foreground exec blocks a suspend until it ends.
func (s *service) startExec(ctx context.Context, b *box, p *specs.Process, foreground bool) (_ *execution, err error) {
	e := &execution{s: s, ctx: ctx, box: b, id: execID.new(), signal: syscall.SIGTERM}
	if p.Terminal {
		e.signal = syscall.SIGHUP
	}
	endUse := func() {}
	if foreground {
		if endUse, err = s.markInUse(b.ID); err != nil {
			return nil, s.explain(ctx, b.ID, err)
		}
	}
	unlock, err := s.reserveExec(b.ID, e.id)
	if err != nil {
		endUse()
		return nil, s.explain(ctx, b.ID, err)
	}
	endActivity := s.keepActive(ctx, b)
	end := sync.OnceFunc(func() {
		if e.finished.Load() {
			endUse() // The client of a download has its response by now, and may ask for a suspend.
		}
		_, _ = e.stdin.Close(), e.stdout.Close() // They may be closed already, or nil.
		s.endExec(ctx, b.ID, e.id, e.finished.Load(), e.signal)
		unlock()
		endUse()
		endActivity()
	})
	if err := e.start(s.execDir(b.ID, e.id), p); err != nil {
		end()
		return nil, s.explainRefusal(ctx, b.ID, err)
	}
	forget := context.AfterFunc(ctx, end)
	e.end = func() {
		forget()
		end()
	}
	return e, nil
}

func (e *execution) start(dir string, p *specs.Process) (err error) {
	stdin, stdout := filepath.Join(dir, "stdin"), filepath.Join(dir, "stdout")
	if err := errors.Join(syscall.Mkfifo(stdin, 0o600), syscall.Mkfifo(stdout, 0o600)); err != nil {
		return err
	}
	spec, err := typeurl.MarshalAnyToProto(p)
	if err != nil {
		return err
	}
	// If a call were cancelled halfway, nobody would know whether the process exists.
	ctx, cancel := e.s.uninterruptible(e.ctx, callDeadline)
	defer cancel()
	client := e.s.client.TaskService()
	if _, err := client.Exec(ctx, &tasks.ExecProcessRequest{
		ContainerID: e.box.ID, ExecID: e.id, Spec: spec, Stdin: stdin, Stdout: stdout, Terminal: p.Terminal,
	}); err != nil {
		return fmt.Errorf("exec in %s: %w", e.box.ID, err)
	}
	// The shim has the other ends open by now.
	if e.stdout, err = os.OpenFile(stdout, os.O_RDONLY|syscall.O_NONBLOCK, 0); err != nil {
		return err
	}
	if e.stdin, err = os.OpenFile(stdin, os.O_WRONLY|syscall.O_NONBLOCK, 0); err != nil {
		return err
	}
	if _, err := client.Start(ctx, &tasks.StartRequest{ContainerID: e.box.ID, ExecID: e.id}); err != nil {
		return sandboxError("it cannot start a process: %v", err)
	}
	return nil
}

// wait returns the status of an exec that is about to exit. An empty ID means the init process.
func (e *execution) wait(id string) (int, error) {
	ctx, cancel := context.WithTimeout(e.ctx, e.s.node.Deadline(stopGrace))
	defer cancel()
	exit, err := e.s.client.TaskService().Wait(ctx, &tasks.WaitRequest{ContainerID: e.box.ID, ExecID: id})
	return int(exit.GetExitStatus()), err
}

// endExec removes an exec in any state. Its files stay if that fails, so that Expire tries again.
func (s *service) endExec(ctx context.Context, sandbox, id string, finished bool, signal syscall.Signal) {
	ctx, cancel := s.uninterruptible(ctx, callDeadline)
	defer cancel()
	dir, client := s.execDir(sandbox, id), s.client.TaskService()
	// An exit is reported only after its output has been read.
	if stdout, err := os.OpenFile(filepath.Join(dir, "stdout"), os.O_RDONLY|syscall.O_NONBLOCK, 0); err == nil {
		defer stdout.Close()           //nolint:errcheck // It is only read.
		go io.Copy(io.Discard, stdout) //nolint:errcheck // It ends with the file.
	}
	signals := []syscall.Signal{0, signal, syscall.SIGKILL}
	if !finished {
		signals = signals[1:]
	}
	var err error
	for _, signal := range signals {
		if vm, _ := s.vmOf(sandbox); vm.Status == "suspended" {
			return // A signal would wake the sandbox. Expire ends the exec after the next wake.
		}
		err = nil
		if signal != 0 {
			_, err = client.Kill(ctx, &tasks.KillRequest{ContainerID: sandbox, ExecID: id, Signal: uint32(signal)})
		}
		if err == nil { // Kill fails if the process has not started, or has exited.
			waitCtx, cancel := context.WithTimeout(ctx, s.node.Deadline(stopGrace))
			_, _ = client.Wait(waitCtx, &tasks.WaitRequest{ContainerID: sandbox, ExecID: id}) // If the process still runs, the delete fails.
			cancel()
		}
		_, err = client.DeleteProcess(ctx, &tasks.DeleteProcessRequest{ContainerID: sandbox, ExecID: id})
		if ignoreNotFound(err) == nil {
			err = errors.Join(os.RemoveAll(dir), os.RemoveAll(dir+lockSuffix))
			break
		}
	}
	if err != nil {
		s.Log.Warn("an exec is left for later", "sandbox", sandbox, "error", err)
	}
}

func (s *service) execsOf(sandbox string) (ids []string) {
	entries, _ := os.ReadDir(s.dirOf(sandbox)) // The directory is missing while the sandbox has no task.
	for _, entry := range entries {
		if execID.matches(entry.Name()) {
			ids = append(ids, entry.Name())
		}
	}
	return ids
}

// collectExecs ends the execs whose client on the host has died. It runs once at a time for each sandbox, because a slow
// guest would otherwise gain another collector with every sweep.
func (s *service) collectExecs(ctx context.Context, sandbox string) {
	if _, underWay := s.collecting.LoadOrStore(sandbox, true); underWay {
		return
	}
	defer s.collecting.Delete(sandbox)
	for _, id := range s.execsOf(sandbox) {
		if unlock, err := filelock.Try(s.execDir(sandbox, id) + lockSuffix); err == nil {
			s.endExec(ctx, sandbox, id, false, syscall.SIGTERM)
			unlock()
		}
	}
}

// timeout ends the exec after the limit, unless stopTimer is called first.
func (e *execution) timeout(limit time.Duration) (stopTimer func() bool) {
	return time.AfterFunc(e.s.node.Deadline(limit), e.end).Stop
}
