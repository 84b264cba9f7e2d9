//go:build e2e

package main

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"path"
	"sync"
	"syscall"

	"github.com/containerd/ttrpc"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/agentvm/agentvm/internal/wire"
)

// call is a call from the host. It is parsed without ttrpc, so that the response can be arbitrary bytes.
type call struct {
	conn    net.Conn
	id      uint32
	request *ttrpc.Request
}

const anyMethod = "*"

var (
	// overrides maps each method that an act has taken over to a func(call).
	overrides sync.Map
	// oomWaits are answered only by an act.
	oomWaits = make(chan call, 100)
	// processes is keyed by container and exec, and shares by the path in the container.
	processes, shares sync.Map
	writing           sync.Mutex
)

func serveCalls(conn net.Conn) {
	for header := make([]byte, 10); ; {
		if _, err := io.ReadFull(conn, header); err != nil {
			return
		}
		body := make([]byte, binary.BigEndian.Uint32(header))
		if _, err := io.ReadFull(conn, body); err != nil {
			return
		}
		c, handle := call{conn, binary.BigEndian.Uint32(header[4:]), decode(body, &ttrpc.Request{})}, call.agree
		for _, method := range []string{c.request.Method, anyMethod} {
			if other, ok := overrides.Load(method); ok {
				handle = other.(func(call))
			}
		}
		go handle(c)
	}
}

func decode[M proto.Message](body []byte, m M) M {
	check(proto.Unmarshal(body, m))
	return m
}

// frame builds a response to the call id, whose header claims a length of size bytes.
func frame(id uint32, size int, body []byte) []byte {
	const response = 2
	header := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(size)), id)
	return append(append(header, response, 0), body...)
}

func (c call) write(raw []byte) {
	writing.Lock()
	defer writing.Unlock()
	_, _ = c.conn.Write(raw) // The host may have hung up.
}

func (c call) send(body []byte) { c.write(frame(c.id, len(body), body)) }

func (c call) answer(m proto.Message) {
	c.send(must(proto.Marshal(&ttrpc.Response{Payload: must(proto.Marshal(m))})))
}

func (c call) refuse(text string) {
	c.send(must(proto.Marshal(&ttrpc.Response{Status: status.New(codes.NotFound, text).Proto()})))
}

// agree sends the minimal successful response that the host expects of an agent.
func (c call) agree() {
	switch payload := c.request.Payload; c.request.Method {
	case "Create":
		create(decode(payload, &wire.CreateRequest{}))
	case "Start":
		if network := decode(payload, &wire.StartRequest{}).GetNetwork(); network != nil {
			check(netns.Apply(network))
		}
	case "Exec":
		r := decode(payload, &wire.ExecRequest{})
		var spec specs.Process
		check(json.Unmarshal(r.Spec, &spec))
		defer newProcess(r.Process, r.Stdio).run(spec.Args)
	case "Wait":
		p := processOf(decode(payload, &wire.ProcessRef{}))
		<-p.ended
		c.answer(p.exit)
		return
	case "WaitOOM":
		oomWaits <- c
		return
	case "Signal":
		if decode(payload, &wire.SignalRequest{}).Signal == uint32(syscall.SIGKILL) {
			defer claimExits()
		}
	}
	c.answer(nil)
}

func create(r *wire.CreateRequest) {
	var spec specs.Spec
	check(json.Unmarshal(r.Spec, &spec))
	shares.Store("/", path.Base(spec.Root.Path))
	for _, m := range spec.Mounts {
		shares.Store(m.Destination, path.Base(m.Source))
	}
	if p := newProcess(&wire.ProcessRef{Container: r.Container}, r.Stdio); spec.Process.Args[0] != "sleep" {
		p.end(&wire.Exit{})
	}
}

// process stands in for a process that is never really run.
type process struct {
	ref   *wire.ProcessRef
	stdio *wire.Stdio
	ended chan struct{}
	once  sync.Once
	exit  *wire.Exit
}

func newProcess(ref *wire.ProcessRef, stdio *wire.Stdio) *process {
	p := &process{ref: ref, stdio: stdio, ended: make(chan struct{})}
	processes.Store([2]string{ref.Container, ref.Exec}, p)
	return p
}

func processOf(ref *wire.ProcessRef) *process {
	p, _ := processes.Load([2]string{ref.Container, ref.Exec})
	return p.(*process)
}

func (p *process) first() *process { return processOf(&wire.ProcessRef{Container: p.ref.Container}) }

func (p *process) end(exit *wire.Exit) {
	p.once.Do(func() {
		p.exit = exit
		for _, number := range []uint32{p.stdio.GetStdout(), p.stdio.GetStderr()} {
			channelOf(number).CloseWrite()
		}
		close(p.ended)
	})
}

func claimExits() {
	for _, p := range processes.Range {
		p.(*process).end(&wire.Exit{Status: 137})
	}
}

// acts maps each misbehaviour's name to its function, whose result is the exec's output.
var acts = map[string]func(p *process, args []string) any{}

func (p *process) run(args []string) {
	act := acts[args[0]]
	if act == nil {
		check(fmt.Errorf("there is no act %q", args[0]))
	}
	n, _ := fmt.Fprint(channelOf(p.stdio.GetStdout()), act(p, args[1:]))
	p.end(&wire.Exit{StdoutBytes: uint64(n)})
}
