package shim

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	task "github.com/containerd/containerd/api/runtime/task/v2"
	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/shim/events"
	"github.com/agentvm/agentvm/test/fakevm"
)

// fakeContainerd drives a Service on a fake VM, and receives its events.
type fakeContainerd struct {
	*testing.T
	*Service
	vm    *fakevm.Platform
	ended chan struct{}

	mu     sync.Mutex
	topics []string
}

func (d *fakeContainerd) Forward(_ context.Context, r *eventsapi.ForwardRequest) (*empty, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.topics = append(d.topics, strings.TrimPrefix(r.GetEnvelope().GetTopic(), "/tasks/"))
	return &empty{}, nil
}

func (d *fakeContainerd) must(_ any, err error) {
	d.Helper()
	if err != nil {
		d.Fatal(err)
	}
}

func newContainerd(t *testing.T) *fakeContainerd {
	log.L.Logger.SetOutput(io.Discard)
	d, address := &fakeContainerd{T: t, vm: &fakevm.Platform{}, ended: make(chan struct{})}, fmt.Sprint("@", os.Getpid(), t.Name())
	listener, err := net.Listen("unix", address)
	d.must(nil, err)
	server, _ := ttrpc.NewServer()
	eventsapi.RegisterTTRPCEventsService(server, d)
	go server.Serve(context.Background(), listener) //nolint:errcheck // It ends with the test.
	t.Cleanup(func() { _ = server.Close() })
	d.Service = New("test", events.New(address, "test"), sync.OnceFunc(func() { close(d.ended) }))
	d.platform = d.vm
	return d
}

func (d *fakeContainerd) request(args ...string) *task.CreateTaskRequest {
	settings := fmt.Appendf(nil, "state_dir = %q\nrun_dir = %q\n", d.TempDir(), d.TempDir())
	return &task.CreateTaskRequest{
		ID: "box", Bundle: fakevm.Bundle(d, fakevm.Spec(nil, args...)), Options: events.Any(&runtimeoptions.Options{ConfigBody: settings}),
	}
}

// awaitShutdown checks that the shim ends with nothing left, and returns the events that it has sent.
func (d *fakeContainerd) awaitShutdown() string {
	d.Helper()
	select {
	case <-d.ended:
	case <-time.After(time.Minute):
		d.Fatal("the shim did not shut down")
	}
	if held := d.vm.Held(); len(held) > 0 {
		d.Errorf("the shim has left %v", held)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return strings.Join(d.topics, " ")
}

func TestTaskAPIFromCreateToShutdown(t *testing.T) {
	d, ctx, logFile := newContainerd(t), t.Context(), filepath.Join(t.TempDir(), "new/log")
	r := d.request(fakevm.Sleep)
	d.must(d.Create(ctx, r))
	if _, err := d.Create(ctx, r); !errdefs.IsAlreadyExists(err) {
		t.Errorf("a second create: %v", err)
	}
	d.must(d.Start(ctx, &task.StartRequest{ID: "box"}))

	exec := &task.ExecProcessRequest{ID: "box", ExecID: "a", Stdout: "tcp://host", Spec: &anypb.Any{Value: []byte(`{"args":["print","hello","3"]}`)}}
	if _, err := d.Exec(ctx, exec); !strings.Contains(fmt.Sprint(err), `unknown stdio scheme "tcp"`) {
		t.Errorf("an exec with a bad URI: %v", err)
	}
	exec.Stdout = "file://" + logFile
	d.must(d.Exec(ctx, exec))
	d.must(d.Start(ctx, &task.StartRequest{ID: "box", ExecID: "a"}))
	d.must(d.Wait(ctx, &task.WaitRequest{ID: "box", ExecID: "a"}))
	state, _ := d.State(ctx, &task.StateRequest{ID: "box", ExecID: "a"})
	if text, _ := os.ReadFile(logFile); string(text) != "hello" || state.GetStatus() != tasktypes.Status_STOPPED || state.GetExitStatus() != 3 || state.GetStdout() != exec.Stdout {
		t.Errorf("the exec wrote %q, and its state is %v", text, state)
	}

	d.must(d.Pause(ctx, &task.PauseRequest{ID: "box"}))
	d.must(d.Resume(ctx, &task.ResumeRequest{ID: "box"}))
	d.must(d.Checkpoint(ctx, &task.CheckpointTaskRequest{ID: "box", Path: t.TempDir()}))
	d.must(d.Shutdown(ctx, &task.ShutdownRequest{ID: "box"})) // It is ignored while there is a container.
	d.must(d.Kill(ctx, &task.KillRequest{ID: "box", Signal: uint32(syscall.SIGTERM)}))
	d.must(d.Wait(ctx, &task.WaitRequest{ID: "box"}))
	if deleted, err := d.Delete(ctx, &task.DeleteRequest{ID: "box"}); err != nil || deleted.GetExitStatus() != 143 {
		t.Errorf("the delete gave %v and %v", deleted, err)
	}
	if _, err := d.State(ctx, &task.StateRequest{ID: "box"}); !errdefs.IsNotFound(err) {
		t.Errorf("the state after the delete: %v", err)
	}
	d.must(d.Shutdown(ctx, &task.ShutdownRequest{ID: "box"}))
	if got, want := d.awaitShutdown(), "create start exec-added exec-started exit paused resumed checkpointed exit delete"; got != want {
		t.Errorf("got the events %q, want %q", got, want)
	}
}

func TestDeleteAbortsACreateThatIsUnderWay(t *testing.T) {
	d, created := newContainerd(t), make(chan error)
	reached, never := make(chan struct{}), make(chan struct{})
	defer close(never)
	d.vm.OnStep(func(step string) error {
		if step == "Create" {
			close(reached)
			<-never
		}
		return nil
	})
	go func() {
		_, err := d.Create(t.Context(), d.request(fakevm.Sleep))
		created <- err
	}()
	<-reached
	if _, err := d.Delete(t.Context(), &task.DeleteRequest{ID: "box"}); !errdefs.IsNotFound(err) {
		t.Errorf("the delete: %v", err)
	}
	if err := <-created; !errors.Is(err, errCreateAbandoned) {
		t.Errorf("the create: %v", err)
	}
	d.must(d.Shutdown(t.Context(), &task.ShutdownRequest{ID: "box"}))
	d.awaitShutdown()
}

func TestContainerThatContainerdHasForgottenDeletesItself(t *testing.T) {
	d := newContainerd(t)
	r := d.request(fakevm.Sleep)
	d.must(d.Create(t.Context(), r))
	d.must(nil, os.RemoveAll(r.Bundle))
	d.awaitShutdown()
}

func TestShimThatGetsNoShutdownLeavesTheExitAndEnds(t *testing.T) {
	d := newContainerd(t)
	r := d.request(fakevm.Print, "", "7")
	d.must(d.Create(t.Context(), r))
	d.must(d.Start(t.Context(), &task.StartRequest{ID: "box"}))
	d.must(d.Wait(t.Context(), &task.WaitRequest{ID: "box"}))
	d.must(d.Delete(t.Context(), &task.DeleteRequest{ID: "box"}))
	d.awaitShutdown()
	if exit, err := sandbox.Recover(t.Context(), "box", r.Bundle); err != nil || exit.Status != 7 {
		t.Errorf("containerd would get %v and %v", exit, err)
	}
}
