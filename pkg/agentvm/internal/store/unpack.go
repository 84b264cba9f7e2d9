package store

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/pkg/archive"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/containerd/log"
	"github.com/containerd/platforms"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/pkg/agentvm/internal/tartree"
)

const (
	// maxDocument bounds an index, a manifest or a config, which are read into memory.
	maxDocument = 8 << 20
	// maxLayers is what overlayfs can stack.
	maxLayers         = 500
	parallelDownloads = 3
)

// transfer is one pull or load. Its blobs are in a scratch directory, and only the unpacked layers are kept.
type transfer struct {
	Store
	scratch string
	blobs   blobDir
	// fetch adds a blob to blobs, and verifies its digest.
	fetch func(context.Context, ocispec.Descriptor) error
	lease Lease
	// decompressed counts the layers' tar streams, and unpacked counts the files that they create.
	decompressed, unpacked *budget
}

// transfer calls do with a new transfer.
func (s Store) transfer(ctx context.Context, do func(context.Context, *transfer) error) error {
	if err := s.makeDirs(); err != nil {
		return err
	}
	scratch, done, err := stored.Scratch(s.Dir)
	if err != nil {
		return err
	}
	defer done()
	limit := cmp.Or(s.Limit, defaultLimit)
	t := &transfer{
		Store: s, scratch: scratch, fetch: func(context.Context, ocispec.Descriptor) error { return nil },
		blobs:        blobDir{dir: scratch, downloaded: &budget{what: "an image's download", limit: limit}},
		decompressed: &budget{what: "an image's layers", limit: limit}, unpacked: &budget{what: "an image's files", limit: limit},
	}
	defer func() {
		t.lease.Release()
		_ = s.Collect() // The image may have replaced another, or be incomplete. The next Collect tries again.
	}()
	// containerd's libraries would log to the standard error of the caller's program.
	silent := logrus.New()
	silent.SetOutput(io.Discard)
	return do(log.WithLogger(ctx, logrus.NewEntry(silent)), t)
}

func checkDocument(desc ocispec.Descriptor) error {
	if desc.Size > maxDocument {
		return fmt.Errorf("%w: its %s has %d bytes", tartree.ErrTooLarge, desc.MediaType, desc.Size)
	}
	return nil
}

// ReaderAt implements content.Provider for an image's JSON documents, and fetches each when it is first read.
func (t *transfer) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	if err := checkDocument(desc); err != nil {
		return nil, err
	}
	if err := t.fetch(ctx, desc); err != nil {
		return nil, err
	}
	blob, err := t.blobs.ReaderAt(ctx, desc)
	if err == nil && blob.Size() != desc.Size {
		return nil, errors.Join(fmt.Errorf("the blob %s does not have its stated size", desc.Digest), blob.Close())
	}
	return blob, err
}

func (t *transfer) readJSON(ctx context.Context, desc ocispec.Descriptor, into any) error {
	data, err := content.ReadBlob(ctx, t, desc)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, into)
}

// add stores the variant of an image that suits this machine.
func (t *transfer) add(ctx context.Context, name string, target ocispec.Descriptor) (Image, error) {
	named, err := reference.Parse(name)
	if err != nil {
		return Image{}, err
	}
	if pinned, ok := named.(reference.Digested); ok && pinned.Digest() != target.Digest {
		return Image{}, fmt.Errorf("the digest in the name is not the image's, which is %s", target.Digest)
	}
	platform := platforms.Default()
	manifest, err := images.Manifest(ctx, t, target, platform)
	if err != nil {
		return Image{}, fmt.Errorf("find the manifest for %s: %w", platforms.DefaultString(), err)
	}
	var config ocispec.Image
	if err := t.readJSON(ctx, manifest.Config, &config); err != nil {
		return Image{}, fmt.Errorf("read the image's config: %w", err)
	}
	diffIDs := config.RootFS.DiffIDs
	switch {
	case !platform.Match(config.Platform):
		return Image{}, fmt.Errorf("the image is for %s, and this machine is %s", platforms.Format(config.Platform), platforms.DefaultString())
	case len(diffIDs) != len(manifest.Layers) || len(diffIDs) == 0 || len(diffIDs) > maxLayers:
		return Image{}, fmt.Errorf("the image has %d layers and %d layer digests, but needs 1 to %d of each", len(manifest.Layers), len(diffIDs), maxLayers)
	case slices.ContainsFunc(diffIDs, func(id digest.Digest) bool { return id.Validate() != nil }):
		return Image{}, errors.New("the image's config has an invalid layer digest")
	}
	image := Image{
		Name: name, Digest: target.Digest, Layers: identity.ChainIDs(slices.Clone(diffIDs)),
		Env: config.Config.Env, User: config.Config.User, Dir: config.Config.WorkingDir,
	}
	missing, err := t.fetchMissing(ctx, image.Layers, manifest.Layers)
	if err != nil {
		return Image{}, err
	}
	for _, i := range missing {
		if err := t.addLayer(ctx, image.Layers[:i+1], manifest.Layers[i], diffIDs[i]); err != nil {
			return Image{}, fmt.Errorf("unpack the layer %s: %w", manifest.Layers[i].Digest, err)
		}
	}
	return image, t.put(image)
}

// fetchMissing leases the layers that the store has, downloads the others, and returns the indexes of the downloads.
func (t *transfer) fetchMissing(ctx context.Context, ids []digest.Digest, blobs []ocispec.Descriptor) (missing []int, err error) {
	downloads, ctx := errgroup.WithContext(ctx)
	downloads.SetLimit(parallelDownloads)
	for i, id := range ids {
		leaseErr := t.lease.add(t.layerDir(id))
		if errors.Is(leaseErr, fs.ErrNotExist) {
			missing = append(missing, i)
			downloads.Go(func() error { return t.fetch(ctx, blobs[i]) })
		} else {
			err = errors.Join(err, leaseErr)
		}
	}
	return missing, errors.Join(err, downloads.Wait())
}

// addLayer unpacks the last layer of a chain, and leases it.
func (t *transfer) addLayer(ctx context.Context, chain []digest.Digest, blob ocispec.Descriptor, diffID digest.Digest) error {
	id, parents := chain[len(chain)-1], Image{Layers: chain[:len(chain)-1]}
	dir := filepath.Join(t.scratch, id.Encoded())
	root := filepath.Join(dir, "fs")
	if err := errors.Join(os.MkdirAll(root, 0o700), os.Chmod(root, 0o755)); err != nil {
		return err
	}
	if err := t.apply(ctx, root, t.LowerDirs(parents), blob, diffID); err != nil {
		return err
	}
	// The lock moves with the directory, so Collect never sees the new layer unlocked.
	if err := errors.Join(t.lease.add(dir), syncFilesystem(dir)); err != nil {
		return err
	}
	for {
		err := unix.Renameat2(unix.AT_FDCWD, dir, unix.AT_FDCWD, t.layerDir(id), unix.RENAME_NOREPLACE)
		if err == nil {
			return stored.Sync(t.layersDir())
		} else if err != unix.EEXIST {
			return &os.LinkError{Op: "rename", Old: dir, New: t.layerDir(id), Err: err}
		}
		// Another transfer has stored the same layer. Use that copy, unless it has been deleted again.
		if err := t.lease.add(t.layerDir(id)); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
}

// apply extracts a layer, and checks its diff ID. Images share layers by that ID, so without the check one image could
// plant files in another.
func (t *transfer) apply(ctx context.Context, root string, parents []string, blob ocispec.Descriptor, diffID digest.Digest) error {
	compressed, err := t.blobs.ReaderAt(ctx, blob)
	if err != nil {
		return err
	}
	defer compressed.Close() //nolint:errcheck // It is only read.
	plain, err := compression.DecompressStream(content.NewReader(compressed))
	if err != nil {
		return err
	}
	defer plain.Close() //nolint:errcheck // It is only read.
	verifier := diffID.Verifier()
	stream := io.TeeReader(meteredReader{plain, t.decompressed}, verifier)
	_, err = archive.Apply(ctx, root, stream,
		archive.WithConvertWhiteout(archive.OverlayConvertWhiteout), archive.WithParents(parents), archive.WithFilter(t.unpacked.entryFilter()))
	if err != nil {
		return err
	}
	if _, err := io.Copy(io.Discard, stream); err != nil { // The digest covers the padding after the last file.
		return err
	}
	if !verifier.Verified() {
		return fmt.Errorf("its content does not match the digest %s", diffID)
	}
	return nil
}

// syncFilesystem is much faster than a sync of each of a layer's files.
func syncFilesystem(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(unix.Syncfs(int(f.Fd())), f.Close())
}
