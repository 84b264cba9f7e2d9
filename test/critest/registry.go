package main

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path"
	"runtime"
	"sync"
	"time"
)

const (
	hostsDir  = "/etc/containerd/certs.d/_default"
	ociPrefix = "application/vnd.oci.image."
)

// registry replaces every image registry. It builds each stand-in on request.
type registry struct {
	base  []byte
	blobs sync.Map // from a digest to a blob
}

type blob struct {
	MediaType string `json:"mediaType"`
	Digest    string `json:"digest"`
	Size      int    `json:"size"`
	content   []byte
}

// startRegistry serves the stand-ins on loopback, and points the environment's containerd at them.
func startRegistry(baseLayer string) error {
	base, err := os.ReadFile(baseLayer)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	go func() { _ = http.Serve(listener, &registry{base: base}) }()
	if err := os.MkdirAll(hostsDir, 0o755); err != nil {
		return err
	}
	return os.WriteFile(hostsDir+"/hosts.toml", fmt.Appendf(nil, "server = \"http://%s\"\n", listener.Addr()), 0o644)
}

// ServeHTTP answers /v2/REPOSITORY/manifests/REFERENCE and /v2/REPOSITORY/blobs/DIGEST.
func (r *registry) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	name, reference := path.Base(path.Dir(path.Dir(request.URL.Path))), path.Base(request.URL.Path)
	stored, _ := r.blobs.Load(reference)
	found, ok := stored.(blob)
	if !ok {
		image, known := standInFor(name, reference)
		if !known {
			http.NotFound(w, request)
			return
		}
		var err error
		if found, err = r.build(image); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
	}
	w.Header().Set("Content-Type", found.MediaType)
	w.Header().Set("Docker-Content-Digest", found.Digest)
	http.ServeContent(w, request, "", time.Time{}, bytes.NewReader(found.content))
}

// build returns the image's manifest.
func (r *registry) build(image standIn) (blob, error) {
	layer, layerErr := image.layer()
	base, top := r.add("layer.v1.tar", r.base), r.add("layer.v1.tar", layer)
	config, configErr := json.Marshal(map[string]any{
		"os": "linux", "architecture": runtime.GOARCH,
		"config": map[string]any{"User": image.user, "Cmd": image.command, "Env": []string{"PATH=/bin"}},
		"rootfs": map[string]any{"type": "layers", "diff_ids": []string{base.Digest, top.Digest}},
	})
	manifest, err := json.Marshal(map[string]any{
		"schemaVersion": 2, "mediaType": ociPrefix + "manifest.v1+json",
		"config": r.add("config.v1+json", config), "layers": []blob{base, top},
	})
	return r.add("manifest.v1+json", manifest), errors.Join(layerErr, configErr, err)
}

func (r *registry) add(kind string, content []byte) blob {
	b := blob{MediaType: ociPrefix + kind, Digest: fmt.Sprintf("sha256:%x", sha256.Sum256(content)), Size: len(content), content: content}
	r.blobs.Store(b.Digest, b)
	return b
}
