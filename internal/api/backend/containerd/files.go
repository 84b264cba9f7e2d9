package containerd

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/toolbox"
)

func fileRequest(op toolbox.Op, name string) (toolbox.Request, error) {
	absolute, err := backend.DataPath(name)
	return toolbox.Request{Op: op, Path: []byte(strings.TrimPrefix(absolute, backend.DataDir+"/"))}, err
}

// filesOf validates the files in a reply. It drops those that are invalid or over the limit, and reports that as truncation.
func filesOf(reply toolbox.Reply, limit int) (files []backend.File, truncated bool) {
	for _, f := range reply.Files {
		absolute, err := backend.DataPath(string(f.Path))
		if err != nil || f.Size < 0 || len(files) == limit {
			truncated = true
			continue
		}
		file := backend.File{ID: backend.FileID(absolute), Path: absolute, Size: f.Size, Modified: f.Modified, Source: backend.FromCode}
		if f.Uploaded {
			file.Source = backend.FromUser
		}
		files = append(files, file)
	}
	slices.SortFunc(files, func(a, b backend.File) int {
		return cmp.Or(a.Modified.Compare(b.Modified), cmp.Compare(a.Path, b.Path))
	})
	return files, truncated || reply.Truncated
}

// fileOf returns the file in a reply, and checks that it is the file that was requested.
func fileOf(r toolbox.Request, reply toolbox.Reply, err error) (backend.File, error) {
	if err != nil {
		return backend.File{}, err
	}
	files, _ := filesOf(reply, 1)
	if len(files) != 1 || files[0].Path != path.Join(backend.DataDir, string(r.Path)) {
		return backend.File{}, sandboxError("its reply is not about the file")
	}
	return files[0], nil
}

func (s *service) StatFile(ctx context.Context, ref backend.Ref, name string) (backend.File, error) {
	r, err := fileRequest(toolbox.OpStat, name)
	if err != nil {
		return backend.File{}, err
	}
	reply, err := s.quickCall(ctx, ref, r)
	return fileOf(r, reply, err)
}

func (s *service) DeleteFile(ctx context.Context, ref backend.Ref, name string) error {
	r, err := fileRequest(toolbox.OpDelete, name)
	if err == nil {
		_, err = s.quickCall(ctx, ref, r)
	}
	return err
}

func (s *service) ListFiles(ctx context.Context, ref backend.Ref, dir string) (files []backend.File, truncated bool, err error) {
	r := toolbox.Request{Op: toolbox.OpList, Path: []byte(".")}
	if clean := path.Clean(dir); clean != "." && clean != backend.DataDir {
		if r, err = fileRequest(toolbox.OpList, dir); err != nil {
			return nil, false, err
		}
	}
	r.MaxFiles = backend.MaxFiles
	reply, err := s.quickCall(ctx, ref, r)
	files, truncated = filesOf(reply, backend.MaxFiles)
	return files, truncated, err
}

func (s *service) WriteFile(ctx context.Context, ref backend.Ref, name string, content io.Reader) (backend.File, error) {
	r, err := fileRequest(toolbox.OpWrite, name)
	if err != nil {
		return backend.File{}, err
	}
	e, err := s.startToolbox(ctx, ref, true)
	if err != nil {
		return backend.File{}, err
	}
	defer e.end()
	// A toolbox that fails stops reading, so read its reply during the upload.
	var reply toolbox.Reply
	replied := make(chan error, 1)
	go func() {
		var err error
		reply, err = e.reply(r, nil)
		_ = e.stdin.Close() // This unblocks a pending write.
		replied <- err
	}()
	if err := e.upload(r, content); err != nil {
		return backend.File{}, fmt.Errorf("read the file's content: %w", err)
	}
	defer e.timeout(callDeadline)()
	err = <-replied
	return fileOf(r, reply, err)
}

// upload returns only an error from reading content. Any other failure shows in the reply.
func (e *execution) upload(r toolbox.Request, content io.Reader) error {
	if e.send(r) != nil {
		return nil
	}
	send := func(data []byte) bool {
		defer e.timeout(callDeadline)()
		return toolbox.WriteFrame(e.stdin, toolbox.Data, data) == nil
	}
	for buffer := make([]byte, 256<<10); ; {
		n, err := content.Read(buffer)
		if n > 0 && !send(buffer[:n]) {
			return nil
		}
		if err == io.EOF {
			send(nil)
			return nil
		} else if err != nil {
			return err
		}
	}
}

func (s *service) ReadFile(ctx context.Context, ref backend.Ref, name string) (backend.File, io.ReadCloser, error) {
	r, err := fileRequest(toolbox.OpRead, name)
	if err != nil {
		return backend.File{}, nil, err
	}
	e, err := s.startToolbox(ctx, ref, true)
	if err != nil {
		return backend.File{}, nil, err
	}
	stopTimer := e.timeout(callDeadline)
	reply, err := e.call(r, nil)
	stopTimer()
	file, err := fileOf(r, reply, err)
	if err != nil {
		e.end()
		return backend.File{}, nil, err
	}
	return file, &download{e, file.Size}, nil
}

// download reads a file's content from the toolbox.
type download struct {
	*execution
	left int64
}

func (d *download) Read(p []byte) (int, error) {
	if d.left == 0 {
		d.finished.Store(true)
		return 0, io.EOF
	}
	stopTimer := d.timeout(callDeadline)
	n, err := d.stdout.Read(p[:min(int64(len(p)), d.left)])
	stopTimer()
	d.left -= int64(n)
	if err != nil {
		err = d.explainReadError(err)
	}
	return n, err
}
