package store

import (
	"archive/tar"
	"fmt"
	"io"
	"strings"
	"sync/atomic"

	"github.com/agentvm/agentvm/pkg/agentvm/internal/tartree"
)

const (
	defaultLimit = 64 << 30
	// entryCost is what each file counts beside its content. It bounds the number of empty files.
	entryCost = 4096
	// maxHeaders bounds the bytes of an archive that are not blobs, because the importer keeps names and manifests in memory.
	maxHeaders = 64 << 20
)

// budget counts bytes against a limit. It is safe for concurrent use.
type budget struct {
	what  string
	limit int64
	used  atomic.Int64
}

func (b *budget) spend(n int64) error {
	if n > b.limit || b.used.Add(n) > b.limit {
		return fmt.Errorf("%w of %d bytes for %s", tartree.ErrTooLarge, b.limit, b.what)
	}
	return nil
}

// meteredReader fails once its budget is spent.
type meteredReader struct {
	io.ReadCloser
	budget *budget
}

func (r meteredReader) Read(p []byte) (int, error) {
	n, err := r.ReadCloser.Read(p)
	if err := r.budget.spend(int64(n)); err != nil {
		return 0, err
	}
	return n, err
}

// entryFilter charges each entry of a layer before it is unpacked: its size, which includes the holes of a sparse file, and the
// parent directories that it may create.
func (b *budget) entryFilter() func(*tar.Header) (bool, error) {
	var previous string
	return func(header *tar.Header) (bool, error) {
		name, shared := header.Name+"/", 0
		for shared < min(len(name), len(previous)) && name[shared] == previous[shared] {
			shared++
		}
		previous = name
		if err := b.spend(entryCost * int64(max(1, strings.Count(name[shared:], "/")))); err != nil {
			return false, err
		}
		return true, b.spend(max(0, header.Size))
	}
}
