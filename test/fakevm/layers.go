package fakevm

import (
	"context"
	"errors"
	"slices"

	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/share"
)

// SetLayerStatus sets what the file server reports. The guest's next Sync takes what is pending, and fails while there is a
// failure.
func (p *Platform) SetLayerStatus(status share.LayerStatus) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.status = status
}

func (p *Platform) layerStatus() share.LayerStatus {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.status
}

// Layers lists the layers that the file server has been given.
func (p *Platform) Layers() []share.Layer {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.layers)
}

func (f *fileServer) AddLayer(l share.Layer) error {
	f.p.mu.Lock()
	f.p.layers = append(f.p.layers, l)
	f.p.mu.Unlock()
	return f.p.step("layer")
}

func (f *fileServer) LayerStatus() (share.LayerStatus, error) { return f.p.layerStatus(), nil }

func (g *guest) Sync(context.Context, *wire.SyncRequest) (*empty, error) {
	g.p.mu.Lock()
	defer g.p.mu.Unlock()
	if g.p.status.Pending = false; g.p.status.Failure != "" {
		return nil, errors.New("the guest's account of the failure")
	}
	return &empty{}, nil
}

func (g *guest) SetRoom(context.Context, *wire.Disk) (*empty, error) { return &empty{}, nil }
