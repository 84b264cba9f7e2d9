package warden

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/calls"
	"github.com/agentvm/agentvm/internal/capture"
)

// captureSize is that of each part of a policy's capture.
const captureSize = 32 << 20

// shortPath calls use with a name for path that fits a socket's address.
func shortPath(path string, use func(*net.UnixAddr) error) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(use(&net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path))}), dir.Close())
}

// listenForOperators serves a socket in a directory that only root can enter.
func (w *Warden) listenForOperators() error {
	if err := errors.Join(os.MkdirAll(filepath.Dir(w.host.Socket), 0o700), os.RemoveAll(w.host.Socket)); err != nil {
		return err
	}
	return shortPath(w.host.Socket, func(address *net.UnixAddr) error {
		listener, err := net.ListenUnix("unix", address)
		if err != nil {
			return err
		}
		listener.SetUnlinkOnClose(false)
		w.control = listener
		handlers := calls.Handlers{}
		protocol.SetPolicy.Handle(handlers, w.setPolicy)
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				go calls.NewPeer(conn).Serve(handlers)
			}
		}()
		return os.Chmod(w.host.Socket, 0o600)
	})
}

// SetPolicy asks the warden at a socket to put a policy in force, and returns its notes.
func SetPolicy(ctx context.Context, socket, name string) (notes []string, err error) {
	err = shortPath(socket, func(address *net.UnixAddr) error {
		conn, err := net.DialUnix("unix", nil, address)
		if err != nil {
			return errors.New("its shim does not answer")
		}
		defer conn.Close() //nolint:errcheck // The answer has been read.
		peer := calls.NewPeer(conn)
		go peer.Serve(nil)
		notes, err = protocol.SetPolicy.Call(ctx, peer, name)
		return err
	})
	return notes, err
}

// setCapture starts or stops the capture that a policy asks for. Starting needs a thread in the namespace.
func (w *Warden) setCapture(wanted bool) error {
	if running := w.capture; !wanted && running != nil {
		w.capture = nil
		return running.Close()
	}
	if !wanted || w.capture != nil {
		return nil
	}
	file, err := w.log.Open(audit.CaptureFile, captureSize, capture.Header())
	if err != nil {
		return fmt.Errorf("start the capture: %w", err)
	}
	tap, err := capture.Open()
	if err != nil {
		return errors.Join(err, file.Close())
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		if lost, err := tap.Run(file); err != nil || lost > 0 {
			log.L.WithError(err).Warnf("the capture is incomplete: %d packets came too fast", lost)
		}
	}()
	w.capture = closerFunc(func() error {
		tap.Stop()
		<-done
		return file.Close()
	})
	return nil
}
