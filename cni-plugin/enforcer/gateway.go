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
	"github.com/agentvm/agentvm/internal/calls"
	"github.com/agentvm/agentvm/internal/sys/lean"
	"github.com/agentvm/agentvm/internal/sys/tail"
)

// Time limits on hardware.
const (
	gatewayDeadline = 10 * time.Second
	finishDeadline  = time.Second
)

// gateway is the running process.
type gateway struct {
	peer    *calls.Peer
	process *os.Process
	exited  chan struct{}
	// ended says why it has exited, once it has.
	ended error
	grace time.Duration
}

// needGateway starts the gateway at the first lookup or proxied connection, so that a sandbox that makes none does
// not pay for it.
func (w *Enforcer) needGateway() error {
	if w.gateway != nil {
		return nil
	}
	if err := w.startGateway(false); err != nil {
		return err
	}
	return w.configureGateway()
}

func (w *Enforcer) startGateway(decrypts bool) (err error) {
	root := filepath.Join(w.host.Dir, "gateway")
	output := tail.New()
	cmd := exec.Command(w.host.Gateway, strconv.Itoa(w.host.UID), root, strconv.FormatBool(decrypts))
	cmd.Stdout, cmd.Stderr, cmd.Dir, cmd.Env = output, output, "/", lean.Env(4)
	for _, name := range []string{"SSL_CERT_FILE", "SSL_CERT_DIR"} {
		cmd.Env = append(cmd.Env, name+"="+os.Getenv(name))
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID, Setsid: true}
	defer func() {
		for _, f := range cmd.ExtraFiles {
			_ = f.Close() // The gateway has its own copies.
		}
		if err != nil {
			err = fmt.Errorf("start the egress gateway: %w", err)
		}
	}()
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC|syscall.SOCK_NONBLOCK, 0)
	if err != nil {
		return err
	}
	near := os.NewFile(uintptr(pair[0]), "gateway")
	cmd.ExtraFiles = []*os.File{os.NewFile(uintptr(pair[1]), "shim")}
	err = errors.Join(os.MkdirAll(root, 0o755), w.host.Network.Do(func() error { return listen(cmd) }))
	if err == nil {
		err = w.host.Launch(cmd)
	}
	if err != nil {
		return errors.Join(err, near.Close())
	}

	g := &gateway{peer: calls.NewPeer(near), process: cmd.Process, exited: make(chan struct{}), grace: w.node.Deadline(finishDeadline)}
	w.gateway = g
	handlers := calls.Handlers{}
	protocol.Fetch.Handle(handlers, w.secrets.fetch)
	protocol.Report.Handle(handlers, func(r audit.Record) (protocol.Nothing, error) {
		w.Record(r)
		return protocol.Nothing{}, nil
	})
	go g.peer.Serve(handlers)
	go func() {
		defer close(g.exited)
		_ = cmd.Wait() // Any end is a failure, until the warden is closed.
		reason := cmd.ProcessState.String()
		if lines := output.Lines(); len(lines) > 0 {
			reason = lines[0]
		}
		g.ended = fmt.Errorf("the egress gateway ended (%s)", reason)
		w.fail(g.ended)
	}()
	return nil
}

// listen adds the gateway's sockets to its files, in the order of package protocol.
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

func (w *Enforcer) configureGateway() error {
	if w.gateway == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), w.node.Deadline(gatewayDeadline))
	defer cancel()
	if _, err := protocol.Configure.Call(ctx, w.gateway.peer, protocol.Config{
		Stack: w.stack, Addresses: w.addresses, PodsResolvers: w.resolvers.podsOwn,
		Placeholders: w.inUse, Roots: w.roots, DeadlineFactor: w.node.DeadlineFactor,
	}); err != nil {
		return fmt.Errorf("configure the egress gateway: %w", w.gateway.explain(err))
	}
	return nil
}

// explain replaces the failure of a call by the gateway's end, if that was its cause.
func (g *gateway) explain(err error) error {
	if !errors.Is(err, calls.ErrClosed) {
		return err
	}
	select {
	case <-g.exited:
		return g.ended
	case <-time.After(g.grace):
		return err
	}
}

func (g *gateway) stop(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, g.grace)
	defer cancel()
	_, _ = protocol.Finish.Call(ctx, g.peer, protocol.Nothing{}) // At worst the last byte counts are lost.
	_ = g.process.Kill()
	<-g.exited
}
