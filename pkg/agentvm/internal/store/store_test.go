package store

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/agentvm/agentvm/test/fixtures"
)

var (
	base   = files{"etc/base": "base", "etc/doomed": "doomed"}
	update = files{"etc/.wh.doomed": "", "new": "new"}
)

func newStore(t *testing.T) Store {
	if os.Geteuid() != 0 {
		t.Skip("only root can unpack a layer")
	}
	return Store{Dir: t.TempDir() + "/oci"}
}

func read(path string) string {
	content, _ := os.ReadFile(path)
	return string(content)
}

// expect checks the number of layers, and that no transfer has left anything.
func (s Store) expect(t *testing.T, layers int) {
	t.Helper()
	found, _ := filepath.Glob(s.layersDir() + "/*")
	scratch, _ := filepath.Glob(s.Dir + "/.*")
	locks, _ := filepath.Glob(s.namesDir() + "/*.lock")
	if len(found) != layers || len(scratch)+len(locks) > 0 {
		t.Errorf("the store holds %v, %v and %v, want only %d layers", found, scratch, locks, layers)
	}
}

func TestAnImageIsPulledOnceAndThenNeedsNoRegistry(t *testing.T) {
	s, r := newStore(t), newRegistry(t)
	blobs := r.publish("latest", configOf(t, base, update), base, update)
	var users sync.WaitGroup
	for range 8 {
		users.Go(func() {
			if _, lease, err := s.Use(t.Context(), r.host+"/public"); err != nil {
				t.Error(err)
			} else {
				lease.Release()
			}
		})
	}
	users.Wait()
	fixtures.Equal(t, "the downloads of a layer", r.downloadsOf(blobs[0]), 1)

	r.Close()
	image, lease, err := s.Use(t.Context(), r.host+"/public:latest")
	must(t, err)
	defer lease.Release()
	fixtures.Equal(t, "the image", fmt.Sprint(image.Name, image.Env, image.User, image.Dir), r.host+"/public:latest[A=b]app/work")
	dirs := s.LowerDirs(image)
	fixtures.Equal(t, "the files", read(dirs[0]+"/new")+read(dirs[1]+"/etc/base"), "newbase")
	if info, err := os.Lstat(dirs[0] + "/etc/doomed"); err != nil || info.Mode()&fs.ModeCharDevice == 0 {
		t.Errorf("the deleted file has no whiteout: %v, %v", info, err)
	}
	s.expect(t, 2)
}

func TestConcurrentPullsAndRemovalsShareLayers(t *testing.T) {
	s, r := newStore(t), newRegistry(t)
	var users sync.WaitGroup
	for i := range 4 {
		own := files{"own": fmt.Sprint(i)}
		r.publish(fmt.Sprint(i), configOf(t, base, own), base, own)
		users.Go(func() {
			for range 3 {
				image, lease, err := s.Use(t.Context(), fmt.Sprint(r.host, "/public:", i))
				if err != nil {
					t.Error(err)
					return
				}
				if err := s.Remove(image.Name); err != nil || read(s.LowerDirs(image)[1]+"/etc/base") != "base" {
					t.Errorf("a leased layer is gone, or the removal has failed: %v", err)
				}
				lease.Release()
			}
		})
	}
	users.Wait()
	must(t, s.Collect())
	s.expect(t, 0)
}

func TestPullUpdatesATag(t *testing.T) {
	s, r := newStore(t), newRegistry(t)
	blobs := r.publish("latest", configOf(t, base, files{"old": "old"}), base, files{"old": "old"})
	_, err := s.Pull(t.Context(), r.host+"/public")
	must(t, err)
	r.publish("latest", configOf(t, base, update), base, update)
	image, err := s.Pull(t.Context(), r.host+"/public")
	must(t, err)
	fixtures.Equal(t, "the new file", read(s.LowerDirs(image)[0]+"/new"), "new")
	fixtures.Equal(t, "the downloads of the shared layer", r.downloadsOf(blobs[0]), 1)
	s.expect(t, 2)

	must(t, s.Remove(r.host+"/public"))
	s.expect(t, 0)
	if err := s.Remove(r.host + "/public"); !errors.Is(err, ErrNotFound) {
		t.Errorf("a second removal gives %v", err)
	}
}

func TestBadImagesAreRefused(t *testing.T) {
	s, r := newStore(t), newRegistry(t)
	r.publish("false-diff-id", configOf(t, base), update)
	r.publish("uneven", configOf(t, base, update), base)
	foreign := configOf(t, base)
	foreign.OS = "windows"
	r.publish("foreign", foreign, base)
	damaged := files{"damaged": "yes"}
	r.blobs[r.publish("damaged", configOf(t, damaged), damaged)[0]][4]++ // This is the time in gzip's header, so it still unpacks.
	for tag, want := range map[string]string{
		"false-diff-id": "does not match", "uneven": "1 layers and 2", "foreign": "manifest for linux", "damaged": "has arrived with the digest",
		"absent": ErrNotFound.Error(), "Not A Tag": "not an image name",
	} {
		if _, _, err := s.Use(t.Context(), r.host+"/public:"+tag); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: the error is %v, want %q", tag, err, want)
		}
	}
	all, err := s.List()
	must(t, err)
	fixtures.Equal(t, "the number of images", len(all), 0)
	s.expect(t, 0)
}

func TestAPullRemovesWhatACrashHasLeft(t *testing.T) {
	s, r := newStore(t), newRegistry(t)
	r.publish("latest", configOf(t, base), base)
	for _, dir := range []string{".scratch-1/half/fs", "layers/.removed-1/fs", "layers/unrecorded/fs"} {
		must(t, os.MkdirAll(filepath.Join(s.Dir, dir), 0o700))
	}
	_, err := s.Pull(t.Context(), r.host+"/public")
	must(t, err)
	s.expect(t, 1)
}

func TestDockerCredentials(t *testing.T) {
	s, r := newStore(t), newRegistry(t)
	r.publish("latest", configOf(t, base), base)
	nobody, err := user.Lookup("nobody")
	must(t, err)
	bin := t.TempDir()
	must(t, os.Chmod(bin, 0o755), os.Chmod(filepath.Dir(bin), 0o755))
	t.Setenv("PATH", bin+":"+os.Getenv("PATH"))
	script := fmt.Sprintf(`#!/bin/sh
[ "$1 $(cat) $(id -u) $HOME$ROOT_SECRET" = "get %s %s %s" ] && echo '{"Username": "alice", "Secret": "secret"}'`, r.host, nobody.Uid, nobody.HomeDir)
	must(t, os.WriteFile(bin+"/docker-credential-mock", []byte(script), 0o755), os.Chmod(bin+"/docker-credential-mock", 0o755))
	t.Setenv("SUDO_UID", nobody.Uid)
	t.Setenv("ROOT_SECRET", "secret")
	uid, err := strconv.Atoi(nobody.Uid)
	must(t, err)

	inFile := func(login string) string {
		return fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, r.host, base64.StdEncoding.EncodeToString([]byte(login)))
	}
	for _, c := range []struct{ config, repository, failure string }{
		{`{}`, "private", "401"},
		{inFile("alice:wrong"), "private", "401"},
		{inFile("alice:secret"), "private", ""},
		{`{"credsStore": "mock"}`, "private", ""},
		{fmt.Sprintf(`{"credsStore": "missing", "credHelpers": {%q: "mock"}}`, r.host), "private", ""},
		{`{"credsStore": "missing"}`, "private", "docker-credential-missing"},
		{`{"credsStore": "missing"}`, "public", ""},
	} {
		must(t, os.WriteFile(os.Getenv("DOCKER_CONFIG")+"/config.json", []byte(c.config), 0o600), os.Chown(os.Getenv("DOCKER_CONFIG")+"/config.json", uid, -1))
		_, err := s.Pull(t.Context(), r.host+"/"+c.repository)
		if (err == nil) != (c.failure == "") || err != nil && !strings.Contains(err.Error(), c.failure) {
			t.Errorf("%s with %s: the error is %v, want %q", c.repository, c.config, err, c.failure)
		}
	}
}

func TestLoad(t *testing.T) {
	s, r := newStore(t), newRegistry(t)
	docker := files{
		"manifest.json": `[{"Config": "config.json", "RepoTags": ["app:1"], "Layers": ["1/layer.tar"]}]`,
		"config.json":   string(encode(t, configOf(t, base))), "1/layer.tar": string(base.tar(t)),
	}
	r.publish("latest", configOf(t, base, update), base, update)
	layout := files{"oci-layout": `{"imageLayoutVersion": "1.0.0"}`}
	for _, blob := range r.blobs {
		layout["blobs/sha256/"+digest.FromBytes(blob).Encoded()] = string(blob)
	}
	target := r.put(ocispec.MediaTypeImageIndex, r.blobs["latest"])
	target.Annotations = map[string]string{ocispec.AnnotationRefName: "latest"}
	layout["index.json"] = string(encode(t, ocispec.Index{Manifests: []ocispec.Descriptor{target}}))
	r.Close()

	for name, archive := range map[string][]byte{"app:1": compress(t, docker.tar(t)), "localhost/loaded@" + target.Digest.String(): layout.tar(t)} {
		loaded, err := s.Load(t.Context(), bytes.NewReader(archive))
		must(t, err)
		image, lease, err := s.Use(t.Context(), name)
		must(t, err)
		lease.Release()
		fixtures.Equal(t, "the loaded image", loaded[0].Layers, image.Layers)
	}
	if _, err := s.Load(t.Context(), bytes.NewReader(base.tar(t))); err == nil {
		t.Error("an archive without an image was loaded")
	}
	s.expect(t, 2)
}

func TestStoredImage(t *testing.T) {
	want := Image{
		Version: formatVersion, Name: "registry.example/app:1", Digest: digest.FromString("manifest"),
		Layers: []digest.Digest{digest.FromString("layer")}, Env: []string{"A=b"}, User: "app", Dir: "/work",
	}
	fixtures.Keep(t, "oci-image", func(t *testing.T, dir string) {
		s := Store{Dir: dir}
		must(t, s.put(want))
		fixtures.Write(t, s.LowerDirs(want)[0]+"/file", []byte("content"))
	}, func(t *testing.T, dir string) {
		s := Store{Dir: dir}
		image, lease, err := s.lookUp(want.Name)
		must(t, err)
		defer lease.Release()
		fixtures.Equal(t, "the image", image, want)
		fixtures.Equal(t, "its file", read(s.LowerDirs(image)[0]+"/file"), "content")
	})
}
