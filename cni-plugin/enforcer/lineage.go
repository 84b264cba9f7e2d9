package enforcer

import (
	"context"
	"maps"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

// Lineage is what running programs have read, and so must be the same in a clone. It has no real credential.
type Lineage struct {
	// Authority is the CA's certificate and key, in PEM. It is empty if the guest does not trust the gateway.
	Authority []byte `json:"authority,omitempty"`
	// Placeholders are by credential.
	Placeholders map[string]string `json:"placeholders,omitempty"`
}

// Lineage returns the sandbox's.
func (e *Enforcer) Lineage(ctx context.Context) (l Lineage, err error) {
	e.mu.Lock()
	gateway, trusted := e.gateway, e.trusted
	l.Placeholders = maps.Clone(e.placeholders)
	e.mu.Unlock()
	if !trusted {
		return l, nil
	}
	if gateway == nil {
		return l, errStopped
	}
	err = gateway.call(ctx, "save the sandbox's CA", func(ctx context.Context) (err error) {
		l.Authority, err = protocol.ExportAuthority.Call(ctx, gateway.client, rpc.Nothing{})
		return err
	})
	return l, err
}

// Inherit comes before Prepare. The placeholders then stand for this sandbox's own secrets, where its policy has any.
func (e *Enforcer) Inherit(l Lineage) {
	e.inherited = l.Authority
	maps.Copy(e.placeholders, l.Placeholders)
}

func (e *Enforcer) passOnAuthority() error {
	if e.inherited == nil {
		return nil
	}
	return e.gateway.call(context.Background(), "take over the saved CA", func(ctx context.Context) error {
		_, err := protocol.ImportAuthority.Call(ctx, e.gateway.client, e.inherited)
		return err
	})
}
