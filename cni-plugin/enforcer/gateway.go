package enforcer

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/sys/lean"
	"github.com/agentvm/agentvm/internal/sys/rpc"
	"github.com/agentvm/agentvm/internal/sys/tail"
)

// Timeouts on hardware, which the node's deadline factor scales.
const gatewayTimeout, finishTimeout = 10 * time.Second, time.Second

// gateway is the running gateway process.
type gateway struct {
	client  *rpc.Client
	process *os.Process
	exited  chan struct{}
	exitErr error // set before exited is closed
	// timeout limits a call, and grace the wait for the process to finish or exit.
	timeout, grace time.Duration
}

// ensureGateway starts the gateway at the first lookup or proxied connection, so that other sandboxes do not pay for it.
func (e *Enforcer) ensureGateway() error {
	if e.gateway != nil {
		return nil
	}
	if err := e.startGateway(false); err != nil {
		return err
	}
	return e.configureGateway()
}

func (e *Enforcer) startGateway(decrypts bool) (err error) {
	root := filepath.Join(e.host.Dir, "gateway")
	output := tail.New()
	cmd := exec.Command(e.host.Gateway, strconv.Itoa(e.host.UID), root, strconv.FormatBool(decrypts))
	cmd.Stdout, cmd.Stderr, cmd.Dir, cmd.Env = output, output, "/", lean.Env(4)
	for _, name := range []string{"SSL_CERT_FILE", "SSL_CERT_DIR"} {
		cmd.Env = append(cmd.Env, name+"="+os.Getenv(name))
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID, Setsid: true}
	defer func() {
		for _, f := range cmd.ExtraFiles {
			_ = f.Close() // The gateway has inherited copies.
		}
		if err != nil {
			err = fmt.Errorf("start the egress gateway: %w", err)
		}
	}()
	// After a failure both connections close themselves, because the deferred function closes their other ends.
	toGateway, err := addSocketPair(cmd)
	if err != nil {
		return err
	}
	client := rpc.NewClient(toGateway)
	fromGateway, err := addSocketPair(cmd)
	if err != nil {
		return err
	}
	handlers := rpc.Handlers{}
	protocol.Fetch.Handle(handlers, e.secrets.fetch)
	protocol.Report.Handle(handlers, func(r audit.Record) (rpc.Nothing, error) {
		e.Record(r)
		return rpc.Nothing{}, nil
	})
	go rpc.ServeConn(fromGateway, handlers)
	if err := errors.Join(os.MkdirAll(root, 0o755), e.host.Network.Do(func() error { return listen(cmd) })); err != nil {
		return err
	}
	if err := e.host.Launch(cmd); err != nil {
		return err
	}

	g := &gateway{
		client: client, process: cmd.Process, exited: make(chan struct{}),
		timeout: e.node.Deadline(gatewayTimeout), grace: e.node.Deadline(finishTimeout),
	}
	e.gateway = g
	go func() {
		defer close(g.exited)
		_ = cmd.Wait() // Any exit is a failure, until the enforcer is closed.
		reason := cmd.ProcessState.String()
		if lines := output.Lines(); len(lines) > 0 {
			reason = lines[0]
		}
		g.exitErr = fmt.Errorf("the egress gateway ended (%s)", reason)
		e.fail(g.exitErr)
	}()
	return nil
}

// addSocketPair adds one end of a new connection to the gateway's files, and returns the other end.
func addSocketPair(cmd *exec.Cmd) (net.Conn, error) {
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	cmd.ExtraFiles = append(cmd.ExtraFiles, os.NewFile(uintptr(pair[1]), "enforcer"))
	near := os.NewFile(uintptr(pair[0]), "gateway")
	defer near.Close() //nolint:errcheck // FileConn makes a copy.
	return net.FileConn(near)
}

// listen adds the gateway's listening sockets to its files, in the order that package protocol gives.
func listen(cmd *exec.Cmd) error {
	add := func(socket interface {
		File() (*os.File, error)
		Close() error
	}, err error) error {
		if err != nil {
			return err
		}
		f, err := socket.File()
		cmd.ExtraFiles = append(cmd.ExtraFiles, f)
		return errors.Join(err, socket.Close())
	}
	return errors.Join(
		add(net.ListenTCP("tcp", &net.TCPAddr{Port: rules.ProxyPort})),
		add(net.ListenTCP("tcp", &net.TCPAddr{Port: rules.DNSPort})),
		add(net.ListenUDP("udp", &net.UDPAddr{Port: rules.DNSPort})),
	)
}

func (e *Enforcer) configureGateway() error {
	if e.gateway == nil {
		return nil
	}
	_, err := call(context.Background(), e.gateway, "configure the egress gateway", protocol.Configure, protocol.Config{
		Stack: e.stack, Addresses: e.addresses, PodsResolvers: e.resolvers.usingPods,
		Placeholders: e.inUse, Roots: e.roots, DeadlineFactor: e.node.DeadlineFactor,
	})
	return err
}

// call calls the gateway with a timeout. If the gateway has died, the error says why.
func call[In, Out any](ctx context.Context, g *gateway, purpose string, method rpc.LargeMethod[In, Out], in In) (Out, error) {
	ctx, cancel := context.WithTimeout(ctx, g.timeout)
	defer cancel()
	out, err := method.Call(ctx, g.client, in)
	if err == nil {
		return out, nil
	}
	if errors.Is(err, rpc.ErrClosed) {
		select {
		case <-g.exited:
			err = g.exitErr
		case <-time.After(g.grace):
		}
	} else if ctx.Err() == nil {
		err = errors.New(tail.Printable(err.Error())) // With the error's class, a compromised gateway could fake "not found".
	}
	return out, fmt.Errorf("%s: %w", purpose, err)
}

func (g *gateway) stop(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, g.grace)
	defer cancel()
	_, _ = protocol.Finish.Call(ctx, g.client, rpc.Nothing{}) // At worst the last byte counts are lost.
	_ = g.process.Kill()
	<-g.exited
}
