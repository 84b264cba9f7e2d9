package firecracker

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/textproto"
	"strconv"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/sys/tail"
	"github.com/agentvm/agentvm/internal/wire"
)

// retry paces the waits for a guest that is still booting. A restored guest is listening already.
const retry = 25 * time.Millisecond

// connect tries until it succeeds. Firecracker logs a line when its API is up, which ends the wait at once.
func (v *vm) connect(ctx context.Context, socket string, greet func(*net.UnixConn) error) (*net.UnixConn, error) {
	ctx, cancel := v.process.Watch(ctx)
	defer cancel()
	for {
		conn, err := v.jail.dial(socket)
		if err == nil {
			if err = during(ctx, conn, func() error { return greet(conn) }); err == nil {
				return conn, nil
			}
			_ = conn.Close()
		}
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-v.process.Wrote():
		case <-time.After(retry):
		}
	}
}

// during interrupts an exchange on conn when ctx ends.
func during(ctx context.Context, conn net.Conn, exchange func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err := exchange()
	if !stop() {
		return context.Cause(ctx)
	}
	return err
}

func (v *vm) Dial(ctx context.Context) (*net.UnixConn, error) {
	return v.connect(ctx, vsockSocket, func(conn *net.UnixConn) error {
		if _, err := fmt.Fprintf(conn, "CONNECT %d\n", wire.VsockPort); err != nil {
			return err
		}
		// The agent says nothing until it has read a channel number, so buffering loses nothing.
		reply, err := bufio.NewReaderSize(conn, 32).ReadSlice('\n')
		if err == nil && !strings.HasPrefix(string(reply), "OK ") {
			return fmt.Errorf("vsock answered %q", reply)
		}
		return err
	})
}

// call makes one API request. The few that we need are plain enough to spare the shim an HTTP client.
func (v *vm) call(ctx context.Context, method, path string, request object) error {
	body, err := json.Marshal(request)
	if err != nil {
		return err
	}
	conn, err := v.connect(ctx, apiSocket, func(*net.UnixConn) error { return nil })
	if err != nil {
		return err
	}
	defer conn.Close() //nolint:errcheck // The answer has been read by then.
	err = during(ctx, conn, func() error {
		const format = "%s %s HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
		if _, err := fmt.Fprintf(conn, format, method, path, len(body), body); err != nil {
			return err
		}
		return readAnswer(conn)
	})
	if err != nil {
		return fmt.Errorf("%s %s to Firecracker: %w", method, path, err)
	}
	return nil
}

// readAnswer returns the fault in a response, if there is one.
func readAnswer(conn io.Reader) error {
	r := textproto.NewReader(bufio.NewReader(io.LimitReader(conn, 64<<10)))
	status, err := r.ReadLine()
	if err != nil {
		return err
	}
	header, err := r.ReadMIMEHeader()
	if err != nil {
		return err
	}
	if _, code, _ := strings.Cut(status, " "); strings.HasPrefix(code, "2") {
		return nil
	}
	fault := struct {
		Message string `json:"fault_message"`
	}{status}
	length, _ := strconv.ParseInt(header.Get("Content-Length"), 10, 64)
	_ = json.NewDecoder(io.LimitReader(r.R, length)).Decode(&fault) // Without a body, the status line says it.
	return fmt.Errorf("%s", tail.Printable(fault.Message))
}
