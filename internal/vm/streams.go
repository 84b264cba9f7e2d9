package vm

import (
	"context"
	"errors"
	"maps"
	"net"

	"golang.org/x/sync/errgroup"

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
	if conn := m.takeDialedAhead(); conn != nil {
		return conn, nil
	}
	defer m.trips.begin(ctx)()
	ctx, cancel := context.WithTimeout(ctx, m.callDeadline)
	defer cancel()
	return m.current().Dial(ctx)
}

func (m *Machine) takeDialedAhead() (conn *net.UnixConn) {
	m.mu.Lock()
	defer m.mu.Unlock()
	conn, m.dialedAhead = m.dialedAhead, nil
	return conn
}

// ConnectFiles gives attach a connection to one of the file server's channels, now and after each wake. It does nothing if the
// channel is connected already.
func (m *Machine) ConnectFiles(ctx context.Context, channel uint32, attach func(*net.UnixConn) error) error {
	done, err := m.use()
	if err != nil {
		return err
	}
	defer done()
	m.mu.Lock()
	_, connected := m.attachers[channel]
	m.attachers[channel] = attach
	m.mu.Unlock()
	if connected {
		return nil
	}
	return m.connectFiles(ctx, channel, attach)
}

func (m *Machine) connectFiles(ctx context.Context, channel uint32, attach func(*net.UnixConn) error) error {
	conn, err := m.dial(ctx, channel)
	if err != nil {
		return err
	}
	return errors.Join(attach(conn), conn.Close())
}

// NewStream returns a stream and its channel at once, and connects it in the background, in parallel with the call
// that names the channel. If the guest does not take the connection, the stream is closed. Writing to it wakes the machine.
func (m *Machine) NewStream() (*stream.Stream, uint32) {
	s := stream.New()
	s.OnUse = func(needsPeer bool) {
		m.uses.Add(1)
		if needsPeer {
			m.WakeSoon()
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
		<-s.Done()
		// A stream that closes during a suspend is kept until the next wake, which tells the guest.
		if !m.State().Asleep() {
			m.forget(channel)
		}
	}()
	return s, channel
}

func (m *Machine) connectStream(s *stream.Stream, channel uint32) error {
	done, err := m.useOnceAwake(s.Done()) // The call that names the channel wakes the machine. A late connect must not undo a Detain.
	if err != nil {
		return err
	}
	defer done()
	defer m.run()()
	conn, err := m.dial(Background(context.Background()), channel)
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

// connect dials the control channel, and reconnects every stream and the file server. The caller holds the gate.
func (m *Machine) connect(ctx context.Context) error {
	conn, err := m.dial(ctx, wire.ControlChannel)
	if err != nil {
		return err
	}
	m.control.replace(conn)
	m.mu.Lock()
	streams, attachers := maps.Clone(m.streams), maps.Clone(m.attachers)
	m.mu.Unlock()
	for channel, s := range streams {
		if conn, err = m.dial(ctx, channel); err != nil {
			return err
		}
		s.Attach(conn)
	}
	var all errgroup.Group
	for channel, attach := range attachers {
		all.Go(func() error { return m.connectFiles(ctx, channel, attach) })
	}
	return all.Wait()
}

// forgetClosedStreams drops the streams that were closed while the machine was asleep.
func (m *Machine) forgetClosedStreams() {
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
