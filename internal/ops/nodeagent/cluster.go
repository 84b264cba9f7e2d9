package nodeagent

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"
)

var errNotFound = errors.New("404 Not Found")

// Cluster is a minimal client of the Kubernetes API server.
type Cluster struct {
	address, account, nodePath string
	client                     *http.Client
}

// NewCluster takes the server's host and port, the directory of a service account's files, and the node's name.
func NewCluster(address, account, node string) (*Cluster, error) {
	pem, err := os.ReadFile(filepath.Join(account, "ca.crt"))
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("%s/ca.crt has no certificate", account)
	}
	return &Cluster{address, account, "/api/v1/nodes/" + url.PathEscape(node), &http.Client{
		Timeout:   30 * time.Second,
		Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true},
	}}, nil
}

func (c *Cluster) call(ctx context.Context, method, path string, body []byte, reply any) error {
	// The token is read for each request, because the kubelet rotates it.
	token, err := os.ReadFile(filepath.Join(c.account, "token"))
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, method, "https://"+c.address+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+strings.TrimSpace(string(token)))
	if body != nil {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := c.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close() //nolint:errcheck // It is only read.
	decoder := json.NewDecoder(io.LimitReader(response.Body, 8<<20))
	switch response.StatusCode {
	case http.StatusOK:
		return decoder.Decode(reply)
	case http.StatusNotFound:
		return fmt.Errorf("%s %s: %w", method, path, errNotFound)
	}
	var failure struct{ Message string }
	_ = decoder.Decode(&failure) // Without a message, the HTTP status is reported.
	return fmt.Errorf("%s %s: %s", method, path, cmp.Or(failure.Message, response.Status))
}

// ranges returns the address ranges of this node's pods and, from Kubernetes 1.33 on, of the cluster's Services.
func (c *Cluster) ranges(ctx context.Context) ([]netip.Prefix, error) {
	type object struct {
		Spec struct{ CIDRs, PodCIDRs []netip.Prefix }
	}
	var node object
	if err := c.call(ctx, http.MethodGet, c.nodePath, nil, &node); err != nil {
		return nil, err
	}
	var services struct{ Items []object }
	if err := c.call(ctx, http.MethodGet, "/apis/networking.k8s.io/v1/servicecidrs", nil, &services); err != nil && !errors.Is(err, errNotFound) {
		return nil, err
	}
	ranges := node.Spec.PodCIDRs
	for _, item := range services.Items {
		ranges = append(ranges, item.Spec.CIDRs...)
	}
	return ranges, nil
}

// publish sets the ready label and the status annotation. A false label or an empty annotation is removed instead.
func (c *Cluster) publish(ctx context.Context, s status) error {
	labels, annotations := map[string]any{ReadyLabel: nil}, map[string]any{StatusAnnotation: nil}
	if s.ready {
		labels[ReadyLabel] = "true"
	}
	if s.message != "" {
		annotations[StatusAnnotation] = s.message
	}
	patch, _ := json.Marshal(map[string]any{"metadata": map[string]any{"labels": labels, "annotations": annotations}}) // Strings always encode.
	return c.call(ctx, http.MethodPatch, c.nodePath, patch, &struct{}{})
}
