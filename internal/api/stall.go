package api

import (
	"errors"
	"io"
	"net/http"
	"os"
	"time"

	"github.com/agentvm/agentvm/internal/api/tenant"
)

// withStallLimit puts a timeout on each read from and write to the client. The whole request has none, as it may rightly take an
// hour. Call done after the handler, to set a deadline for what net/http still has to send.
func withStallLimit(w http.ResponseWriter, r *http.Request, limit time.Duration) (_ http.ResponseWriter, _ *http.Request, done func()) {
	conn := http.NewResponseController(w)
	r = r.WithContext(r.Context()) // Use a copy, because net/http inspects the type of the original's Body.
	if r.Body != http.NoBody {
		_ = conn.SetReadDeadline(time.Now().Add(limit)) // This covers an unread body, which net/http drains.
		r.Body = &stallReader{ReadCloser: r.Body, conn: conn, limit: limit}
	}
	writer := stallWriter{w, conn, limit}
	return writer, r, writer.extend
}

type stallReader struct {
	io.ReadCloser
	conn  *http.ResponseController
	limit time.Duration
	err   error
}

func (r *stallReader) Read(p []byte) (n int, _ error) {
	// At the end of the body, net/http clears the deadline and watches for a disconnect. A new deadline would look like one.
	if r.err == nil {
		_ = r.conn.SetReadDeadline(time.Now().Add(r.limit)) // If this fails, so does the read.
		if n, r.err = r.ReadCloser.Read(p); errors.Is(r.err, os.ErrDeadlineExceeded) {
			r.err = tenant.ErrStalled
		}
	}
	return n, r.err
}

type stallWriter struct {
	http.ResponseWriter
	conn  *http.ResponseController
	limit time.Duration
}

func (w stallWriter) extend() { _ = w.conn.SetWriteDeadline(time.Now().Add(w.limit)) } // If this fails, so does the write.

func (w stallWriter) Write(p []byte) (written int, err error) {
	for len(p) > written && err == nil {
		var n int
		w.extend()
		n, err = w.ResponseWriter.Write(p[written:min(written+64<<10, len(p))])
		written += n
	}
	return written, err
}

func (w stallWriter) FlushError() error {
	w.extend()
	return w.conn.Flush()
}

func (w stallWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
