package events

import (
	"context"
	"net"
	"testing"

	eventtypes "github.com/containerd/containerd/api/events"
	api "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/ttrpc"
	"google.golang.org/protobuf/types/known/emptypb"
)

type daemon chan string

func (d daemon) Forward(_ context.Context, r *api.ForwardRequest) (*emptypb.Empty, error) {
	d <- r.Envelope.Namespace + r.Envelope.Topic + " " + r.Envelope.Event.TypeUrl
	return &emptypb.Empty{}, nil
}

// mortal is a listener whose connections end with it, as those of a process do. A closed ttrpc server would serve them a
// little longer.
type mortal struct {
	net.Listener
	accepted chan net.Conn
}

func (m mortal) Accept() (net.Conn, error) {
	conn, err := m.Listener.Accept()
	if err == nil {
		m.accepted <- conn
	}
	return conn, err
}

func (m mortal) Close() error {
	for len(m.accepted) > 0 {
		_ = (<-m.accepted).Close()
	}
	return m.Listener.Close()
}

func TestEventsWaitInOrderWhileContainerdIsAway(t *testing.T) {
	address := t.TempDir() + "/socket"
	p := New(address, "ns")
	for range 2 {
		p.Publish("/tasks/start", &eventtypes.TaskStart{})
		for range 1000 {
			p.Publish("/tasks/oom", &eventtypes.TaskOOM{})
		}
		p.Publish("/tasks/exit", &eventtypes.TaskExit{})

		listener, err := net.Listen("unix", address)
		if err != nil {
			t.Fatal(err)
		}
		server, _ := ttrpc.NewServer()
		got := make(daemon, 2000)
		api.RegisterTTRPCEventsService(server, got)
		go func() { _ = server.Serve(t.Context(), mortal{listener, make(chan net.Conn, 10)}) }()
		p.Flush(t.Context())
		if len(got) != 3 {
			t.Fatalf("%d events arrived, want 3", len(got))
		}
		for _, want := range []string{"start containerd.events.TaskStart", "oom containerd.events.TaskOOM", "exit containerd.events.TaskExit"} {
			if event := <-got; event != "ns/tasks/"+want {
				t.Errorf("got %s, want %s", event, want)
			}
		}
		_ = server.Close()
	}
}
