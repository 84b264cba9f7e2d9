package enforcer

import (
	"context"
	"fmt"
	"maps"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
)

// Lineage is what running programs have read, and so must be the same in a clone. It has no real credential.
type Lineage struct {
	// Authority is the CA's certificate and key, in PEM. It is empty if the guest does not trust the gateway.
	Authority []byte `json:"authority,omitempty"`
	// Placeholders are by credential.
	Placeholders map[string]string `json:"placeholders,omitempty"`
}

// Lineage returns the sandbox's.
func (w *Enforcer) Lineage(ctx context.Context) (l Lineage, err error) {
	w.mu.Lock()
	gateway, trusted := w.gateway, w.trusted
	l.Placeholders = maps.Clone(w.placeholders)
	w.mu.Unlock()
	if !trusted {
		return l, nil
	}
	if gateway == nil {
		return l, errStopped
	}
	ctx, cancel := context.WithTimeout(ctx, w.node.Deadline(gatewayDeadline))
	defer cancel()
	if l.Authority, err = protocol.ExportAuthority.Call(ctx, gateway.peer, protocol.Nothing{}); err != nil {
		return l, fmt.Errorf("save the sandbox's CA: %w", gateway.explain(err))
	}
	return l, nil
}

// Inherit comes before Prepare. The placeholders then stand for this sandbox's own secrets, where its policy has any.
func (w *Enforcer) Inherit(l Lineage) {
	w.inherited = l.Authority
	maps.Copy(w.placeholders, l.Placeholders)
}

func (w *Enforcer) passOnAuthority() error {
	if w.inherited == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), w.node.Deadline(gatewayDeadline))
	defer cancel()
	if _, err := protocol.ImportAuthority.Call(ctx, w.gateway.peer, w.inherited); err != nil {
		return fmt.Errorf("take over the saved CA: %w", w.gateway.explain(err))
	}
	return nil
}
