package enforcer

import (
	"errors"
	"fmt"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/host/capture"
)

// captureSize is the size at which a policy's capture file is rotated.
const captureSize = 32 << 20

// setCapture starts or stops the capture that a policy asks for. Starting needs a thread in the namespace.
func (e *Enforcer) setCapture(wanted bool) error {
	if stop := e.stopCapture; !wanted && stop != nil {
		e.stopCapture = nil
		return stop()
	}
	if !wanted || e.stopCapture != nil {
		return nil
	}
	file, err := e.log.Open(audit.CaptureFile, captureSize, capture.Header())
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
	e.stopCapture = func() error {
		tap.Stop()
		<-done
		return file.Close()
	}
	return nil
}
