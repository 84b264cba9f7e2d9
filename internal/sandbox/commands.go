package sandbox

import (
	"fmt"
	"slices"
	"time"

	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

// listenForCommands serves the control socket until the sandbox stops.
func (s *Sandbox) listenForCommands() (err error) {
	h, none := rpc.Handlers{}, rpc.Nothing{}
	control.Suspend.Handle(h, func(until time.Time) (rpc.Nothing, error) { return none, s.Suspend(until) })
	control.Detain.Handle(h, func(rpc.Nothing) (rpc.Nothing, error) { return none, s.Detain() })
	control.Resume.Handle(h, func(rpc.Nothing) (rpc.Nothing, error) { return none, s.Wake() })
	control.SaveTemplate.Handle(h, func(to control.Template) (rpc.Nothing, error) { return none, s.SaveTemplate(to) })
	control.SetPolicy.Handle(h, s.SetPolicy)
	control.RoundTrips.Handle(h, func(rpc.Nothing) (int, error) { return s.RoundTrips() })
	s.control, err = control.Listen(inventory.ControlSocket(s.plan.Footprint.Record), h)
	return err
}

// requireStarted refuses a command unless the primary container is running or paused.
func (s *Sandbox) requireStarted(action string) error {
	if !slices.Contains(s.allContainers(), s.primary) {
		return fmt.Errorf("cannot %s a container that is being created or deleted", action)
	}
	return s.primary.init.require(action, Running, Paused)
}

// SetPolicy replaces the sandbox's chosen policy, and returns notes for the operator.
func (s *Sandbox) SetPolicy(name string) (notes []string, err error) {
	return s.network.SetPolicy(name)
}

// RoundTrips counts the exchanges with the guest that have had to wait for one another.
func (s *Sandbox) RoundTrips() (int, error) {
	if err := s.requireStarted("ask about"); err != nil {
		return 0, err
	}
	return s.machine.RoundTrips(), nil
}
