package store

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/containerd/v2/core/remotes/docker/config"
)

// registryHosts reaches a registry that is not trusted. It can redirect to any host, and name any host as its token server.
func registryHosts(ctx context.Context, logins *logins) docker.RegistryHosts {
	return func(registry string) ([]docker.RegistryHost, error) {
		hosts, err := config.ConfigureHosts(ctx, config.HostOptions{UpdateClient: func(client *http.Client) error {
			client.Transport = guardedTransport{client.Transport, isLocalhost(&url.URL{Host: registry})}
			return nil
		}})(registry)
		for i, own := range hosts {
			tokens := &http.Client{Transport: tokenTransport{own.Client.Transport}}
			hosts[i].Authorizer = docker.NewDockerAuthorizer(docker.WithAuthClient(tokens), docker.WithAuthCreds(func(host string) (name, secret string, _ error) {
				if host == own.Host {
					name, secret = logins.find(ctx, host)
				}
				return name, secret, nil
			}))
		}
		return hosts, err
	}
}

// guardedTransport requires HTTPS, and lets only a registry on localhost lead to localhost. Another name for a loopback address
// gains nothing, because the server would need a certificate for that name.
type guardedTransport struct {
	next          http.RoundTripper
	localRegistry bool
}

func (t guardedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	var err error
	switch local := isLocalhost(request.URL); {
	case local && !t.localRegistry:
		err = fmt.Errorf("a remote registry may not lead to %s", request.URL.Host)
	case !local && request.URL.Scheme != "https":
		err = fmt.Errorf("a request to %s needs HTTPS", request.URL.Host)
	default:
		return t.next.RoundTrip(request)
	}
	if request.Body != nil {
		_ = request.Body.Close() // A RoundTripper must close it.
	}
	return nil, err
}

func isLocalhost(u *url.URL) bool {
	address, _ := netip.ParseAddr(u.Hostname()) // The zero address is not a loopback address.
	return address.IsLoopback() || strings.EqualFold(u.Hostname(), "localhost")
}

// tokenTransport bounds the answers of a token server, which are read into memory.
type tokenTransport struct{ next http.RoundTripper }

func (t tokenTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := t.next.RoundTrip(request)
	if err == nil {
		response.Body = meteredReader{response.Body, &budget{what: "a token", limit: maxDocument}}
	}
	return response, err
}
