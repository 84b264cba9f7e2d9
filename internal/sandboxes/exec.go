package sandboxes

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
	"github.com/containerd/log"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/filelock"
	"github.com/agentvm/agentvm/internal/sandboxes/steward"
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

// serve starts a steward that waits for a request.
func (s *service) serve(ctx context.Context, ref Ref) (*execution, error) {
	b, c, err := s.findLive(ctx, ref)
	if err != nil {
		return nil, err
	}
	first, err := processOf(c)
	if err != nil {
		return nil, err
	}
	return s.startExec(ctx, b, process(first.Env, steward.First, steward.Serve))
}

func (s *service) startExec(ctx context.Context, b *box, p *specs.Process) (*execution, error) {
	e := &execution{s: s, ctx: ctx, box: b, id: execID.new(), signal: syscall.SIGTERM}
	if p.Terminal {
		e.signal = syscall.SIGHUP
	}
	if open, _ := s.execsOf(b.ID); len(open) >= maxExecs { // A directory that cannot be read fails below.
		return nil, fmt.Errorf("%w: the sandbox has %d calls, terminals and connections open", ErrQuota, len(open))
	}
	dir := s.execDir(b.ID, e.id)
	unlock, err := filelock.Try(dir + lockSuffix)
	if err != nil {
		return nil, s.explain(ctx, b.ID, err)
	}
	inactive := s.keepActive(ctx, b)
	end := sync.OnceFunc(func() {
		_, _ = e.stdin.Close(), e.stdout.Close() // They may be closed, or never opened.
		if err := s.endExec(ctx, b.ID, e.id, e.finished.Load(), e.signal); err != nil {
			log.G(ctx).WithError(err).Warnf("an exec in %s is left for later", b.ID)
		}
		unlock()
		inactive()
	})
	if err := e.start(dir, p); err != nil {
		end()
		return nil, s.explain(ctx, b.ID, err)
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
	if err := errors.Join(os.Mkdir(dir, 0o700), syscall.Mkfifo(stdin, 0o600), syscall.Mkfifo(stdout, 0o600)); err != nil {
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
	if vms, _ := s.vms(ctx); vms[sandbox].Status == "suspended" {
		return nil // A signal would wake it. Expire finds the exec once something else has.
	}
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
