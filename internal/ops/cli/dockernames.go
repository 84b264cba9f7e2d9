package cli

import (
	"context"
	"encoding/json"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/settings"
)

const (
	dockerNamespace = "moby"
	dockerSocket    = "/run/docker.sock"
	dockerTimeout   = time.Second
)

// namer returns the name by which a container's user knows it.
type namer func(audit.Identity) string

// newNamer looks up Docker's container names, which the OCI spec lacks. It asks Docker at most once, and only when needed.
func newNamer(node settings.Node) namer {
	names := sync.OnceValue(func() map[string]string { return dockerNames(node.Deadline(dockerTimeout)) })
	return func(c audit.Identity) string {
		if c.Namespace == dockerNamespace {
			if name, ok := names()[c.Sandbox]; ok {
				return name
			}
		}
		return c.Name
	}
}

// dockerNames maps IDs to names. It is empty if Docker does not answer, since a container can always be named by its ID.
func dockerNames(timeout time.Duration) map[string]string {
	socket, local := strings.CutPrefix(os.Getenv("DOCKER_HOST"), "unix://")
	if !local {
		socket = dockerSocket
	}
	client := http.Client{Timeout: timeout, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		},
	}}
	response, err := client.Get("http://docker/containers/json?all=1")
	if err != nil {
		return nil
	}
	defer response.Body.Close() //nolint:errcheck // It is only read.
	var containers []struct {
		ID    string
		Names []string
	}
	if json.NewDecoder(response.Body).Decode(&containers) != nil {
		return nil
	}
	names := map[string]string{}
	for _, c := range containers {
		for _, name := range c.Names {
			// A name with a slash is an alias from --link, such as "/linker/alias".
			if name = strings.TrimPrefix(name, "/"); !strings.Contains(name, "/") {
				names[c.ID] = name
			}
		}
	}
	return names
}
