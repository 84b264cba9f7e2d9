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
	dockerPatience  = time.Second
)

// namer returns the name by which a container's user knows it.
type namer func(audit.Identity) string

// newNamer asks Docker for its names, which are not in the spec. It asks once, and only for a container of Docker's.
func newNamer(node settings.Node) namer {
	names := sync.OnceValue(func() map[string]string { return dockerNames(node.Deadline(dockerPatience)) })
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
func dockerNames(patience time.Duration) map[string]string {
	socket, local := strings.CutPrefix(os.Getenv("DOCKER_HOST"), "unix://")
	if !local {
		socket = dockerSocket
	}
	client := http.Client{Timeout: patience, Transport: &http.Transport{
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
			// The others are aliases from --link, as "/linker/alias".
			if name = strings.TrimPrefix(name, "/"); !strings.Contains(name, "/") {
				names[c.ID] = name
			}
		}
	}
	return names
}
