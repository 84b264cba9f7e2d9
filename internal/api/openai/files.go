package openai

import (
	"crypto/rand"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
)

// formOverhead is what an upload's body may have besides the file.
const formOverhead = 8 << 10

type fileObject struct {
	ID          string `json:"id"`
	Object      string `json:"object"`
	ContainerID string `json:"container_id"`
	Path        string `json:"path"`
	Bytes       int64  `json:"bytes"`
	CreatedAt   int64  `json:"created_at"`
	Source      string `json:"source"`

	modified time.Time
}

func (o fileObject) position() position { return position{o.modified, o.ID} }

func fileOf(container string, f backend.File) fileObject {
	return fileObject{f.ID, "container.file", container, f.Path, f.Size, f.Modified.Unix(), string(f.Source), f.Modified}
}

func filesOf(container string, files []backend.File) []fileObject {
	objects := make([]fileObject, len(files))
	for i, f := range files {
		objects[i] = fileOf(container, f)
	}
	return objects
}

// wrongPart refuses a field of an upload other than its one file.
func wrongPart(name string) error {
	if name == "file_id" {
		return unsupported(name, "it has no Files API, so send the content as `file`")
	}
	return invalid("file", "must be the only part of a multipart/form-data body, and have a file name")
}

// onlyPart is a form's part that fails at its end if another follows, so that nothing is written.
type onlyPart struct {
	part *multipart.Part
	form *multipart.Reader
	err  error
}

func (p *onlyPart) Read(b []byte) (int, error) {
	if p.err != nil {
		return 0, p.err
	}
	n, err := p.part.Read(b)
	if err == io.EOF {
		var next *multipart.Part
		if next, err = p.form.NextPart(); err == nil {
			p.err = wrongPart(next.FormName())
			return n, p.err
		}
	}
	if p.err = err; err != nil && err != io.EOF {
		p.err = bodyError(err)
	}
	return n, p.err
}

func (s *Server) createFile(c call) (any, error) {
	form, err := s.openForm(c)
	if err != nil {
		return nil, err
	}
	part, err := form.NextPart()
	if err == io.EOF {
		return nil, wrongPart("")
	} else if err != nil {
		return nil, bodyError(err)
	}
	// Part.FileName would drop the directories. A malformed header has no parameters.
	_, disposition, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
	if part.FormName() != "file" || disposition["filename"] == "" {
		return nil, wrongPart(part.FormName())
	}
	name := disposition["filename"]
	if name == "anonymous_file" || name == "upload" { // OpenAI's clients give these to all content that has no name.
		name += "-" + strings.ToLower(rand.Text()[:10])
	}
	file, err := c.account.WriteFile(c.r.Context(), c.container(), name, &onlyPart{part: part, form: form})
	return fileOf(c.container(), file), err
}

func (s *Server) openForm(c call) (*multipart.Reader, error) {
	mediaType, parameters, _ := mime.ParseMediaType(c.r.Header.Get("Content-Type"))
	if mediaType != "multipart/form-data" {
		var body struct {
			FileID *string `json:"file_id"`
		}
		if s.decode(c, &body) == nil && body.FileID != nil {
			return nil, wrongPart("file_id")
		}
		return nil, wrongPart("")
	}
	if limitBody(c, s.gate.Settings.Limits.File+formOverhead) != nil {
		return nil, s.gate.FileTooLarge()
	}
	return multipart.NewReader(c.r.Body, parameters["boundary"]), nil
}

func (s *Server) listFiles(c call) (any, error) {
	query, err := readPageQuery(c)
	if err != nil {
		return nil, err
	}
	l, err := s.remainingFiles(c, query)
	if err != nil {
		return nil, err
	}
	p := firstPage(c, &s.cursors, query, l.rest)
	if p.Truncated = l.truncated; p.HasMore {
		l.rest = l.rest[len(p.Data):]
		s.listings.keep(listingKey{cursorKey(c, *p.LastID), query.direction}, l)
	}
	return p, nil
}

// remainingFiles asks the sandbox, unless the page before has left its listing.
func (s *Server) remainingFiles(c call, query pageQuery) (l listing, err error) {
	if l, ok := s.listings.take(listingKey{cursorKey(c, query.after), query.direction}); ok {
		return l, c.account.Touch(c.r.Context(), c.container())
	}
	files, truncated, err := c.account.ListFiles(c.r.Context(), c.container(), "")
	if err != nil {
		return l, err
	}
	all := filesOf(c.container(), files)
	l.truncated, l.bytes = truncated, sizeOf(all)
	l.rest, err = remaining(c, &s.cursors, query, all)
	return l, err
}

func getFile(c call) (any, error) {
	name, err := backend.FilePath(c.r.PathValue("file_id"))
	if err != nil {
		return nil, err
	}
	file, err := c.account.StatFile(c.r.Context(), c.container(), name)
	return fileOf(c.container(), file), err
}

func deleteFile(c call) (any, error) {
	id := c.r.PathValue("file_id")
	name, err := backend.FilePath(id)
	if err != nil {
		return nil, err
	}
	return deletedObject{id, "container.file.deleted", true}, c.account.DeleteFile(c.r.Context(), c.container(), name)
}

// getFileContent sends a download, which no browser shows as a page of the API's origin.
func getFileContent(c call) (any, error) {
	name, err := backend.FilePath(c.r.PathValue("file_id"))
	if err != nil {
		return nil, err
	}
	return nil, c.account.ReadFile(c.r.Context(), c.container(), name, func(file backend.File, content io.Reader) error {
		header := c.w.Header()
		header.Set("Content-Type", "application/octet-stream")
		header.Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": path.Base(name)}))
		header.Set("Content-Security-Policy", "sandbox; default-src 'none'")
		header.Set("Content-Length", strconv.FormatInt(file.Size, 10))
		if _, err := io.Copy(c.w, content); err != nil {
			panic(http.ErrAbortHandler) // It is too late for a status, and a part must not pass for the whole.
		}
		return nil
	})
}
