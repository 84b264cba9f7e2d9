package qemu

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"

	"github.com/agentvm/agentvm/internal/sys/tail"
)

type object = map[string]any

// monitor speaks QMP, one command at a time.
type monitor struct {
	conn       *net.UnixConn
	decoder    *json.Decoder
	negotiated bool
	migration  string // the status in the latest MIGRATION event
}

type message struct {
	Return json.RawMessage
	Error  *struct{ Desc string }
	Event  string
	Data   struct{ Status string }
}

func newMonitor(conn *net.UnixConn) *monitor {
	return &monitor{conn: conn, decoder: json.NewDecoder(io.LimitReader(conn, 16<<20))}
}

// run executes a command. If file is not nil, its descriptor is sent with the command.
func (m *monitor) run(ctx context.Context, command string, arguments object, file *os.File) error {
	if !m.negotiated {
		m.negotiated = true
		// QEMU discards input that arrives before its greeting.
		if _, err := m.next(ctx); err != nil {
			return err
		}
		if err := m.run(ctx, "qmp_capabilities", nil, nil); err != nil {
			return err
		}
	}
	request, err := json.Marshal(struct {
		Execute   string `json:"execute"`
		Arguments object `json:"arguments,omitempty"`
	}{command, arguments})
	if err != nil {
		return err
	}
	var rights []byte
	if file != nil {
		rights = syscall.UnixRights(int(file.Fd()))
	}
	if _, _, err := m.conn.WriteMsgUnix(request, rights, nil); err != nil {
		return fmt.Errorf("send %s to QEMU: %w", command, err)
	}
	for {
		switch reply, err := m.next(ctx); {
		case err != nil:
			return err
		case reply.Error != nil:
			return fmt.Errorf("QEMU refused %s: %s", command, tail.Printable(reply.Error.Desc))
		case reply.Return != nil:
			return nil
		}
	}
}

func (m *monitor) awaitMigration(ctx context.Context) error {
	defer func() { m.migration = "" }()
	for m.migration != "completed" {
		if m.migration == "failed" {
			return errors.New("QEMU could not transfer the VM's state")
		}
		if _, err := m.next(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (m *monitor) next(ctx context.Context) (reply message, err error) {
	defer context.AfterFunc(ctx, func() { _ = m.conn.Close() })()
	if err := m.decoder.Decode(&reply); err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return reply, fmt.Errorf("read QEMU's monitor: %w", err)
	}
	if reply.Event == "MIGRATION" {
		m.migration = reply.Data.Status
	}
	return reply, nil
}
