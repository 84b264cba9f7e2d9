package agent

import (
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/mdlayher/vsock"

	"github.com/agentvm/agentvm/agent/quiet"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/internal/wire/mux"
	"github.com/agentvm/agentvm/internal/wire/stream"
)

// link routes the host's connections by channel. As a net.Listener, it yields the control connections.
type link struct {
	control chan net.Conn

	mu      sync.Mutex
	streams map[uint32]*stream.Stream // guarded by mu
}

func newLink() *link {
	return &link{control: make(chan net.Conn), streams: map[uint32]*stream.Stream{}}
}

func (l *link) Accept() (net.Conn, error) { return <-l.control, nil }
func (l *link) Close() error              { return nil }
func (l *link) Addr() net.Addr            { return &vsock.Addr{Port: wire.VsockPort} }

// stream returns a channel's stream. The host connects a channel and names it in a call concurrently, so whichever arrives first
// creates the stream. The stream lasts until the host closes it.
func (l *link) stream(channel uint32) *stream.Stream {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := l.streams[channel]
	if s == nil {
		s = stream.New()
		l.streams[channel] = s
		go func() {
			<-s.Done()
			l.mu.Lock()
			defer l.mu.Unlock()
			if l.streams[channel] == s {
				delete(l.streams, channel)
			}
		}()
	}
	return s
}

// reset frees every channel for a new host. The caller closes the returned streams once nothing uses them.
func (l *link) reset() (previous map[uint32]*stream.Stream) {
	l.mu.Lock()
	defer l.mu.Unlock()
	previous, l.streams = l.streams, map[uint32]*stream.Stream{}
	return previous
}

func (l *link) route(conn net.Conn) {
	switch channel, err := wire.ReadChannel(conn); {
	case err != nil:
		_ = conn.Close()
	case channel == wire.ControlChannel:
		l.control <- conn
	default:
		l.stream(channel).Attach(conn)
	}
}

// listen accepts connections until the transport fails.
func (l *link) listen() error {
	if os.Getenv(wire.SerialLinkEnv) == "1" {
		port, err := openSerialPort()
		if err != nil {
			return err
		}
		return mux.Serve(port, l.route)
	}
	listener, err := vsock.ListenContextID(^uint32(0), wire.VsockPort, nil)
	if err != nil {
		return err
	}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		raw, err := conn.(*vsock.Conn).SyscallConn()
		if err != nil {
			return err
		}
		go l.route(quietConn{conn, quiet.File{Raw: raw}})
	}
}

type quietConn struct {
	net.Conn
	file quiet.File
}

func (c quietConn) Read(p []byte) (int, error)  { return c.file.Read(p) }
func (c quietConn) Write(p []byte) (int, error) { return c.file.Write(p) }

// serialRetry is the polling interval for the serial port. The driver announces the port, and then the host's connection, some
// time after the agent starts. Both waits end before the boot cache saves the guest.
const serialRetry = 5 * time.Millisecond

type serialPort struct{ quiet.File }

func openSerialPort() (serialPort, error) {
	for {
		if ports, _ := filepath.Glob("/dev/vport*"); len(ports) > 0 {
			f, err := os.OpenFile(ports[0], os.O_RDWR, 0)
			if err != nil {
				return serialPort{}, err
			}
			raw, err := f.SyscallConn()
			return serialPort{quiet.File{Raw: raw}}, err
		}
		time.Sleep(serialRetry)
	}
}

func (p serialPort) Read(b []byte) (int, error) {
	for {
		if n, err := p.File.Read(b); !errors.Is(err, io.EOF) {
			return n, err
		}
		time.Sleep(serialRetry)
	}
}
