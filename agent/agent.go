// Package agent is the guest's init process. It runs containers with crun, at the host's request.
//
// Nothing here protects the host, which assumes that the workload has replaced this program. Everything that happens before the
// first call is saved in the boot cache, so it must not depend on any particular container.
package agent

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/containerd/ttrpc"

	"github.com/agentvm/agentvm/agent/disks"
	"github.com/agentvm/agentvm/agent/fuserelay"
	"github.com/agentvm/agentvm/agent/netconf"
	"github.com/agentvm/agentvm/internal/wire"
)

// Run prepares the guest and serves the host. It returns only on failure.
func Run() error {
	if os.Getpid() != 1 {
		return errors.New("this program runs only as the init process of an agentvm guest")
	}
	if err := boot(); err != nil {
		return err
	}
	netns, err := netconf.Prepare(wire.NetnsPath)
	if err != nil {
		return fmt.Errorf("prepare the network: %w", err)
	}
	link := newLink()
	shares, err := fuserelay.Mount(wire.SharesDir, link.stream(wire.FilesChannel))
	if err != nil {
		return fmt.Errorf("mount the shares: %w", err)
	}
	images, err := fuserelay.MountReadOnly(wire.ImagesDir, link.stream(wire.ImagesChannel))
	if err != nil {
		return fmt.Errorf("mount the images: %w", err)
	}
	server, err := ttrpc.NewServer()
	if err != nil {
		return err
	}
	s := &service{
		link: link, netns: netns, images: images, disks: disks.Find(), crun: &crun{reaper: startReaper()},
		containers: map[string]*container{}, ownedTrees: map[string][]string{},
	}
	s.shares.Store(shares)
	if err := s.startWriteBack(); err != nil {
		return err
	}
	wire.RegisterTreesService(server, s)
	wire.RegisterAgentService(server, s)
	wire.RegisterClockService(server, &s.clock)

	failed := make(chan error, 2)
	go func() { failed <- server.Serve(context.Background(), link) }()
	go func() { failed <- link.listen() }()
	return <-failed
}
