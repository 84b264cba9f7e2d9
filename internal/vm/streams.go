package vm

import (
	"context"
	"errors"
	"maps"
	"net"

	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/internal/wire/stream"
)

// dial returns a connection for a channel. The caller holds the gate.
func (m *Machine) dial(ctx context.Context, channel uint32) (*net.UnixConn, error) {
	conn, err := m.open(ctx)
	if err != nil {
		return nil, err
	}
	if err := wire.WriteChannel(conn, channel); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

func (m *Machine) open(ctx context.Context) (*net.UnixConn, error) {
	if spare := m.takeSpare(); spare != nil {
		return spare, nil
	}
	defer m.trips.begin(ctx)()
	ctx, cancel := context.WithTimeout(ctx, m.callDeadline)
	defer cancel()
	return m.current().Dial(ctx)
}

func (m *Machine) takeSpare() (spare *net.UnixConn) {
	m.mu.Lock()
	defer m.mu.Unlock()
	spare, m.spare = m.spare, nil
	return spare
}

// ConnectFiles gives attach a connection to wire.FilesChannel, now and after each wake.
func (m *Machine) ConnectFiles(ctx context.Context, attach func(*net.UnixConn) error) error {
	done, err := m.use()
	if err != nil {
		return err
	}
	defer done()
	m.mu.Lock()
	m.attachFiles = attach
	m.mu.Unlock()
	return m.connectFiles(ctx, attach)
}

func (m *Machine) connectFiles(ctx context.Context, attach func(*net.UnixConn) error) error {
	conn, err := m.dial(ctx, wire.FilesChannel)
	if err != nil {
		return err
	}
	return errors.Join(attach(conn), conn.Close())
}

// NewStream returns a stream and its channel at once, and connects it in the background, beside the call that
// names it. If the guest does not take the connection, the stream is closed. Writing to it wakes the machine.
func (m *Machine) NewStream() (*stream.Stream, uint32) {
	s := stream.New()
	s.OnUse = func(needsPeer bool) {
		if m.uses.Add(1); needsPeer {
			m.Rouse()
		}
	}
	m.mu.Lock()
	channel := wire.FirstStdioChannel + m.channels
	m.channels++
	m.mu.Unlock()
	go func() {
		if m.connectStream(s, channel) != nil {
			_ = s.Close()
		}
		// The guest hears at the next wake of a stream that is closed while it sleeps.
		if <-s.Done(); !m.resting.Load() {
			m.forget(channel)
		}
	}()
	return s, channel
}

func (m *Machine) connectStream(s *stream.Stream, channel uint32) error {
	done, err := m.use()
	if err != nil {
		return err
	}
	defer done()
	defer m.hold()()
	conn, err := m.dial(Aside(context.Background()), channel)
	if err != nil {
		return err
	}
	s.Attach(conn)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.streams[channel] = s
	return nil
}

func (m *Machine) forget(channel uint32) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.streams, channel)
}

// connect begins a session, and continues every stream. The caller holds the gate.
func (m *Machine) connect(ctx context.Context) error {
	conn, err := m.dial(ctx, wire.ControlChannel)
	if err != nil {
		return err
	}
	m.control.replace(conn)
	m.mu.Lock()
	streams, attachFiles := maps.Clone(m.streams), m.attachFiles
	m.mu.Unlock()
	for channel, s := range streams {
		if conn, err = m.dial(ctx, channel); err != nil {
			return err
		}
		s.Attach(conn)
	}
	if attachFiles == nil {
		return nil
	}
	return m.connectFiles(ctx, attachFiles)
}

// forgetClosed drops the streams that were closed while the machine was resting.
func (m *Machine) forgetClosed() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for channel, s := range m.streams {
		select {
		case <-s.Done():
			delete(m.streams, channel)
		default:
		}
	}
}
