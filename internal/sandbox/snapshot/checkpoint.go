package snapshot

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/agentvm/agentvm/internal/sys/atomicfile"
	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/wire"
)

// CheckpointFile holds a whole checkpoint: the manifest on one line, and then each part, packed. A single file can be replaced
// atomically, and packing removes the holes that containerd's archive would fill with zeros.
const CheckpointFile = "agentvm.checkpoint"

const maxManifest = 1 << 20

// WriteCheckpoint stores the manifest and its parts in dir. If it fails, an earlier checkpoint there is unchanged.
func WriteCheckpoint(ctx context.Context, dir string, m *Manifest) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	from, to := io.Pipe()
	packed := make(chan struct{})
	go func() {
		defer close(packed)
		to.CloseWithError(pack(ctx, to, m))
	}()
	err := atomicfile.Write(filepath.Join(dir, CheckpointFile), from, 0o600)
	from.CloseWithError(err)
	<-packed
	if err != nil {
		return err
	}
	return stored.Sync(dir)
}

func pack(ctx context.Context, to io.Writer, m *Manifest) error {
	buffered := bufio.NewWriterSize(to, 256<<10)
	if err := json.NewEncoder(buffered).Encode(m); err != nil {
		return err
	}
	for _, p := range m.Parts {
		f, err := os.Open(p.path)
		if err != nil {
			return err
		}
		stop := context.AfterFunc(ctx, func() { _ = f.Close() })
		err = errors.Join(sparse.Pack(buffered, f), f.Close())
		stop()
		if err != nil {
			return err
		}
	}
	return buffered.Flush()
}

// OpenCheckpoint reads what WriteCheckpoint has written.
func OpenCheckpoint(dir string) (*Saved, error) {
	f, err := os.Open(filepath.Join(dir, CheckpointFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("the checkpoint has no %s: agentvm restores only its own", CheckpointFile)
	}
	if err != nil {
		return nil, err
	}
	from := bufio.NewReaderSize(f, maxManifest)
	s := &Saved{Purpose: wire.Purpose_CHECKPOINT, Title: "the checkpoint", source: f, fetch: func(_ context.Context, p Part, to string) error {
		part, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, modeOf(p))
		if err != nil {
			return err
		}
		return errors.Join(sparse.Unpack(part, from), part.Chmod(modeOf(p)), part.Close())
	}}
	line, _ := from.ReadSlice('\n') // A truncated line fails to parse.
	if err := s.read(line); err != nil {
		s.Close()
		return nil, fmt.Errorf("the checkpoint cannot be read: %w", err)
	}
	return s, nil
}
