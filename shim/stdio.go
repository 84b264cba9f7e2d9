package shim

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/stdio"
	"github.com/agentvm/agentvm/internal/settings"
)

// loggerGrace is how long, on hardware, a logging program gets to finish: first by itself, and then after SIGTERM.
const loggerGrace = 2 * time.Second

// openIO opens what containerd's stdio URIs name: FIFOs, a file, or a logging program, which is told the process's id.
func (s *Service) openIO(node settings.Node, id string, names stdio.Names, terminal bool) sandbox.OpenIO {
	return func(ctx context.Context) (_ *stdio.IO, err error) {
		io := &stdio.IO{Terminal: terminal}
		uri, notURI := url.Parse(names.Stdout)
		// As with runc, a file or a program that is named for stdout gets both outputs.
		switch {
		case notURI != nil || uri.Scheme == "" || uri.Scheme == "fifo":
			err = io.OpenOutputs(fifoPath(names.Stdout), fifoPath(names.Stderr), false)
		case uri.Scheme == "file":
			if err = os.MkdirAll(filepath.Dir(uri.Path), 0o755); err == nil {
				err = io.OpenOutputs(uri.Path, uri.Path, true)
			}
		case uri.Scheme == "binary" || uri.Scheme == "binary-v2":
			l, pipes, err := startLogger(ctx, uri, []string{"CONTAINER_ID=" + id, "CONTAINER_NAMESPACE=" + s.namespace}, node.Deadline(loggerGrace))
			if err != nil {
				return nil, err
			}
			io = stdio.FromFiles(nil, pipes[0], pipes[1], terminal)
			io.AfterClose = l.stop
		default:
			err = fmt.Errorf("unknown stdio scheme %q: use fifo, file, binary or binary-v2", uri.Scheme)
		}
		if err == nil && names.Stdin != "" {
			err = io.OpenStdin(fifoPath(names.Stdin))
		}
		if err != nil {
			io.Close()
			return nil, err
		}
		io.Names = names
		return io, nil
	}
}

func fifoPath(name string) string { return strings.TrimPrefix(name, "fifo://") }
