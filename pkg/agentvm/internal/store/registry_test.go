package store

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"net/http/httptest"
	"path"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// files maps names to contents.
type files map[string]string

func (f files) tar(t *testing.T) []byte {
	var stream bytes.Buffer
	w := tar.NewWriter(&stream)
	for _, name := range slices.Sorted(maps.Keys(f)) {
		must(t, w.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(f[name]))}))
		_, err := w.Write([]byte(f[name]))
		must(t, err)
	}
	must(t, w.Close())
	return stream.Bytes()
}

func compress(t *testing.T, data []byte) []byte {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, err := w.Write(data)
	must(t, err, w.Close())
	return out.Bytes()
}

func encode(t *testing.T, value any) []byte {
	data, err := json.Marshal(value)
	must(t, err)
	return data
}

func configOf(t *testing.T, layers ...files) ocispec.Image {
	config := ocispec.Image{
		Platform: ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH},
		Config:   ocispec.ImageConfig{User: "app", Env: []string{"A=b"}, WorkingDir: "/work"},
	}
	for _, layer := range layers {
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, digest.FromBytes(layer.tar(t)))
	}
	return config
}

// registry is a mock that serves one repository over plain HTTP. The repository "private" needs a token from a login.
type registry struct {
	*httptest.Server
	t    *testing.T
	host string

	mu        sync.Mutex
	blobs     map[string][]byte // by digest or tag
	types     map[string]string
	downloads map[string]int
}

func newRegistry(t *testing.T) *registry {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	t.Setenv("SUDO_UID", "")
	r := &registry{t: t, blobs: map[string][]byte{}, types: map[string]string{}, downloads: map[string]int{}}
	r.Server = httptest.NewServer(r)
	t.Cleanup(r.Close)
	r.host = strings.TrimPrefix(r.URL, "http://")
	return r
}

func (r *registry) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	if request.URL.Path == "/token" {
		if request.FormValue("username") != "alice" || request.FormValue("password") != "secret" {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		_, _ = w.Write([]byte(`{"access_token": "granted"}`))
		return
	}
	if strings.HasPrefix(request.URL.Path, "/v2/private/") && request.Header.Get("Authorization") != "Bearer granted" {
		w.Header().Set("WWW-Authenticate", `Bearer realm="`+r.URL+`/token",service="mock"`)
		w.WriteHeader(http.StatusUnauthorized)
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	key := path.Base(request.URL.Path)
	data, ok := r.blobs[key]
	if !ok {
		http.NotFound(w, request)
		return
	}
	r.downloads[key]++
	w.Header().Set("Content-Type", r.types[key])
	w.Header().Set("Content-Length", strconv.Itoa(len(data)))
	w.Header().Set("Docker-Content-Digest", digest.FromBytes(data).String())
	_, _ = w.Write(data)
}

func (r *registry) put(mediaType string, data []byte, tags ...string) ocispec.Descriptor {
	r.mu.Lock()
	defer r.mu.Unlock()
	desc := ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(data), Size: int64(len(data))}
	for _, key := range append(tags, desc.Digest.String()) {
		r.blobs[key], r.types[key] = data, mediaType
	}
	return desc
}

// publish adds an index whose first entry is for another platform. It returns the digests of the compressed layers.
func (r *registry) publish(tag string, config ocispec.Image, layers ...files) (blobs []string) {
	manifest := ocispec.Manifest{MediaType: ocispec.MediaTypeImageManifest, Config: r.put(ocispec.MediaTypeImageConfig, encode(r.t, config))}
	for _, layer := range layers {
		desc := r.put(ocispec.MediaTypeImageLayerGzip, compress(r.t, layer.tar(r.t)))
		manifest.Layers, blobs = append(manifest.Layers, desc), append(blobs, desc.Digest.String())
	}
	ours := r.put(manifest.MediaType, encode(r.t, manifest))
	ours.Platform = &config.Platform
	other := ocispec.Descriptor{MediaType: manifest.MediaType, Digest: digest.FromString("absent"), Size: 6, Platform: &ocispec.Platform{OS: "linux", Architecture: "s390x"}}
	r.put(ocispec.MediaTypeImageIndex, encode(r.t, ocispec.Index{MediaType: ocispec.MediaTypeImageIndex, Manifests: []ocispec.Descriptor{other, ours}}), tag)
	return blobs
}

func (r *registry) downloadsOf(blob string) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.downloads[blob]
}
