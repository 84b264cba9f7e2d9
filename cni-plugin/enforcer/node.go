package enforcer

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sync/errgroup"

	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
)

// nodeSettleTime lets a burst of changes to the node's networks finish before open connections are judged again.
const nodeSettleTime = time.Second

// NodePlace returns the fields of a Place that all sandboxes on the node share. It reads the calling thread's namespace.
func NodePlace(s settings.Node) (policy.Place, error) {
	node, err := network.ReadNode()
	// Some network plugins add a host route for each pod. Those addresses are private anyway, and would only cause updates.
	links := slices.DeleteFunc(node.Links, func(p netip.Prefix) bool { return p.IsSingleIP() && policy.IsPrivate(p.Addr()) })
	return policy.Place{Node: node.Addresses, Links: links, Near: slices.Clone(s.ClusterCIDRs)}, err
}

// watchNode reads the node's networks, and follows them from then on.
func (e *Enforcer) watchNode() error {
	if e.nodeChanges != nil {
		return nil
	}
	// The caller's thread is in the sandbox's namespace, while a new goroutine runs in the host's.
	var onHost errgroup.Group
	onHost.Go(func() error {
		changes, err := network.WatchNode()
		if err != nil {
			return err
		}
		if _, err := e.refreshNode(); err != nil {
			changes.Close()
			return err
		}
		e.nodeChanges = changes
		go e.followNode(changes)
		return nil
	})
	return onHost.Wait()
}

func (e *Enforcer) followNode(changes *network.Watcher) {
	for changes.Wait() {
		time.Sleep(nodeSettleTime)
		e.mu.Lock()
		if err := e.applyNodeChanges(); err != nil {
			log.L.WithError(err).Warn("new connections are refused until the node's networks can be read")
		}
		e.mu.Unlock()
	}
}

func (e *Enforcer) refreshNode() (changed bool, err error) {
	now, err := NodePlace(e.node)
	e.nodeReadFailed = err != nil
	if err != nil {
		return false, err
	}
	place := &e.stack.Place
	changed = !slices.Equal(now.Node, place.Node) || !slices.Equal(now.Links, place.Links)
	place.Node, place.Links = now.Node, now.Links
	return changed, nil
}

// applyNodeChanges runs before each verdict, so that a new address of the node is never reachable, even for a moment.
func (e *Enforcer) applyNodeChanges() error {
	if e.closed.Load() || e.queue == nil || !e.nodeChanges.Take() && !e.nodeReadFailed {
		return nil
	}
	changed, err := e.refreshNode()
	if !changed {
		return err
	}
	if err = errors.Join(e.configureGateway(), e.flows.cut(e.rejudge)); err != nil {
		e.fail(fmt.Errorf("a change to the node's networks could not be put in force: %w", err))
	}
	return err
}
