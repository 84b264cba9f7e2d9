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

const (
	// formOverhead is the room in an upload's body for the multipart headers.
	formOverhead = 8 << 10
	// listingTTL is how long after one page the next page may come from the same listing.
	listingTTL = time.Minute
	// maxListingBytes bounds the memory of all cached listings together.
	maxListingBytes = 64 << 20
)

// listing holds the sorted files that follow a page. A sandbox can only list all its files at once, so without this cache
// each page would cost as much as the whole list.
type listing struct {
	rest      []fileObject
	truncated bool
	// bytes is the size of the whole listing, all of which rest keeps in memory.
	bytes int
}

// listingKey identifies the request for the next page.
type listingKey struct {
	after     cursor
	direction int
}

type fileObject struct {
	ID          string `json:"id"`
	Object      string `json:"object"`
	ContainerID string `json:"container_id"`
	Path        string `json:"path"`
	Bytes       int64  `json:"bytes"`
	CreatedAt   int64  `json:"created_at"`
	Source      string `json:"source"`

	position
}

func fileOf(container string, f backend.File) fileObject {
	return fileObject{f.ID, "container.file", container, f.Path, f.Size, f.Modified.Unix(), string(f.Source), position{f.Modified, f.ID}}
}

func filesOf(container string, files []backend.File) []fileObject {
	objects := make([]fileObject, len(files))
	for i, f := range files {
		objects[i] = fileOf(container, f)
	}
	return objects
}

// wrongPart is the error for an upload that is not exactly one file.
func wrongPart(name string) error {
	if name == "file_id" {
		return unsupported(name, "it has no Files API, so send the content as `file`")
	}
	return invalid("file", "must be the only part of a multipart/form-data body, and have a file name")
}

// solePart reads a form's first part. If another part follows, it fails in place of io.EOF, so that the file is not written.
type solePart struct {
	part *multipart.Part
	form *multipart.Reader
	err  error
}

func (p *solePart) Read(b []byte) (int, error) {
	if p.err != nil {
		return 0, p.err
	}
	n, err := p.part.Read(b)
	var next *multipart.Part
	if err == io.EOF {
		next, err = p.form.NextPart()
	}
	p.err = err
	if next != nil {
		p.err = wrongPart(next.FormName())
	} else if err != nil && err != io.EOF {
		p.err = bodyError(err)
	}
	return n, p.err
}

func createFile(c call) (any, error) {
	form, err := openForm(c)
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
	if name == "anonymous_file" || name == "upload" { // OpenAI's clients use these names for all unnamed content.
		name += "-" + strings.ToLower(rand.Text()[:10])
	}
	file, err := c.account.WriteFile(c.r.Context(), c.container(), name, &solePart{part: part, form: form})
	return fileOf(c.container(), file), err
}

func openForm(c call) (*multipart.Reader, error) {
	mediaType, parameters, _ := mime.ParseMediaType(c.r.Header.Get("Content-Type"))
	if mediaType != "multipart/form-data" {
		var body struct {
			FileID *string `json:"file_id"`
		}
		if c.decode(&body) == nil && body.FileID != nil {
			return nil, wrongPart("file_id")
		}
		return nil, wrongPart("")
	}
	if c.limitBody(c.limits().File+formOverhead) != nil {
		return nil, c.account.Gate.FileTooLarge()
	}
	return multipart.NewReader(c.r.Body, parameters["boundary"]), nil
}

func (d *Dialect) listFiles(c call) (any, error) {
	query, err := readPageQuery(c)
	if err != nil {
		return nil, err
	}
	l, err := d.remainingFiles(c, query)
	if err != nil {
		return nil, err
	}
	p := firstPage(c, d.cursors, query, l.rest)
	p.Truncated = l.truncated
	if p.HasMore {
		l.rest = l.rest[len(p.Data):]
		d.listings.put(listingKey{c.cursor(*p.LastID), query.direction}, l, l.bytes)
	}
	return p, nil
}

// remainingFiles uses the previous page's listing if it is cached, but only once: a repeated request asks the sandbox again.
func (d *Dialect) remainingFiles(c call, query pageQuery) (l listing, err error) {
	if l, ok := d.listings.get(listingKey{c.cursor(query.after), query.direction}, true); ok {
		return l, c.account.Touch(c.r.Context(), c.container())
	}
	files, truncated, err := c.account.ListFiles(c.r.Context(), c.container(), "")
	if err != nil {
		return l, err
	}
	all := filesOf(c.container(), files)
	const overhead = 192
	for _, f := range all {
		l.bytes += overhead + len(f.ID) + len(f.Path)
	}
	l.truncated = truncated
	l.rest, err = remaining(c, d.cursors, query, all)
	return l, err
}

// withPath decodes the route's file ID for a handler.
func withPath(handle func(c call, name string) (any, error)) Handler {
	return serve(func(c call) (any, error) {
		name, err := backend.FilePath(c.r.PathValue("file_id"))
		if err != nil {
			return nil, err
		}
		return handle(c, name)
	})
}

func getFile(c call, name string) (any, error) {
	file, err := c.account.StatFile(c.r.Context(), c.container(), name)
	return fileOf(c.container(), file), err
}

func deleteFile(c call, name string) (any, error) {
	return deletedObject{backend.FileID(name), "container.file.deleted", true}, c.account.DeleteFile(c.r.Context(), c.container(), name)
}

// getFileContent sends the file as an attachment, so that no browser renders it as a page on the API's origin.
func getFileContent(c call, name string) (any, error) {
	return nil, c.account.ReadFile(c.r.Context(), c.container(), name, func(file backend.File, content io.Reader) error {
		header := c.w.Header()
		header.Set("Content-Type", "application/octet-stream")
		header.Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": path.Base(name)}))
		header.Set("Content-Security-Policy", "sandbox; default-src 'none'")
		header.Set("Content-Length", strconv.FormatInt(file.Size, 10))
		if _, err := io.Copy(c.w, content); err != nil {
			panic(http.ErrAbortHandler) // The status has been sent, and a partial file must not look complete.
		}
		return nil
	})
}
