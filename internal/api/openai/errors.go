package openai

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/tenant"
	"github.com/agentvm/agentvm/internal/api/tokens"
)

var (
	errMethod      = errors.New("method not allowed")
	errUnsupported = errors.New("not supported")
	errStalled     = errors.New("the request's body stopped coming")
)

// The first that matches counts, so the causes of a failed upload come before the failure.
var errorKinds = []struct {
	is     error
	status int
	code   string
}{
	{tenant.ErrTooLarge, http.StatusRequestEntityTooLarge, "too_large"},
	{errStalled, http.StatusRequestTimeout, "request_timeout"},
	{errUnsupported, http.StatusBadRequest, "unsupported_parameter"},
	{errMethod, http.StatusMethodNotAllowed, "method_not_allowed"},
	{tokens.ErrUnknown, http.StatusUnauthorized, "invalid_api_key"},
	{tenant.ErrPayment, http.StatusPaymentRequired, "payment_required"},
	{tenant.ErrBilling, http.StatusServiceUnavailable, "billing_unavailable"},
	{backend.ErrInvalid, http.StatusBadRequest, "invalid_request"},
	{backend.ErrExpired, http.StatusBadRequest, "container_expired"},
	{backend.ErrNoKernel, http.StatusBadRequest, "no_kernel"},
	{backend.ErrForbidden, http.StatusForbidden, "forbidden"},
	{backend.ErrNotFound, http.StatusNotFound, "not_found"},
	{backend.ErrBusy, http.StatusConflict, "container_busy"},
	{backend.ErrQuota, http.StatusTooManyRequests, "quota_exceeded"},
	{backend.ErrStopped, http.StatusBadGateway, "container_stopped"},
	{backend.ErrUnreachable, http.StatusBadGateway, "port_unreachable"},
	{backend.ErrSandbox, http.StatusBadGateway, "sandbox_failed"},
}

// errorObject is OpenAI's.
type errorObject struct {
	Message string  `json:"message"`
	Type    string  `json:"type"`
	Param   *string `json:"param"`
	Code    string  `json:"code"`
}

// paramError names the field that is to blame.
type paramError struct {
	param string
	error
}

func (e paramError) Unwrap() error { return e.error }

func invalid(param, format string, args ...any) error {
	return paramError{param, tenant.Invalid("%s %s", param, fmt.Sprintf(format, args...))}
}

func unsupported(param, instead string) error {
	return paramError{param, fmt.Errorf("%s is %w by this server: %s", param, errUnsupported, instead)}
}

// explain turns an error into an answer. A failure of the node is logged, and the caller is told only where to find it.
func (s *Server) explain(c call, err error) (int, errorObject) {
	if isRevoked(c.r.Context()) {
		err = errRevoked
	}
	for _, kind := range errorKinds {
		if !errors.Is(err, kind.is) {
			continue
		}
		object := errorObject{Message: err.Error(), Type: "invalid_request_error", Code: kind.code}
		switch {
		case kind.status >= http.StatusInternalServerError:
			object.Type = "server_error"
		case kind.status == http.StatusPaymentRequired || kind.status == http.StatusTooManyRequests:
			object.Type = "insufficient_quota"
		}
		if blamed, ok := errors.AsType[paramError](err); ok {
			object.Param = &blamed.param
		}
		return kind.status, object
	}
	id := c.w.Header().Get("X-Request-Id")
	if c.r.Context().Err() == nil {
		s.gate.Log.Error("a request failed", "id", id, "method", c.r.Method, "path", c.r.URL.Path, "error", err)
	}
	return http.StatusInternalServerError, errorObject{Message: "the server failed; its log has the reason, under " + id, Type: "server_error", Code: "internal_error"}
}

func (s *Server) fail(c call, err error) {
	status, object := s.explain(c, err)
	if status == http.StatusUnauthorized {
		c.w.Header().Set("WWW-Authenticate", "Bearer")
	}
	if status != http.StatusServiceUnavailable {
		c.w.Header().Set("X-Should-Retry", "false") // OpenAI's clients would run the code again.
	}
	if c.r.ContentLength != 0 {
		c.w.Header().Set("Connection", "close") // Or the answer would wait for the rest of the body.
	}
	writeJSON(c.w, status, map[string]errorObject{"error": object})
}

func writeJSON(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // The client has gone.
}
