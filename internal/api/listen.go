package api

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/agentvm/agentvm/internal/api/config"
	"github.com/agentvm/agentvm/internal/api/openai"
)

// Listen listens on s.Listen, and returns the address to give to clients: a base URL, or unix:PATH.
func Listen(s *config.Settings) (listener net.Listener, address string, err error) {
	if path, ok := strings.CutPrefix(s.Listen, "unix:"); ok {
		listener, err = listenUnix(path)
		return listener, s.Listen, err
	}
	host, port, err := net.SplitHostPort(s.Listen)
	if err != nil || port == "" {
		return nil, "", fmt.Errorf("%q is neither unix:PATH nor HOST:PORT, such as 127.0.0.1:8080", s.Listen)
	}
	host = cmp.Or(host, "127.0.0.1")
	if s.TLSCert == "" && !s.AllowPlainHTTP && !config.IsLoopback(host) {
		return nil, "", fmt.Errorf("tokens would cross the network in the clear on %s: set tls_cert and tls_key, or allow_plain_http = true", s.Listen)
	}
	cert := &certificate{certFile: s.TLSCert, keyFile: s.TLSKey}
	if s.TLSCert != "" {
		if _, err := cert.get(nil); err != nil {
			return nil, "", fmt.Errorf("read tls_cert and tls_key: %w", err)
		}
	}
	if listener, err = net.Listen("tcp", net.JoinHostPort(host, port)); err != nil {
		return nil, "", err
	}
	if s.TLSCert == "" {
		return listener, "http://" + listener.Addr().String() + openai.Base, nil
	}
	// Only HTTP/1.1 is offered: WebSockets need it, and withStallLimit sets the connection's deadlines.
	return tls.NewListener(listener, &tls.Config{GetCertificate: cert.get, MinVersion: tls.VersionTLS12}), "https://" + listener.Addr().String() + openai.Base, nil
}

func listenUnix(path string) (net.Listener, error) {
	// An abstract socket is refused because it has no file permissions.
	if path == "" || path[0] == '@' {
		return nil, errors.New("unix: must be followed by the path of a file")
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o711); err != nil {
		return nil, err
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
		conn, err := net.Dial("unix", path)
		if err == nil {
			return nil, errors.Join(fmt.Errorf("another server listens on %s", path), conn.Close())
		}
		if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(path) // A killed server left the socket. If the removal fails, so does Listen.
		}
	}
	// Linux creates the file with the socket's mode, so other users can never open it.
	private := net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) error {
		var err error
		return errors.Join(socket.Control(func(fd uintptr) { err = syscall.Fchmod(int(fd), 0o600) }), err)
	}}
	return private.Listen(context.Background(), "unix", path)
}

// certificate reloads the key pair when the certificate's file changes. It serves the old pair until the two files match.
type certificate struct {
	certFile, keyFile string

	mu       sync.Mutex
	pair     *tls.Certificate // guarded by mu
	modified time.Time        // guarded by mu
}

func (c *certificate) get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	info, err := os.Stat(c.certFile)
	if err == nil && !info.ModTime().Equal(c.modified) {
		var pair tls.Certificate
		if pair, err = tls.LoadX509KeyPair(c.certFile, c.keyFile); err == nil {
			c.pair, c.modified = &pair, info.ModTime()
		}
	}
	if c.pair == nil {
		return nil, err
	}
	return c.pair, nil
}

// Serve serves requests until ctx ends, and then gives those in progress a few seconds to finish.
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	requests, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	server := &http.Server{
		Handler: s, BaseContext: func(net.Listener) context.Context { return requests }, ConnContext: withConn, ConnState: s.conns.track,
		ReadHeaderTimeout: min(10*time.Second, time.Duration(s.gate.Settings.Limits.Stall)), IdleTimeout: 2 * time.Minute,
		MaxHeaderBytes: 32 << 10, ErrorLog: slog.NewLogLogger(s.gate.Log.Handler(), slog.LevelWarn),
	}
	defer s.openai.Close()
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	// Requests that outlast the first grace period are cancelled. The second period lets them kill their commands.
	for range 2 {
		grace, stop := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
		_ = server.Shutdown(grace) // Close, below, ends any connection that remains.
		stop()
		cancel()
	}
	return server.Close()
}
