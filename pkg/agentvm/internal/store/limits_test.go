package store

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/agentvm/agentvm/pkg/agentvm/internal/tartree"
	"github.com/agentvm/agentvm/test/fixtures"
)

func TestAnArchiveCannotForgeAPinnedName(t *testing.T) {
	s, r := newStore(t), newRegistry(t)
	r.publish("latest", configOf(t, base), base)
	layout := files{"oci-layout": `{"imageLayoutVersion": "1.0.0"}`}
	for _, blob := range r.blobs {
		layout["blobs/sha256/"+digest.FromBytes(blob).Encoded()] = string(blob)
	}
	target := r.put(ocispec.MediaTypeImageIndex, r.blobs["latest"])
	for pin, accepted := range map[digest.Digest]bool{target.Digest: true, digest.FromString("another image"): false} {
		target.Annotations = map[string]string{ocispec.AnnotationRefName: "app:1@" + pin.String()}
		layout["index.json"] = string(encode(t, ocispec.Index{Manifests: []ocispec.Descriptor{target}}))
		_, err := s.Load(t.Context(), bytes.NewReader(layout.tar(t)))
		fixtures.Equal(t, fmt.Sprint("success, with the error ", err), err == nil, accepted)
	}
}

func TestATransferStopsAtItsLimitAndLeavesNothing(t *testing.T) {
	s, r := newStore(t), newRegistry(t)
	s.Limit = 100 << 10
	many := files{}
	for i := range 30 {
		many[fmt.Sprint(i)] = ""
	}
	for tag, layer := range map[string]files{"large": {"file": strings.Repeat("x", 1<<20)}, "many": many, "deep": {strings.Repeat("d/", 30) + "file": ""}} {
		r.publish(tag, configOf(t, base, layer), base, layer)
	}
	// This blob is not a layer, so only the limit on the download can give the expected error.
	manifest := ocispec.Manifest{
		Config: r.put(ocispec.MediaTypeImageConfig, encode(t, configOf(t, update))),
		Layers: []ocispec.Descriptor{r.put(ocispec.MediaTypeImageLayer, bytes.Repeat([]byte("x"), 1<<20))},
	}
	r.put(ocispec.MediaTypeImageManifest, encode(t, manifest), "download")
	for _, tag := range []string{"large", "many", "deep", "download"} {
		if _, err := s.Pull(t.Context(), r.host+"/public:"+tag); !errors.Is(err, tartree.ErrTooLarge) {
			t.Errorf("%s: the error is %v", tag, err)
		}
		s.expect(t, 0)
	}
}

func TestLoadBoundsWhatItKeepsInMemory(t *testing.T) {
	s := newStore(t)
	config := files{"manifest.json": `[{"Config": "config"}]`, "config": "{}" + strings.Repeat(" ", maxDocument)}
	var links bytes.Buffer
	w := tar.NewWriter(&links)
	for links.Len() <= maxHeaders {
		must(t, w.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: "link", Linkname: strings.Repeat("x", 512<<10)}))
	}
	for what, archive := range map[string][]byte{"a large config": config.tar(t), "long links": links.Bytes()} {
		if _, err := s.Load(t.Context(), bytes.NewReader(archive)); !errors.Is(err, tartree.ErrTooLarge) {
			t.Errorf("%s: the error is %v", what, err)
		}
	}
}

func TestOnlyTheUsersOwnConfigIsRead(t *testing.T) {
	dir := t.TempDir()
	must(t, os.WriteFile(dir+"/own", []byte("{}"), 0o600), os.Symlink("own", dir+"/link"), os.Symlink("/dev/zero", dir+"/device"),
		syscall.Mkfifo(dir+"/fifo", 0o600), os.WriteFile(dir+"/large", make([]byte, maxDocument+1), 0o600))
	for name, accepted := range map[string]bool{"own": true, "link": true, "device": false, "fifo": false, "large": false} {
		_, err := account{}.readFile(dir + "/" + name)
		fixtures.Equal(t, "success with "+name, err == nil, accepted)
	}
	other := account{credential: &syscall.Credential{Uid: uint32(os.Geteuid() + 1)}}
	if _, err := other.readFile(dir + "/link"); err == nil {
		t.Error("the file of another user was read")
	}
}

func TestARedirectGetsNoLogin(t *testing.T) {
	s, r := newStore(t), newRegistry(t)
	r.publish("latest", configOf(t, base), base)
	login := fmt.Sprintf(`{"auths": {%q: {"username": "alice", "password": "secret"}}}`, r.host)
	must(t, os.WriteFile(os.Getenv("DOCKER_CONFIG")+"/config.json", []byte(login), 0o600))
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		http.Redirect(w, request, r.URL+request.URL.Path, http.StatusTemporaryRedirect)
	}))
	defer other.Close()
	if _, err := s.Pull(t.Context(), other.Listener.Addr().String()+"/private"); err == nil || !strings.Contains(err.Error(), "401") {
		t.Errorf("a pull through a redirect gives %v", err)
	}
	_, err := s.Pull(t.Context(), r.host+"/private")
	must(t, err)
}

// acceptAll answers every request without a connection.
type acceptAll struct{}

func (acceptAll) RoundTrip(*http.Request) (*http.Response, error) { return &http.Response{}, nil }

func TestWhereARegistryMayLead(t *testing.T) {
	for url, want := range map[string][2]bool{ // from a remote and from a local registry
		"https://cdn.test/": {true, true}, "http://cdn.test/": {false, false}, "http://localhost.test/": {false, false},
		"http://localhost:5000/": {false, true}, "https://LOCALHOST/": {false, true}, "http://127.0.0.2/": {false, true}, "https://[::1]:5000/": {false, true},
	} {
		for i, local := range []bool{false, true} {
			_, err := guardedTransport{acceptAll{}, local}.RoundTrip(httptest.NewRequest(http.MethodGet, url, nil)) //nolint:bodyclose // It has no body.
			fixtures.Equal(t, fmt.Sprint("success of ", url, " with a local registry: ", local), err == nil, want[i])
		}
	}
}
