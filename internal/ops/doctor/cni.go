package doctor

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/containernetworking/cni/pkg/invoke"

	"github.com/agentvm/agentvm/internal/settings"
)

// checkAPINetwork runs the CNI plugins that give the API's sandboxes their network. No other container needs them.
func checkAPINetwork(ctx context.Context, _ settings.Node) Result {
	plugins := []string{"ptp", "host-local", "firewall"}
	for _, name := range plugins {
		if _, err := invoke.GetVersionInfo(ctx, settings.LibFile(name), nil); err != nil {
			return warn(fmt.Sprintf("the CNI plugin %s does not run, so `agentvm serve` can give no sandbox a network: %v", name, err), reinstall)
		}
	}
	return ok(strings.Join(plugins, ", ") + " in " + filepath.Clean(settings.LibFile("")))
}
