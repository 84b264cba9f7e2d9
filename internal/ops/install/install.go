// Package install installs a release on a node, registers it with the node's container daemons, and uninstalls it.
//
// Install and Uninstall plan every change before they make any, so a file that cannot be parsed leaves the node untouched.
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

// prefixes are the install prefixes whose bin directory is on a daemon's usual PATH. The first is the default.
var prefixes = []string{"/usr/local", "/usr"}

// Options are shared by Install and Uninstall. Only Out is required.
type Options struct {
	// Root is a directory to treat as "/". If it is set, running processes are left alone.
	Root string
	// Prefix defaults to the prefix of an earlier install, or else to /usr/local.
	Prefix string
	// Config is the node's settings file.
	Config string
	DryRun bool
	// Restart restarts the daemons that read their configuration only when they start.
	Restart bool
	// Out receives a line for each change, and notes on what the operator still has to do.
	Out io.Writer
}

// Request describes what to install.
type Request struct {
	// Source is the directory that contains the release's bin and lib/agentvm.
	Source      string
	Firecracker Firecracker
	// Settings is TOML to add to the node's settings. If it is nil, the settings from an earlier install stay.
	Settings []byte
	// ClusterCIDRs sets cluster_cidrs. If it is nil, the setting combines the detected ranges with MoreCIDRs.
	ClusterCIDRs, MoreCIDRs []netip.Prefix
	// ContainerdConfig, DockerConfig and CNIDir override the default paths.
	ContainerdConfig, DockerConfig, CNIDir string
}

// Install installs or upgrades agentvm, and returns the path of the installed command. It is safe to repeat.
func Install(ctx context.Context, options Options, request Request) (command string, err error) {
	p, err := newPlan(options)
	if err != nil {
		return "", err
	}
	defer p.unlock()
	for _, other := range prefixes {
		if p.exists(receiptPath(other)) && p.resolve(other) != p.resolve(p.Prefix) {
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
	return p.resolveParent(filepath.Join(p.Prefix, "bin/agentvm")), errors.Join(p.pruneReleases(release), p.reloadDaemons(ctx))
}

// register plans to add the runtime to each container daemon on the node, and fails if there is no daemon.
func (p *plan) register(ctx context.Context, r Request) error {
	err := errors.Join(p.registerContainerd(r.ContainerdConfig), p.registerDistribution(k3s), p.registerDistribution(rke2),
		p.registerDocker(ctx, r.DockerConfig))
	if err == nil && !p.hasDaemon {
		return fmt.Errorf("found no containerd, k3s, RKE2, or Docker %d or later to register the runtime with: "+
			"install one first, or name its file with --containerd-config or --docker-config", oldestDocker)
	}
	return err
}

// PrefixOf returns the prefix under which a program is installed, or "" if it is not installed.
func PrefixOf(program string) string {
	if prefix, _, ok := strings.Cut(program, "/"+releasesDir+"/"); ok {
		return filepath.Clean("/" + prefix)
	}
	return ""
}
