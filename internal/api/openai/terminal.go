package openai

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"time"

	"github.com/coder/websocket"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/tenant"
	"github.com/agentvm/agentvm/internal/api/tokens"
)

const terminalProtocol = "agentvm.terminal"

var errTerminalMessage = errors.New(`a text message must be JSON of type "input", or "resize" with rows and columns`)

func openTerminal(c call) (any, error) {
	if !strings.EqualFold(c.r.Header.Get("Upgrade"), "websocket") {
		return nil, backend.Invalid("a terminal needs a WebSocket")
	}
	query := c.r.URL.Query()
	rows, badRows := number("rows", query.Get("rows"), 24, 1, math.MaxUint16)
	columns, badColumns := number("columns", query.Get("columns"), 80, 1, math.MaxUint16)
	if err := cmp.Or(badRows, badColumns); err != nil {
		return nil, err
	}
	spec := backend.TerminalSpec{Dir: query.Get("cwd"), Rows: uint16(rows), Columns: uint16(columns)}
	if command := query.Get("command"); command != "" {
		spec.Argv = tenant.Shell(command)
	}
	return nil, c.account.UseTerminal(c.r.Context(), c.container(), spec, func(ctx context.Context, terminal backend.Terminal) {
		// The server has already checked the origin.
		conn, err := websocket.Accept(c.w, c.r, &websocket.AcceptOptions{Subprotocols: []string{terminalProtocol}, InsecureSkipVerify: true})
		if err != nil {
			return // Accept has written the error response.
		}
		conn.SetReadLimit(int64(c.limits().Body))
		session := terminalSession{conn, terminal, time.Duration(c.limits().Stall)}
		session.run(ctx)
	})
}

type terminalSession struct {
	conn     *websocket.Conn
	terminal backend.Terminal
	stall    time.Duration
}

func (t terminalSession) run(ctx context.Context) {
	// The library drops the connection when a context ends, so its context must last until the close reason has been sent.
	socketCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	ended := make(chan error, 3)
	for _, pump := range []func(context.Context) error{t.copyOutput, t.copyInput, t.ping} {
		go func() { ended <- pump(socketCtx) }()
	}
	var err error
	select {
	case err = <-ended:
	case <-ctx.Done():
	}
	status, reason := websocket.StatusInternalError, "the terminal failed"
	switch {
	case errors.Is(context.Cause(ctx), tenant.ErrPayment):
		status, reason = websocket.StatusPolicyViolation, tenant.ErrPayment.Error()
	case errors.Is(context.Cause(ctx), tokens.ErrRevoked):
		status, reason = websocket.StatusPolicyViolation, tokens.ErrRevoked.Error()
	case ctx.Err() != nil:
		status, reason = websocket.StatusGoingAway, "the server is stopping"
	case err == nil:
		status, reason = websocket.StatusNormalClosure, ""
	case err == errTerminalMessage:
		status, reason = websocket.StatusUnsupportedData, err.Error()
	}
	_ = t.conn.Close(status, reason) // The client may have gone.
}

func (t terminalSession) send(ctx context.Context, kind websocket.MessageType, data []byte) error {
	ctx, cancel := context.WithTimeout(ctx, t.stall)
	defer cancel()
	return t.conn.Write(ctx, kind, data)
}

// copyOutput returns nil once the program has exited.
func (t terminalSession) copyOutput(ctx context.Context) error {
	buffer := make([]byte, 16<<10)
	for {
		n, err := t.terminal.Read(buffer)
		if n > 0 {
			if err := t.send(ctx, websocket.MessageBinary, buffer[:n]); err != nil {
				return err
			}
		}
		if err == io.EOF {
			return t.send(ctx, websocket.MessageText, fmt.Appendf(nil, `{"type":"exit","exit_code":%d}`, t.terminal.ExitCode()))
		} else if err != nil {
			return err
		}
	}
}

// copyInput ignores the terminal's errors: they mean that the program has exited, and copyOutput must still send the last output.
func (t terminalSession) copyInput(ctx context.Context) error {
	for {
		kind, data, err := t.conn.Read(ctx)
		if err != nil {
			return err
		}
		var m struct {
			Type, Text    string
			Rows, Columns uint16
		}
		switch {
		case kind == websocket.MessageBinary:
			_, _ = t.terminal.Write(data)
		case json.Unmarshal(data, &m) != nil:
			return errTerminalMessage
		case m.Type == "input":
			_, _ = io.WriteString(t.terminal, m.Text)
		case m.Type == "resize" && m.Rows > 0 && m.Columns > 0:
			_ = t.terminal.Resize(m.Rows, m.Columns)
		default:
			return errTerminalMessage
		}
	}
}

// ping detects a client that has vanished, whose terminal would otherwise keep the sandbox awake for ever.
func (t terminalSession) ping(ctx context.Context) (err error) {
	for err == nil {
		select {
		case <-time.After(t.stall):
			answer, cancel := context.WithTimeout(ctx, 4*t.stall)
			err = t.conn.Ping(answer)
			cancel()
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}
