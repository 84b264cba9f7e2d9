package control

import (
	"context"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/ttrpc"

	"github.com/agentvm/agentvm/internal/sys/rpc"
)

func TestSocketOutlastsAShortageOfDescriptors(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	t.Chdir(t.TempDir())
	handlers := rpc.Handlers{}
	RoundTrips.Handle(handlers, func(rpc.Nothing) (int, error) { return 4, nil })
	listener, err := Listen("control.sock", handlers)
	must(err)
	defer listener.Close() //nolint:errcheck // The test is over.

	client, err := syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	must(err)
	var limit syscall.Rlimit
	must(syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	must(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 0, Max: limit.Max}))
	err = syscall.Connect(client, &syscall.SockaddrUnix{Name: "control.sock"})
	time.Sleep(200 * time.Millisecond) // Accept fails meanwhile.
	must(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit))
	must(err)

	file := os.NewFile(uintptr(client), "client")
	conn, err := net.FileConn(file)
	must(err)
	must(file.Close())
	defer conn.Close() //nolint:errcheck // The test is over.
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	if got, err := RoundTrips.Call(ctx, ttrpc.NewClient(conn), rpc.Nothing{}); got != 4 {
		t.Errorf("got %d and %v", got, err)
	}
}
