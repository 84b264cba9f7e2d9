package fakevm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"path"
	"slices"
	"strconv"
	"sync"
	"syscall"

	"github.com/containerd/ttrpc"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/internal/wire/stream"
)

// The programs that a guest can run, as a process's first argument. Any other is not found.
const (
	// Sleep runs until SIGTERM or SIGKILL.
	Sleep = "sleep"
	// Stubborn runs until SIGKILL.
	Stubborn = "stubborn"
	// Print writes its second argument to stdout, and exits with its third.
	Print = "print"
)

type empty = emptypb.Empty

type process struct {
	ref    *wire.ProcessRef
	args   []string
	stdio  *wire.Stdio
	exited chan struct{}
	exit   *wire.Exit
}

// guest is the agent and its processes. A call that it does not implement panics.
type guest struct {
	wire.AgentService
	p *Platform

	mu        sync.Mutex // guards the rest, and the processes
	quiesced  bool
	primary   string
	processes map[string]*process
	streams   map[uint32]*stream.Stream
}

func key(ref *wire.ProcessRef) string { return ref.GetContainer() + "/" + ref.GetExec() }

// newGuest starts with the init processes of a saved state, if there is one.
func newGuest(p *Platform, state []byte) *guest {
	g := &guest{p: p, quiesced: state != nil, processes: map[string]*process{}, streams: map[uint32]*stream.Stream{}}
	var saved map[string][]string
	_ = json.Unmarshal(state, &saved)
	for container, args := range saved {
		g.add(&wire.ProcessRef{Container: container}, args, nil)
	}
	return g
}

func (g *guest) save() []byte {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.quiesced {
		g.p.fault("the VM was saved while its workload ran")
	}
	saved := map[string][]string{}
	for _, p := range g.processes {
		if p.ref.GetExec() == "" && p.exit == nil {
			saved[p.ref.GetContainer()] = p.args
		}
	}
	state, _ := json.Marshal(saved)
	return state
}

func (g *guest) accept(v *vmm, conn *net.UnixConn) {
	switch channel, err := wire.ReadChannel(conn); {
	case err != nil || channel == wire.FilesChannel:
	case channel == wire.ControlChannel:
		server, _ := ttrpc.NewServer(ttrpc.WithUnaryServerInterceptor(
			func(ctx context.Context, unmarshal ttrpc.Unmarshaler, info *ttrpc.UnaryServerInfo, call ttrpc.Method) (any, error) {
				if err := g.admit(v, path.Base(info.FullMethod)); err != nil {
					return nil, err
				}
				return call(ctx, unmarshal)
			}))
		wire.RegisterAgentService(server, g)
		wire.RegisterTreesService(server, g)
		_ = server.Serve(context.Background(), &oneConn{conn: conn})
	default:
		g.mu.Lock()
		defer g.mu.Unlock()
		if !v.process.Exited() { // Otherwise a newer VMM's connection may have come first.
			g.stream(channel).Attach(conn)
		}
	}
}

// admit checks that a real guest could answer the call.
func (g *guest) admit(v *vmm, method string) error {
	if method == "Wait" || method == "WaitOOM" {
		return nil
	}
	g.mu.Lock()
	quiesced := g.quiesced
	g.mu.Unlock()
	if quiesced && method != "Init" {
		g.p.fault("%s was called on a guest that had not been thawed", method)
	}
	if v.state() == StoppedVMM && method != "Delete" { // A Delete is cancelled when the sandbox stops.
		g.p.fault("%s was called on a VMM that had no CPU", method)
	}
	return g.p.step(method)
}

// oneConn is a listener that accepts one connection.
type oneConn struct {
	net.Listener
	conn net.Conn
}

func (l *oneConn) Accept() (conn net.Conn, err error) {
	if conn, l.conn = l.conn, nil; conn == nil {
		return nil, io.EOF
	}
	return conn, nil
}

func (l *oneConn) Close() error { return nil }

func (g *guest) stream(channel uint32) *stream.Stream {
	if g.streams[channel] == nil {
		g.streams[channel] = stream.New()
	}
	return g.streams[channel]
}

func (g *guest) add(ref *wire.ProcessRef, args []string, stdio *wire.Stdio) *process {
	p := &process{ref: ref, args: args, stdio: stdio, exited: make(chan struct{})}
	g.processes[key(ref)] = p
	return p
}

func (g *guest) run(p *process) error {
	switch p.args[0] {
	case Sleep, Stubborn:
	case Print:
		exit := &wire.Exit{}
		if status, _ := strconv.Atoi(p.args[2]); status > 0 {
			exit.Status = uint32(status)
		}
		if channel := p.stdio.GetStdout(); channel != 0 {
			n, _ := g.stream(channel).Write([]byte(p.args[1]))
			exit.StdoutBytes = uint64(n)
		}
		g.end(p, exit)
	default:
		return fmt.Errorf("%s: not found", p.args[0])
	}
	return nil
}

// end ends a process. A container's processes die with its init process, and all containers with the primary one.
func (g *guest) end(p *process, exit *wire.Exit) {
	if p.exit != nil {
		return
	}
	p.exit, exit.WrittenBack = exit, g.p.layerStatus().Failure == ""
	for _, channel := range []uint32{p.stdio.GetStdout(), p.stdio.GetStderr()} {
		if channel != 0 {
			g.stream(channel).CloseWrite()
		}
	}
	for _, other := range g.processes {
		if container := p.ref.GetContainer(); p.ref.GetExec() == "" && (container == g.primary || container == other.ref.GetContainer()) {
			g.end(other, &wire.Exit{Status: 137})
		}
	}
	close(p.exited)
}

// with runs a call on a process, under the lock.
func (g *guest) with(ref *wire.ProcessRef, do func(*process) error) (*empty, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	p := g.processes[key(ref)]
	if p == nil {
		return nil, fmt.Errorf("there is no process %s", key(ref))
	}
	return &empty{}, do(p)
}

func (g *guest) setQuiesced(quiesced bool) (*empty, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.quiesced = quiesced
	return &empty{}, nil
}

func (g *guest) Init(context.Context, *wire.InitRequest) (*empty, error) { return g.setQuiesced(false) }

func (g *guest) Quiesce(context.Context, *wire.QuiesceRequest) (*empty, error) {
	return g.setQuiesced(true)
}

func (g *guest) Freeze(context.Context, *wire.FreezeRequest) (*empty, error) { return &empty{}, nil }

func (g *guest) Update(context.Context, *wire.UpdateRequest) (*empty, error) { return &empty{}, nil }

func (g *guest) Resize(context.Context, *wire.ResizeRequest) (*empty, error) { return &empty{}, nil }

func (g *guest) Stats(context.Context, *wire.ProcessRef) (*wire.StatsResponse, error) {
	return &wire.StatsResponse{Files: map[string]string{"pids.current": "1"}}, nil
}

func (g *guest) Create(_ context.Context, r *wire.CreateRequest) (*empty, error) {
	var spec specs.Spec
	if err := json.Unmarshal(r.GetSpec(), &spec); err != nil {
		return nil, err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if r.GetFounder() {
		g.primary = r.GetContainer()
	}
	g.add(&wire.ProcessRef{Container: r.GetContainer()}, spec.Process.Args, r.GetStdio())
	return &empty{}, nil
}

func (g *guest) Adopt(_ context.Context, r *wire.AdoptRequest) (*wire.OOMCount, error) {
	_, err := g.with(&wire.ProcessRef{Container: r.GetContainer()}, func(p *process) error {
		p.stdio = r.GetStdio()
		return nil
	})
	return &wire.OOMCount{}, err
}

func (g *guest) Start(_ context.Context, r *wire.StartRequest) (*empty, error) {
	return g.with(&wire.ProcessRef{Container: r.GetContainer()}, g.run)
}

func (g *guest) Exec(_ context.Context, r *wire.ExecRequest) (*empty, error) {
	var spec specs.Process
	if err := json.Unmarshal(r.GetSpec(), &spec); err != nil {
		return nil, err
	}
	return g.with(&wire.ProcessRef{Container: r.GetProcess().GetContainer()}, func(init *process) error {
		if g.processes[key(r.GetProcess())] != nil {
			g.p.fault("the ID of the exec %s was used twice", key(r.GetProcess()))
		}
		if init.exit != nil {
			return errors.New("the container has ended")
		}
		return g.run(g.add(r.GetProcess(), spec.Args, r.GetStdio()))
	})
}

func (g *guest) Signal(_ context.Context, r *wire.SignalRequest) (*empty, error) {
	sig := syscall.Signal(r.GetSignal())
	return g.with(r.GetProcess(), func(*process) error {
		for _, p := range g.processes {
			targeted := key(p.ref) == key(r.GetProcess()) || r.GetAll() && p.ref.GetContainer() == r.GetProcess().GetContainer()
			if targeted && (sig == syscall.SIGKILL || sig == syscall.SIGTERM && !slices.Contains(p.args, Stubborn)) {
				g.end(p, &wire.Exit{Status: 128 + uint32(sig)})
			}
		}
		return nil
	})
}

func (g *guest) Delete(_ context.Context, ref *wire.ProcessRef) (*empty, error) {
	return g.with(ref, func(p *process) error {
		g.end(p, &wire.Exit{Status: 137})
		return nil
	})
}

func (g *guest) Wait(ctx context.Context, ref *wire.ProcessRef) (*wire.Exit, error) {
	var found *process
	if _, err := g.with(ref, func(p *process) error { found = p; return nil }); err != nil {
		return nil, err
	}
	select {
	case <-found.exited:
		return found.exit, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (g *guest) WaitOOM(ctx context.Context, _ *wire.OOMCount) (*wire.OOMCount, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

// Streams counts the streams that the guest has been connected to, or has written to.
func (p *Platform) Streams() int {
	p.mu.Lock()
	g := p.guest
	p.mu.Unlock()
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.streams)
}
