package agentvm

import (
	"context"
	"io"

	"github.com/agentvm/agentvm/pkg/agentvm/internal/store"
)

// Image is a stored image. All programs on the machine share the store, which is separate from Docker's and containerd's.
type Image struct {
	// Name is complete, with a registry and a tag or digest.
	Name string
	// Digest identifies the manifest or index that the name referred to when the image was stored.
	Digest string
}

func publicImage(image store.Image) Image { return Image{image.Name, image.Digest.String()} }

func publicImages(stored []store.Image) (all []Image) {
	for _, image := range stored {
		all = append(all, publicImage(image))
	}
	return all
}

// Pull stores the current version of an image. Start pulls a missing image by itself, so Pull is needed only to update a tag or
// to download ahead of time.
//
// It uses the credentials of `docker login`, including credential helpers. Under sudo, those are the credentials of the user who
// ran sudo. A registry on localhost may use plain HTTP.
func (r *Runtime) Pull(ctx context.Context, name string) (Image, error) {
	ctx, done, err := r.begin(ctx)
	if err != nil {
		return Image{}, err
	}
	defer done()
	image, err := r.images.Pull(ctx, name)
	return publicImage(image), orCause(ctx, err)
}

// Load stores the images in a tar archive, as `docker save` or an OCI tool writes it. The archive may be compressed with gzip or
// zstd. An image that has no name in the archive gets a name that contains its digest.
//
// The archive chooses the names, and replaces those tags for every program on the machine, so load only archives that you trust.
// If Load is cancelled, it does not wait for a Read that is in progress.
func (r *Runtime) Load(ctx context.Context, archive io.Reader) ([]Image, error) {
	ctx, done, err := r.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	loaded, err := r.images.Load(ctx, &cancellableReader{ctx: ctx, from: archive})
	return publicImages(loaded), orCause(ctx, err)
}

// cancellableReader fails as soon as ctx ends, even during a Read that is blocked.
type cancellableReader struct {
	ctx  context.Context
	from io.Reader
	// buffer keeps a Read that has been abandoned from writing to the caller's memory.
	buffer [256 << 10]byte
}

func (c *cancellableReader) Read(p []byte) (int, error) {
	if c.ctx.Err() != nil {
		return 0, context.Cause(c.ctx)
	}
	var n int
	result := make(chan error, 1)
	go func() {
		var err error
		n, err = c.from.Read(c.buffer[:min(len(p), len(c.buffer))])
		result <- err
	}()
	select {
	case err := <-result:
		return copy(p, c.buffer[:n]), err
	case <-c.ctx.Done():
		return 0, context.Cause(c.ctx)
	}
}

// Images lists the stored images, sorted by name.
func (r *Runtime) Images() ([]Image, error) {
	if r.life.Err() != nil {
		return nil, ErrClosed
	}
	all, err := r.images.List()
	return publicImages(all), err
}

// RemoveImage deletes a stored image. Sandboxes that use it keep working, and its space is freed when the last of them is closed.
// If their program dies first, the next Open frees the space.
func (r *Runtime) RemoveImage(name string) error {
	if r.life.Err() != nil {
		return ErrClosed
	}
	return r.images.Remove(name)
}
