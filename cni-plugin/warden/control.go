package warden

import (
	"context"
	"maps"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/internal/calls"
	"github.com/agentvm/agentvm/internal/control"
)

func (w *Warden) listenForOperators() (err error) {
	handlers := calls.Handlers{}
	maps.Copy(handlers, w.host.Commands)
	protocol.SetPolicy.Handle(handlers, w.setPolicy)
	w.control, err = control.Listen(w.host.Socket, handlers)
	return err
}

// SetPolicy asks the warden at a socket to put a policy in force, and returns its notes.
func SetPolicy(ctx context.Context, socket, name string) (notes []string, err error) {
	return control.Call(ctx, socket, protocol.SetPolicy, name)
}
