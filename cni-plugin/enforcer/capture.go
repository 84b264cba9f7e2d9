package enforcer

import (
	"errors"
	"fmt"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/host/capture"
)

// captureSize is that of each part of a policy's capture.
const captureSize = 32 << 20

// setCapture starts or stops the capture that a policy asks for. Starting needs a thread in the namespace.
func (e *Enforcer) setCapture(wanted bool) error {
	if running := e.capture; !wanted && running != nil {
		e.capture = nil
		return running.Close()
	}
	if !wanted || e.capture != nil {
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
	e.capture = closerFunc(func() error {
		tap.Stop()
		<-done
		return file.Close()
	})
	return nil
}
