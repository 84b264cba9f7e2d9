package openai

import (
	"errors"
	"io"
	"net/http"
	"os"
	"time"
)

// withStallLimit bounds each wait for the client, and not the whole request, which may rightly take an hour.
// done bounds what net/http sends after the handler.
func withStallLimit(w http.ResponseWriter, r *http.Request, limit time.Duration) (_ http.ResponseWriter, _ *http.Request, done func()) {
	conn := http.NewResponseController(w)
	r = r.WithContext(r.Context()) // net/http looks at the type of its own request's body.
	if r.Body != http.NoBody {
		_ = conn.SetReadDeadline(time.Now().Add(limit)) // For a body that net/http discards.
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
	// At the body's end, net/http lifts the deadline and watches for a hang-up. A new one would look like that.
	if r.err == nil {
		_ = r.conn.SetReadDeadline(time.Now().Add(r.limit)) // The read fails too.
		if n, r.err = r.ReadCloser.Read(p); errors.Is(r.err, os.ErrDeadlineExceeded) {
			r.err = errStalled
		}
	}
	return n, r.err
}

type stallWriter struct {
	http.ResponseWriter
	conn  *http.ResponseController
	limit time.Duration
}

func (w stallWriter) extend() { _ = w.conn.SetWriteDeadline(time.Now().Add(w.limit)) } // The write fails too.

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

func (w stallWriter) Flush() { _ = w.FlushError() }

func (w stallWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
