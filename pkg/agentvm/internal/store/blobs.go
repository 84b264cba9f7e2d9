package store

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/plugins/content/local"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// blobDir holds the verified blobs of one transfer. containerd's local store would do, but on a filesystem without fs-verity it
// logs a warning to the standard error, which only a process-wide setting can stop.
type blobDir struct {
	// Store is nil. Fetching and importing use only the methods below.
	content.Store
	dir string
	// downloaded is charged for each blob. headers, unless it is nil, is credited with the content of each blob.
	downloaded, headers *budget
}

func (b blobDir) path(d digest.Digest) string { return filepath.Join(b.dir, d.String()) }

func (b blobDir) ReaderAt(_ context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	if err := desc.Digest.Validate(); err != nil {
		return nil, err
	}
	// The importer reads the documents of a Docker archive from here, each into memory.
	if images.IsConfigType(desc.MediaType) || images.IsManifestType(desc.MediaType) {
		if err := checkDocument(desc); err != nil {
			return nil, err
		}
	}
	return local.OpenReader(b.path(desc.Digest))
}

// Walk finds nothing. The importer calls it to look for blobs of earlier imports.
func (blobDir) Walk(context.Context, content.WalkFunc, ...string) error { return nil }

func (b blobDir) Writer(_ context.Context, options ...content.WriterOpt) (content.Writer, error) {
	var o content.WriterOpts
	for _, option := range options {
		if err := option(&o); err != nil {
			return nil, err
		}
	}
	algorithm := digest.Canonical
	if expected := o.Desc.Digest; expected != "" {
		if err := expected.Validate(); err != nil {
			return nil, err
		}
		if _, err := os.Stat(b.path(expected)); err == nil {
			return nil, errdefs.ErrAlreadyExists
		}
		algorithm = expected.Algorithm()
	}
	if err := b.downloaded.spend(entryCost); err != nil {
		return nil, err
	}
	f, err := os.CreateTemp(b.dir, "partial-")
	if err != nil {
		return nil, err
	}
	return &blobWriter{blobs: b, file: f, digester: algorithm.Digester()}, nil
}

// blobWriter gives a blob its name only once its digest has been checked.
type blobWriter struct {
	blobs    blobDir
	file     *os.File
	digester digest.Digester
	written  int64
}

func (w *blobWriter) Write(p []byte) (int, error) {
	if err := w.blobs.downloaded.spend(int64(len(p))); err != nil {
		return 0, err
	}
	if w.blobs.headers != nil {
		w.blobs.headers.used.Add(-int64(len(p)))
	}
	n, err := w.file.Write(p)
	_, _ = w.digester.Hash().Write(p[:n]) // It never fails.
	w.written += int64(n)
	return n, err
}

func (w *blobWriter) Commit(_ context.Context, _ int64, expected digest.Digest, _ ...content.Opt) error {
	if expected != "" && w.Digest() != expected {
		return fmt.Errorf("the blob %s has arrived with the digest %s", expected, w.Digest())
	}
	return os.Rename(w.file.Name(), w.blobs.path(w.Digest()))
}

func (w *blobWriter) Close() error                    { return w.file.Close() }
func (w *blobWriter) Digest() digest.Digest           { return w.digester.Digest() }
func (w *blobWriter) Status() (content.Status, error) { return content.Status{Offset: w.written}, nil }

// Truncate is only for resuming a download, which a transfer never does.
func (w *blobWriter) Truncate(int64) error { return errors.ErrUnsupported }
