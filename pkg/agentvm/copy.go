package agentvm

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"

	"github.com/agentvm/agentvm/internal/sys/tail"
	"github.com/agentvm/agentvm/pkg/agentvm/internal/tartree"
	"github.com/agentvm/agentvm/pkg/agentvm/support/guest"
)

const copyBuffer = 64 << 10

// CopyIn makes sandboxPath a copy of the file or directory at hostPath. The copy belongs to the sandbox's user. A relative
// sandboxPath starts at the sandbox's working directory.
//
// Missing parent directories are created, existing files are replaced, and an existing directory keeps its other files.
// Symbolic links inside a directory are copied as links. Devices, sockets and FIFOs are left out.
func (s *Sandbox) CopyIn(ctx context.Context, hostPath, sandboxPath string) error {
	if _, err := os.Stat(hostPath); err != nil {
		return err
	}
	archive, w := io.Pipe()
	packed := make(chan struct{})
	go func() {
		defer close(packed)
		w.CloseWithError(tartree.Pack(w, hostPath))
	}()
	cmd := s.toolboxCommand(ctx, guest.Unpack, sandboxPath)
	cmd.Stdin = bufio.NewReaderSize(archive, copyBuffer)
	err := cmd.runToolbox()
	_ = archive.Close() // It never fails.
	<-packed
	if err != nil {
		return fmt.Errorf("copy %s into the sandbox: %w", hostPath, err)
	}
	return nil
}

// CopyOut makes hostPath a copy of the file or directory at sandboxPath, by the same rules as CopyIn. If sandboxPath does not
// exist, the error matches [fs.ErrNotExist].
//
// The sandbox is not trusted. CopyOut writes nothing outside hostPath, and fails with [ErrTooLarge] beyond Options.MaxCopy. It
// leaves out symbolic links that lead out of the copy, and drops setuid and setgid bits. The files belong to the calling process.
// After a failure, the files that were complete remain.
func (s *Sandbox) CopyOut(ctx context.Context, sandboxPath, hostPath string) error {
	if hostPath == "" {
		return errors.New("the destination of a copy is empty")
	}
	archive, w := io.Pipe()
	unpacked := make(chan error, 1)
	go func() {
		err := tartree.Unpack(bufio.NewReaderSize(archive, copyBuffer), hostPath, tartree.Options{Limit: s.runtime.options.MaxCopy})
		archive.CloseWithError(err) // If the guest sends more, the command fails with this error.
		unpacked <- err
	}()
	cmd := s.toolboxCommand(ctx, guest.Pack, sandboxPath)
	cmd.Stdout = w
	err := cmd.runToolbox()
	w.CloseWithError(err)
	if unpackErr := <-unpacked; err == nil {
		err = unpackErr
	}
	if err != nil {
		return fmt.Errorf("copy %s out of the sandbox: %w", sandboxPath, err)
	}
	return nil
}

// resolve makes a path in the sandbox absolute.
func (s *Sandbox) resolve(name string) string {
	if path.IsAbs(name) {
		return name
	}
	return path.Join(s.config.Dir, name)
}

// toolboxCommand returns a Cmd that runs one of the modes of package guest on a path.
func (s *Sandbox) toolboxCommand(ctx context.Context, mode, path string) *Cmd {
	return &Cmd{ctx: ctx, sandbox: s, mode: mode, Dir: path}
}

// runToolbox runs a toolboxCommand, and turns its message into an error.
func (c *Cmd) runToolbox() error {
	message := tail.New()
	c.Stderr = message
	err := c.Run()
	if exit, ok := errors.AsType[*ExitError](err); ok {
		return toolboxError{exit.Code, message.String()}
	}
	return err
}

// toolboxError is a failure that the toolbox has reported.
type toolboxError struct {
	status  int
	message string
}

func (e toolboxError) Error() string {
	if e.message == "" {
		return fmt.Sprint("the sandbox's toolbox exited with status ", e.status)
	}
	return e.message
}

func (e toolboxError) Is(target error) bool {
	return target == fs.ErrNotExist && e.status == guest.StatusNotFound
}
