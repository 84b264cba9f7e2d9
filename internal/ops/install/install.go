// Package install puts a release on a node and registers it with the node's daemons, and takes it off again.
//
// Both directions first work out every change, so a file that cannot be understood stops them before the first.
package install

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/settings"
)

const (
	handler     = "agentvm"
	runtimeType = "io.containerd.agentvm.v2"
)

// prefixes are those whose programs a daemon finds on its usual PATH. The first is the default.
var prefixes = []string{"/usr/local", "/usr"}

// Options is what Install and Uninstall share. All but Out may be left out.
type Options struct {
	// Root is the tree to change in place of "/". The machine's processes are then left alone.
	Root string
	// Prefix is by default that of an earlier install, or else /usr/local.
	Prefix string
	// Config is the node's settings file.
	Config string
	DryRun bool
	// Restart restarts the daemons that read their configuration only when they start.
	Restart bool
	// Out is told of each change, and of what is left to do.
	Out io.Writer
}

// Request is what to install.
type Request struct {
	// Source holds the release's bin and lib/agentvm.
	Source      string
	Firecracker Firecracker
	// Settings is TOML for the node's settings. If it is nil, those of an earlier install stay.
	Settings []byte
	// ClusterCIDRs is the setting of that name. If it is nil, the setting is made of what is detected and MoreCIDRs.
	ClusterCIDRs, MoreCIDRs []netip.Prefix
	// ContainerdConfig, DockerConfig and CNIDir replace the usual places.
	ContainerdConfig, DockerConfig, CNIDir string
}

// Install returns the path of the installed agentvm command. It can be repeated, and is also how to upgrade.
func Install(ctx context.Context, options Options, request Request) (command string, err error) {
	p, err := newPlan(options)
	if err != nil {
		return "", err
	}
	defer p.unlock()
	for _, other := range prefixes {
		if p.exists(receiptPath(other)) && p.at(other) != p.at(p.Prefix) {
			return "", fmt.Errorf("agentvm is installed under %s: uninstall that before you install it under %s", other, p.Prefix)
		}
	}
	node, err := p.editSettings(request)
	if err == nil {
		err = p.register(ctx, request)
	}
	var firecracker []releaseFile
	if err == nil {
		firecracker, err = p.chooseFirecracker(ctx, node, request.Firecracker)
	}
	var release string
	if err == nil {
		release, err = p.placeRelease(request.Source, firecracker, request.CNIDir)
	}
	if err != nil {
		return "", fmt.Errorf("%w\nnothing was changed", err)
	}
	if !slices.Contains(prefixes, p.Prefix) {
		p.note("containerd must have %s on its PATH", filepath.Join(p.Prefix, "bin"))
	}
	if p.Config != settings.DefaultPath {
		p.note("containers use %s only where the runtime's option ConfigPath names it", p.Config)
	}
	p.saveReceipt()
	if err := p.apply(ctx); err != nil {
		return "", err
	}
	return p.inside(filepath.Join(p.Prefix, "bin/agentvm")), errors.Join(p.pruneReleases(release), p.reloadDaemons(ctx))
}

// register plans to add the runtime to each daemon that the node has, and fails if it has none.
func (p *plan) register(ctx context.Context, r Request) error {
	err := errors.Join(p.registerContainerd(r.ContainerdConfig), p.registerDistribution(k3s), p.registerDistribution(rke2),
		p.registerDocker(ctx, r.DockerConfig))
	if err == nil && !p.hasDaemon {
		return fmt.Errorf("found no containerd, k3s, RKE2, or Docker %d or later to register the runtime with: "+
			"install one first, or name its file with --containerd-config or --docker-config", oldestDocker)
	}
	return err
}

// PrefixOf returns the prefix that a program was installed under, or nothing if it was not installed.
func PrefixOf(program string) string {
	if prefix, _, ok := strings.Cut(program, "/"+releasesDir+"/"); ok {
		return filepath.Clean("/" + prefix)
	}
	return ""
}
