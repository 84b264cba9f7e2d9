package enforcer

import (
	"context"
	"maps"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

// Lineage is the egress state that a guest's programs have already read, so a clone must keep it. It holds no real secret.
type Lineage struct {
	// Authority is the CA's certificate and key, in PEM. It is empty if the guest does not trust the gateway.
	Authority []byte `json:"authority,omitempty"`
	// Placeholders are keyed by credential ID.
	Placeholders map[string]string `json:"placeholders,omitempty"`
}

// Lineage returns the state to save in a template or checkpoint.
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
	l.Authority, err = call(ctx, gateway, "save the sandbox's CA", protocol.ExportAuthority, rpc.Nothing{})
	return l, err
}

// Inherit restores a saved Lineage, and must be called before Prepare. The placeholders then stand for this sandbox's secrets.
func (e *Enforcer) Inherit(l Lineage) {
	e.inherited = l.Authority
	maps.Copy(e.placeholders, l.Placeholders)
}
