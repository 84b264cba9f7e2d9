//go:build e2e

// Command hostile takes the agent's place in a test's guest, as a workload that had taken over its VM might.
//
// It runs no container. It reports success for each call. An exec names one of its acts, which prints how the host responded. A
// container whose program is not sleep exits at once.
package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mdlayher/vsock"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/agent/netconf"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/internal/wire/mux"
	"github.com/agentvm/agentvm/internal/wire/stream"
)

var (
	netns *netconf.Netns
	// port is nil in a guest that has vsock.
	port *os.File
	// deaf stops all reading from the host.
	deaf     atomic.Bool
	channels sync.Map
)

func main() {
	if os.Getpid() != 1 {
		fmt.Fprintln(os.Stderr, "this program runs only as the first process of a test's guest")
		os.Exit(1)
	}
	for dir, kind := range map[string]string{"/proc": "proc", "/sys": "sysfs", "/dev": "devtmpfs", "/run": "tmpfs"} {
		check(unix.Mount(kind, dir, kind, 0, ""))
	}
	check(unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1 << 16, Max: 1 << 16}))
	netns = must(netconf.Prepare(wire.NetnsPath))
	if os.Getenv(wire.SerialLinkEnv) == "1" {
		for ; port == nil; time.Sleep(5 * time.Millisecond) {
			if ports, _ := filepath.Glob("/dev/vport*"); len(ports) > 0 {
				port = must(os.OpenFile(ports[0], os.O_RDWR, 0))
			}
		}
		check(mux.Serve(serialPort{port}, sort))
	}
	for listener := must(vsock.ListenContextID(^uint32(0), wire.VsockPort, nil)); ; {
		go sort(connection{must(listener.Accept())})
	}
}

// check ends the VM on an error, which the host then reports.
func check(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "agent:", err)
		os.Exit(1)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func stopIf(flag *atomic.Bool) {
	for flag.Load() {
		time.Sleep(time.Hour)
	}
}

type serialPort struct{ *os.File }

// Read waits while no host is connected.
func (p serialPort) Read(b []byte) (int, error) {
	for ; ; time.Sleep(5 * time.Millisecond) {
		stopIf(&deaf)
		if n, err := p.File.Read(b); !errors.Is(err, io.EOF) {
			return n, err
		}
	}
}

type connection struct{ net.Conn }

func (c connection) Read(b []byte) (int, error) {
	stopIf(&deaf)
	return c.Conn.Read(b)
}

// channel is a stream, with access to the raw connection beneath its framing.
type channel struct {
	*stream.Stream
	conns chan net.Conn
}

func channelOf(number uint32) channel {
	c, _ := channels.LoadOrStore(number, channel{stream.New(), make(chan net.Conn, 1)})
	return c.(channel)
}

func sort(conn net.Conn) {
	switch number, err := wire.ReadChannel(conn); {
	case err != nil:
		_ = conn.Close()
	case number == wire.ControlChannel:
		serveCalls(conn)
	default:
		c := channelOf(number)
		c.Attach(conn)
		select {
		case c.conns <- conn:
		default:
		}
	}
}
