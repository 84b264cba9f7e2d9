package backend

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/api/toolbox"
)

func fileRequest(op toolbox.Op, name string) (toolbox.Request, error) {
	absolute, err := dataPath(name)
	return toolbox.Request{Op: op, Path: []byte(strings.TrimPrefix(absolute, DataDir+"/"))}, err
}

// filesOf leaves out those that can have no ID, and reports whether it did.
func filesOf(reply toolbox.Reply, limit int) (files []File, truncated bool) {
	for _, f := range reply.Files {
		absolute, err := dataPath(string(f.Path))
		if err != nil || f.Size < 0 || len(files) == limit {
			truncated = true
			continue
		}
		file := File{ID: FileID(absolute), Path: absolute, Size: f.Size, Modified: f.Modified, Source: FromCode}
		if f.Uploaded {
			file.Source = FromUser
		}
		files = append(files, file)
	}
	slices.SortFunc(files, func(a, b File) int { return cmp.Or(a.Modified.Compare(b.Modified), cmp.Compare(a.Path, b.Path)) })
	return files, truncated || reply.Truncated
}

// fileOf returns the file that the request was about.
func fileOf(r toolbox.Request, reply toolbox.Reply, err error) (File, error) {
	if err != nil {
		return File{}, err
	}
	files, _ := filesOf(reply, 1)
	if len(files) != 1 || files[0].Path != path.Join(DataDir, string(r.Path)) {
		return File{}, broken("its reply is not about the file")
	}
	return files[0], nil
}

func (s *service) StatFile(ctx context.Context, ref Ref, name string) (File, error) {
	r, err := fileRequest(toolbox.OpStat, name)
	if err != nil {
		return File{}, err
	}
	reply, err := s.ask(ctx, ref, r)
	return fileOf(r, reply, err)
}

func (s *service) DeleteFile(ctx context.Context, ref Ref, name string) error {
	r, err := fileRequest(toolbox.OpDelete, name)
	if err == nil {
		_, err = s.ask(ctx, ref, r)
	}
	return err
}

func (s *service) ListFiles(ctx context.Context, ref Ref, dir string) (files []File, truncated bool, err error) {
	r := toolbox.Request{Op: toolbox.OpList, Path: []byte(".")}
	if clean := path.Clean(dir); clean != "." && clean != DataDir {
		if r, err = fileRequest(toolbox.OpList, dir); err != nil {
			return nil, false, err
		}
	}
	r.MaxFiles = MaxFiles
	reply, err := s.ask(ctx, ref, r)
	if err != nil {
		return nil, false, err
	}
	files, truncated = filesOf(reply, MaxFiles)
	return files, truncated, nil
}

func (s *service) WriteFile(ctx context.Context, ref Ref, name string, content io.Reader) (File, error) {
	r, err := fileRequest(toolbox.OpWrite, name)
	if err != nil {
		return File{}, err
	}
	e, err := s.serve(ctx, ref)
	if err != nil {
		return File{}, err
	}
	defer e.end()
	// A steward that fails stops reading, so its reply is awaited meanwhile.
	var reply toolbox.Reply
	replied := make(chan error, 1)
	go func() {
		var err error
		reply, err = e.reply(r, nil)
		_ = e.stdin.Close() // This ends a write that waits.
		replied <- err
	}()
	if err := e.upload(r, content); err != nil {
		return File{}, fmt.Errorf("read the file's content: %w", err)
	}
	defer e.within(callDeadline)()
	err = <-replied
	return fileOf(r, reply, err)
}

// upload returns only content's error. The reply tells of any other.
func (e *execution) upload(r toolbox.Request, content io.Reader) error {
	if e.send(r) != nil {
		return nil
	}
	send := func(data []byte) bool {
		defer e.within(callDeadline)()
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

func (s *service) ReadFile(ctx context.Context, ref Ref, name string) (File, io.ReadCloser, error) {
	r, err := fileRequest(toolbox.OpRead, name)
	if err != nil {
		return File{}, nil, err
	}
	e, err := s.serve(ctx, ref)
	if err != nil {
		return File{}, nil, err
	}
	inTime := e.within(callDeadline)
	reply, err := e.call(r, nil)
	inTime()
	file, err := fileOf(r, reply, err)
	if err != nil {
		e.end()
		return File{}, nil, err
	}
	return file, &download{e, file.Size}, nil
}

// download is a file's content.
type download struct {
	e    *execution
	left int64
}

func (d *download) Read(p []byte) (int, error) {
	if d.left == 0 {
		d.e.finished.Store(true)
		return 0, io.EOF
	}
	inTime := d.e.within(callDeadline)
	n, err := d.e.stdout.Read(p[:min(int64(len(p)), d.left)])
	inTime()
	if d.left -= int64(n); err != nil {
		err = d.e.whyCut(err)
	}
	return n, err
}

func (d *download) Close() error {
	d.e.end()
	return nil
}
