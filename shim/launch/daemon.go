package launch

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	bootstrap "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	task "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/proto"

	"github.com/agentvm/agentvm/internal/sandbox/ocispec"
	"github.com/agentvm/agentvm/internal/sys/lean"
	"github.com/agentvm/agentvm/shim"
	"github.com/agentvm/agentvm/shim/events"
)

const (
	// Files in the bundle. containerd 1.7 finds a running shim by addressFile, and copies logFIFO to its log.
	addressFile = "address"
	logFIFO     = "log"

	defaultSocketDir = "/run/containerd/s"
	listenerFD       = 3
)

// start prints the address of the container's shim: the pod's shim, or else a new shim that it leaves running. It must write
// nothing to stderr, which containerd would read as part of the address.
func (in invocation) start() error {
	pod, owner := ocispec.PodOfBundle("."), in.id
	if pod.Joins {
		owner = pod.ID
	}
	path := filepath.Join(in.socketDir(), fmt.Sprintf("%x", sha256.Sum256([]byte(filepath.Join(in.address, in.namespace, owner)))))
	address := "unix://" + path
	if err := os.WriteFile(addressFile, []byte(address), 0o644); err != nil {
		return err
	}
	if !pod.Joins {
		if err := in.spawn(path); err != nil {
			return err
		}
	} else if _, err := os.Stat(path); err != nil {
		return fmt.Errorf("the container is to join the pod %s, which has no VM", pod.ID)
	}
	_, err := fmt.Print(address)
	return err
}

// spawn starts the shim before it creates the socket's file. containerd kills this process if its client goes away, and then only
// the shim can remove that file.
func (in invocation) spawn(path string) error {
	fd, err := syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	socket := os.NewFile(uintptr(fd), "listener")
	defer socket.Close() //nolint:errcheck // The shim has its own copy.
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.Command(self, "-namespace", in.namespace, "-id", in.id, fmt.Sprint("-debug=", in.debug), "serve")
	cmd.Env = append(os.Environ(), lean.Env(4)...)
	cmd.ExtraFiles, cmd.SysProcAttr = []*os.File{socket}, &syscall.SysProcAttr{Setsid: true}
	// Opening the FIFO for reading too keeps it writable while containerd restarts.
	if logs, err := os.OpenFile(logFIFO, os.O_RDWR, 0); err == nil {
		cmd.Stderr = logs
	}
	// The shim waits for EOF on stdin, which tells it that the socket is listening.
	input, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	defer input.Close() //nolint:errcheck // Nothing is written.
	if err := cmd.Start(); err != nil {
		return err
	}
	if err := listen(fd, path); err != nil {
		return fmt.Errorf("listen for containerd: %w", err)
	}
	return nil
}

// socketDir returns the socket directory that containerd asks for on stdin. Before 2.3 it sends other input, and gets the
// default.
func (in invocation) socketDir() string {
	var params bootstrap.BootstrapParams
	input, _ := io.ReadAll(os.Stdin) // Unreadable input gets the default too.
	if proto.Unmarshal(input, &params) == nil && params.InstanceID == in.id && params.GetSocketDir() != "" {
		return params.GetSocketDir()
	}
	return defaultSocketDir
}

// listen replaces any socket at path: containerd starts no second shim for a container whose shim is running.
func listen(socket int, path string) error {
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.RemoveAll(path)); err != nil {
		return err
	}
	if err := syscall.Bind(socket, &syscall.SockaddrUnix{Name: path}); err != nil {
		return err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return err
	}
	return syscall.Listen(socket, syscall.SOMAXCONN)
}

func removeSocket(bundle string) {
	if address, err := os.ReadFile(filepath.Join(bundle, addressFile)); err == nil {
		_ = os.Remove(strings.TrimPrefix(string(address), "unix://")) // It may be gone already.
	}
}

// serve answers containerd until it is told to shut down.
func (in invocation) serve() error {
	lean.Forget()
	log.L = log.L.WithFields(log.Fields{"runtime": Runtime, "namespace": in.namespace, "id": in.id})
	log.L.Logger.SetFormatter(&logrus.TextFormatter{TimestampFormat: log.RFC3339NanoFixed, FullTimestamp: true})
	if in.debug {
		log.L.Logger.SetLevel(log.DebugLevel)
	}
	// Like runc's shim, survive a SIGTERM sent to all of containerd's processes. Children would inherit signal.Ignore.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGPIPE)

	// If start was killed before it listened, the first Accept fails.
	_, _ = io.Copy(io.Discard, os.Stdin)
	socket := os.NewFile(listenerFD, "listener")
	listener, err := net.FileListener(socket)
	if err := errors.Join(err, socket.Close()); err != nil {
		return err
	}
	// Remove the socket by its path, because a pod's shim may outlive its bundle, and only if no later shim has replaced it.
	path := listener.Addr().String()
	original, _ := os.Stat(path)
	defer func() {
		if now, err := os.Stat(path); err == nil && os.SameFile(original, now) {
			_ = os.Remove(path)
		}
	}()
	var created atomic.Bool
	server, err := ttrpc.NewServer(ttrpc.WithServerHandshaker(ttrpc.UnixSocketRequireSameUser()), ttrpc.WithUnaryServerInterceptor(
		func(ctx context.Context, unmarshal ttrpc.Unmarshaler, info *ttrpc.UnaryServerInfo, method ttrpc.Method) (any, error) {
			response, err := convertErrors(ctx, unmarshal, info, method)
			if err == nil && strings.HasSuffix(info.FullMethod, "/Create") {
				created.Store(true)
			}
			return response, err
		}))
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancelCause(context.Background())
	service := shim.New(in.namespace, events.New(os.Getenv("TTRPC_ADDRESS"), in.namespace), func() { stop(nil) })
	task.RegisterTTRPCTaskService(server, service)
	go func() { stop(server.Serve(context.Background(), listener)) }()
	// If its client goes away during start, containerd removes the bundle and may never call.
	go func() {
		for ; !created.Load(); time.Sleep(time.Second) {
			if _, err := os.Stat(addressFile); errors.Is(err, os.ErrNotExist) {
				service.ShutDownIfEmpty()
			}
		}
	}()
	<-ctx.Done()
	// containerd accepts a closed connection as the reply to Shutdown.
	if err := context.Cause(ctx); err != context.Canceled {
		return err
	}
	return nil
}

func convertErrors(ctx context.Context, unmarshal ttrpc.Unmarshaler, info *ttrpc.UnaryServerInfo, method ttrpc.Method) (any, error) {
	response, err := method(ctx, unmarshal)
	log.L.WithError(err).Debug(info.FullMethod)
	return response, errgrpc.ToGRPC(err)
}
