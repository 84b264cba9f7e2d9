package backend

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/log"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/api/toolbox"
	"github.com/agentvm/agentvm/internal/sys/filelock"
)

// maxExecs bounds what one sandbox's callers can make its shim hold.
const maxExecs = 128

// execution is one exec of the steward. Its directory has its FIFOs, and a lock by which Expire knows that somebody is
// still there: the runtime keeps an exec for a client to come back to.
type execution struct {
	s   *service
	ctx context.Context
	box *box
	id  string

	stdin, stdout *os.File
	// finished says that it exits by itself. Otherwise end sends it the signal.
	finished atomic.Bool
	signal   syscall.Signal
	// end stops it, and frees all that it has. It can be repeated, and is called when ctx ends.
	end func()
}

func (s *service) execDir(sandbox, id string) string { return filepath.Join(s.dirOf(sandbox), id) }

// serve starts a steward that waits for a request. Its caller waits too, so the sandbox is in use until it ends.
func (s *service) serve(ctx context.Context, ref Ref) (*execution, error) {
	return s.startSteward(ctx, ref, true)
}

func (s *service) startSteward(ctx context.Context, ref Ref, foreground bool) (e *execution, err error) {
	err = s.withVM(ctx, ref, func(b *box, c containers.Container) error {
		first, err := processOf(c)
		if err == nil {
			e, err = s.startExec(ctx, b, toolbox.Process(first.Env, toolbox.First, toolbox.Serve), foreground)
		}
		return err
	})
	return e, err
}

// reserveExec makes an exec's directory and takes its lock, if the sandbox has room for one more.
func (s *service) reserveExec(sandbox, id string) (unlock func(), err error) {
	unlockAll, err := filelock.Existing(s.dirOf(sandbox), filelock.Exclusive)
	if err != nil {
		return nil, err
	}
	defer unlockAll()
	if open, _ := s.execsOf(sandbox); len(open) >= maxExecs { // A directory that cannot be read fails below.
		return nil, fmt.Errorf("%w: the sandbox has %d calls, terminals and connections open", ErrQuota, len(open))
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

// startExec sends the process nothing, so it has had no effect if it fails. One in the foreground prevents a suspend.
func (s *service) startExec(ctx context.Context, b *box, p *specs.Process, foreground bool) (_ *execution, err error) {
	e := &execution{s: s, ctx: ctx, box: b, id: execID.new(), signal: syscall.SIGTERM}
	if p.Terminal {
		e.signal = syscall.SIGHUP
	}
	unused := func() {}
	if foreground {
		if unused, err = s.use(b.ID); err != nil {
			return nil, s.explain(ctx, b.ID, err)
		}
	}
	unlock, err := s.reserveExec(b.ID, e.id)
	if err != nil {
		unused()
		return nil, s.explain(ctx, b.ID, err)
	}
	inactive := s.keepActive(ctx, b)
	end := sync.OnceFunc(func() {
		if e.finished.Load() {
			unused() // The client of a download has its answer by now, and may ask for a suspend.
		}
		_, _ = e.stdin.Close(), e.stdout.Close() // They may be closed, or never opened.
		if err := s.endExec(ctx, b.ID, e.id, e.finished.Load(), e.signal); err != nil {
			log.G(ctx).WithError(err).Warnf("an exec in %s is left for later", b.ID)
		}
		unlock()
		unused()
		inactive()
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
	// A call that is given up halfway would leave it unknown whether there is a process.
	ctx, cancel := e.s.regardless(e.ctx, callDeadline)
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
		return broken("it cannot start a process: %v", err)
	}
	return nil
}

// wait returns the status of an exec that is about to exit, or with no ID, of the first process.
func (e *execution) wait(id string) (int, error) {
	ctx, cancel := context.WithTimeout(e.ctx, e.s.node.Deadline(stopGrace))
	defer cancel()
	exit, err := e.s.client.TaskService().Wait(ctx, &tasks.WaitRequest{ContainerID: e.box.ID, ExecID: id})
	return int(exit.GetExitStatus()), err
}

// endExec removes an exec in any state. Its files stay if that fails, so that Expire tries again.
func (s *service) endExec(ctx context.Context, sandbox, id string, finished bool, signal syscall.Signal) error {
	ctx, cancel := s.regardless(ctx, callDeadline)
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
			return nil // A signal would wake it. Expire finds the exec once something else has.
		}
		if err = nil; signal != 0 {
			_, err = client.Kill(ctx, &tasks.KillRequest{ContainerID: sandbox, ExecID: id, Signal: uint32(signal)})
		}
		if err == nil { // Otherwise it has not started, or has ended.
			patient, cancel := context.WithTimeout(ctx, s.node.Deadline(stopGrace))
			_, _ = client.Wait(patient, &tasks.WaitRequest{ContainerID: sandbox, ExecID: id}) // The delete tells.
			cancel()
		}
		_, err = client.DeleteProcess(ctx, &tasks.DeleteProcessRequest{ContainerID: sandbox, ExecID: id})
		if err = unlessAbsent(err); err == nil {
			return errors.Join(os.RemoveAll(dir), os.RemoveAll(dir+lockSuffix))
		}
	}
	return err
}

func (s *service) execsOf(sandbox string) (ids []string, err error) {
	entries, err := os.ReadDir(s.dirOf(sandbox))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if execID.matches(entry.Name()) {
			ids = append(ids, entry.Name())
		}
	}
	return ids, err
}

// collectExecs ends those whose process on the host has died.
func (s *service) collectExecs(ctx context.Context, sandbox string) error {
	ids, err := s.execsOf(sandbox)
	for _, id := range ids {
		if unlock, lockErr := filelock.Try(s.execDir(sandbox, id) + lockSuffix); lockErr == nil {
			err = errors.Join(err, s.endExec(ctx, sandbox, id, false, syscall.SIGTERM))
			unlock()
		}
	}
	return err
}

// closeStdin gives the process the end of its input.
func (e *execution) closeStdin() error {
	ctx, cancel := e.s.bounded(e.ctx, 0)
	defer cancel()
	_, err := e.s.client.TaskService().CloseIO(ctx, &tasks.CloseIORequest{ContainerID: e.box.ID, ExecID: e.id, Stdin: true})
	return errors.Join(err, e.stdin.Close())
}

// within ends the exec unless the function that it returns is called in time.
func (e *execution) within(limit time.Duration) (inTime func() bool) {
	return time.AfterFunc(e.s.node.Deadline(limit), e.end).Stop
}
