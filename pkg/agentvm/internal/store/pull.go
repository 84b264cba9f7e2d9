package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/images/archive"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/containerd/errdefs"
	"github.com/containerd/platforms"
	"github.com/distribution/reference"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/agentvm/agentvm/internal/sys/filelock"
)

// Use returns an image with a lease on its layers. It contacts the registry only if the store lacks the image.
func (s Store) Use(ctx context.Context, name string) (Image, *Lease, error) {
	name, err := completeName(name)
	if err != nil {
		return Image{}, nil, err
	}
	if image, lease, err := s.lookUp(name); !errors.Is(err, ErrNotFound) {
		return image, lease, err
	}
	unlock, err := s.lockPull(ctx, name)
	if err != nil {
		return Image{}, nil, err
	}
	defer unlock()
	if image, lease, err := s.lookUp(name); !errors.Is(err, ErrNotFound) {
		return image, lease, err
	}
	if _, err := s.pull(ctx, name); err != nil {
		return Image{}, nil, err
	}
	return s.lookUp(name)
}

func (s Store) lookUp(name string) (Image, *Lease, error) {
	image, err := s.get(name)
	if err != nil {
		return Image{}, nil, err
	}
	lease, err := s.Lease(image)
	return image, lease, err
}

// Pull asks the registry what a name means now, and downloads the layers that the store lacks.
func (s Store) Pull(ctx context.Context, name string) (Image, error) {
	name, err := completeName(name)
	if err != nil {
		return Image{}, err
	}
	unlock, err := s.lockPull(ctx, name)
	if err != nil {
		return Image{}, err
	}
	defer unlock()
	return s.pull(ctx, name)
}

// lockPull makes concurrent pulls of one name share a download.
func (s Store) lockPull(ctx context.Context, name string) (unlock func(), err error) {
	if err := s.makeDirs(); err != nil {
		return nil, err
	}
	path := s.recordFile(name) + ".lock"
	release, err := filelock.Lock(ctx, path)
	return func() {
		_ = os.Remove(path) // It is empty.
		release()
	}, err
}

func (s Store) pull(ctx context.Context, name string) (image Image, err error) {
	logins := &logins{}
	err = s.transfer(ctx, func(ctx context.Context, t *transfer) error {
		resolver := docker.NewResolver(docker.ResolverOptions{Hosts: registryHosts(ctx, logins)})
		resolved, target, err := resolver.Resolve(ctx, name)
		if errdefs.IsNotFound(err) {
			return ErrNotFound
		} else if err != nil {
			return err
		}
		fetcher, err := resolver.Fetcher(ctx, resolved)
		if err != nil {
			return err
		}
		t.fetch = func(ctx context.Context, desc ocispec.Descriptor) error {
			desc.URLs = nil // An image may not send this process to other servers.
			if err := remotes.Fetch(ctx, t.blobs, fetcher, desc); !errdefs.IsAlreadyExists(err) {
				return err
			}
			return nil
		}
		image, err = t.add(ctx, name, target)
		return err
	})
	if err != nil {
		return Image{}, errors.Join(fmt.Errorf("pull %s: %w", name, err), logins.failure())
	}
	return image, nil
}

// Load adds the images of an OCI or Docker archive, which may be compressed. An image without a name in the archive is
// named after its digest.
func (s Store) Load(ctx context.Context, r io.Reader) (loaded []Image, err error) {
	err = s.transfer(ctx, func(ctx context.Context, t *transfer) error {
		plain, err := compression.DecompressStream(r)
		if err != nil {
			return err
		}
		defer plain.Close() //nolint:errcheck // It is only read.
		t.blobs.headers = &budget{what: "an archive's headers", limit: maxHeaders}
		top, err := archive.ImportIndex(ctx, t.blobs, meteredReader{plain, t.blobs.headers})
		if err != nil {
			return err
		}
		var index ocispec.Index
		if err := t.readJSON(ctx, top, &index); err != nil {
			return err
		}
		for _, target := range index.Manifests {
			if target.Platform != nil && !platforms.Default().Match(*target.Platform) {
				continue
			}
			name, err := nameInArchive(target)
			if err != nil {
				return err
			}
			image, err := t.add(ctx, name, target)
			if err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
			loaded = append(loaded, image)
		}
		if len(loaded) == 0 {
			return fmt.Errorf("it contains no image for %s", platforms.DefaultString())
		}
		return nil
	})
	if err != nil {
		return loaded, fmt.Errorf("load the archive: %w", err)
	}
	return loaded, nil
}

func nameInArchive(target ocispec.Descriptor) (string, error) {
	name := target.Annotations[images.AnnotationImageName]
	// The OCI annotation is often a bare tag, which names no repository.
	if ref := target.Annotations[ocispec.AnnotationRefName]; reference.TagRegexp.FindString(ref) != ref {
		name = cmp.Or(name, ref)
	}
	return completeName(cmp.Or(name, "localhost/loaded@"+target.Digest.String()))
}
