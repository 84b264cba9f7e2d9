package openai

import (
	_ "embed" // for the OpenAPI document
	"net/http"
	"strconv"

	"github.com/agentvm/agentvm/internal/api/backend"
)

// restartedHeader starts with sandboxPrefix, so the port proxy drops any copy that a server in the sandbox sends.
const restartedHeader = sandboxPrefix + "Restarted-At"

// noticeWriter adds restartedHeader to a response just before its headers are sent.
type noticeWriter struct {
	http.ResponseWriter
	notice *backend.Notice
}

func (w noticeWriter) addHeader() {
	if at := w.notice.Restarted(); !at.IsZero() {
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

// restarted reports whether the sandbox has rebooted, and so has lost its earlier processes.
func (c call) restarted() bool { return !c.notice.Restarted().IsZero() }
