package openai

import (
	"net/http"
	"strconv"

	"github.com/agentvm/agentvm/internal/api/backend"
)

// restartedHeader starts with renamed, so the proxy drops one that a sandbox's server sends.
const restartedHeader = renamed + "Restarted-At"

// noticeWriter adds restartedHeader to any answer, at the moment when its header is sent.
type noticeWriter struct {
	http.ResponseWriter
	notice *backend.Notice
}

func (w noticeWriter) addHeader() {
	if at, ok := w.notice.Restarted(); ok {
		w.Header().Set(restartedHeader, strconv.FormatInt(at.Unix(), 10))
	}
}

func (w noticeWriter) WriteHeader(status int) {
	w.addHeader()
	w.ResponseWriter.WriteHeader(status)
}

func (w noticeWriter) Write(p []byte) (int, error) {
	w.addHeader()
	return w.ResponseWriter.Write(p)
}

func (w noticeWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// restarted reports whether the request has found that the sandbox's earlier processes are gone.
func (c call) restarted() bool {
	_, ok := c.notice.Restarted()
	return ok
}
