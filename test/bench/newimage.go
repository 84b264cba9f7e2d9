//go:build e2e

package main

import (
	"archive/tar"
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

const largeImage = "agentvm.test/large:latest"

// storedImage describes an image in containerd's content store.
type storedImage struct {
	manifest oci.Manifest
	config   oci.Image
}

func readImage(name string) (stored storedImage, err error) {
	listed, err := output("ctr", "images", "ls", "name=="+name)
	if err != nil {
		return stored, err
	}
	manifest := regexp.MustCompile(`sha256:[0-9a-f]{64}`).Find(listed)
	if manifest == nil {
		return stored, fmt.Errorf("%s is missing: add it with `test/with-env --image`", name)
	}
	if err := readBlob(digest.Digest(manifest), &stored.manifest); err != nil {
		return stored, err
	}
	err = readBlob(stored.manifest.Config.Digest, &stored.config)
	return stored, err
}

func readBlob(sum digest.Digest, into any) error {
	content, err := output("ctr", "content", "get", sum.String())
	if err != nil {
		return err
	}
	return json.Unmarshal(content, into)
}

// importVariant imports the image with one more tiny layer, and returns the new name. agentvm has never seen that chain of
// layers, and containerd need not unpack the large layers again, which would take minutes in the lab.
func (s storedImage) importVariant() (string, error) {
	unique := strings.ToLower(rand.Text())
	name := "agentvm.test/new:" + unique
	layer, err := tarOf(map[string][]byte{unique: nil})
	if err != nil {
		return "", err
	}
	files := map[string][]byte{oci.ImageLayoutFile: jsonOf(oci.ImageLayout{Version: oci.ImageLayoutVersion})}
	addBlob := func(mediaType string, content []byte) oci.Descriptor {
		sum := digest.FromBytes(content)
		files["blobs/sha256/"+sum.Encoded()] = content
		return oci.Descriptor{MediaType: mediaType, Digest: sum, Size: int64(len(content))}
	}
	top := addBlob(oci.MediaTypeImageLayer, layer)
	s.config.RootFS.DiffIDs, s.config.History = append(slices.Clone(s.config.RootFS.DiffIDs), top.Digest), nil
	s.manifest.Layers = append(slices.Clone(s.manifest.Layers), top)
	s.manifest.Config = addBlob(oci.MediaTypeImageConfig, jsonOf(s.config))
	manifest := addBlob(oci.MediaTypeImageManifest, jsonOf(s.manifest))
	manifest.Annotations = map[string]string{"io.containerd.image.name": name}
	files[oci.ImageIndexFile] = jsonOf(oci.Index{Versioned: s.manifest.Versioned, Manifests: []oci.Descriptor{manifest}})
	archive, err := tarOf(files)
	if err != nil {
		return "", err
	}
	importer := exec.Command("ctr", "images", "import", "--local", "-")
	importer.Stdin = bytes.NewReader(archive)
	if printed, err := importer.CombinedOutput(); err != nil {
		return "", fmt.Errorf("import %s: %w: %s", name, err, printed)
	}
	return name, nil
}

func jsonOf(value any) []byte {
	encoded, _ := json.Marshal(value) // The image specification's types always encode.
	return encoded
}

func tarOf(files map[string][]byte) ([]byte, error) {
	var all bytes.Buffer
	archive := tar.NewWriter(&all)
	for name, content := range files {
		headerErr := archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(content))})
		if _, err := archive.Write(content); headerErr != nil || err != nil {
			return nil, errors.Join(headerErr, err)
		}
	}
	err := archive.Close()
	return all.Bytes(), err
}
