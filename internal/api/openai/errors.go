package openai

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/tenant"
	"github.com/agentvm/agentvm/internal/api/tokens"
)

var (
	// ErrMethod means that a route exists, but not for the request's method.
	ErrMethod      = errors.New("method not allowed")
	errUnsupported = errors.New("not supported")
)

// errorKinds maps errors to responses. The first match wins, so the causes of a failed upload come before the failure itself.
var errorKinds = []struct {
	is     error
	status int
	code   string
}{
	{tenant.ErrTooLarge, http.StatusRequestEntityTooLarge, "too_large"},
	{tenant.ErrStalled, http.StatusRequestTimeout, "request_timeout"},
	{errUnsupported, http.StatusBadRequest, "unsupported_parameter"},
	{ErrMethod, http.StatusMethodNotAllowed, "method_not_allowed"},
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

// errorObject is OpenAI's error format.
type errorObject struct {
	Message string  `json:"message"`
	Type    string  `json:"type"`
	Param   *string `json:"param"`
	Code    string  `json:"code"`
}

// paramError names the request field that caused an error.
type paramError struct {
	param string
	error
}

func (e paramError) Unwrap() error { return e.error }

func invalid(param, format string, args ...any) error {
	return paramError{param, backend.Invalid("%s %s", param, fmt.Sprintf(format, args...))}
}

func unsupported(param, instead string) error {
	return paramError{param, fmt.Errorf("%s is %w by this server: %s", param, errUnsupported, instead)}
}

// describeError returns the status and body for an error. An internal error is logged, and the caller gets only the request's ID.
func (d *Dialect) describeError(w http.ResponseWriter, r *http.Request, err error) (int, errorObject) {
	if errors.Is(context.Cause(r.Context()), tokens.ErrRevoked) {
		err = tokens.ErrRevoked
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
	id := w.Header().Get("X-Request-Id")
	if r.Context().Err() == nil {
		d.gate.Log.Error("a request failed", "id", id, "method", r.Method, "path", r.URL.Path, "error", err)
	}
	return http.StatusInternalServerError, errorObject{Message: "the server failed; its log has the reason, under " + id, Type: "server_error", Code: "internal_error"}
}

// WriteError sends an error in OpenAI's format.
func (d *Dialect) WriteError(w http.ResponseWriter, r *http.Request, err error) {
	status, object := d.describeError(w, r, err)
	if status == http.StatusUnauthorized {
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	if status != http.StatusServiceUnavailable {
		w.Header().Set("X-Should-Retry", "false") // Otherwise OpenAI's clients would run the code again.
	}
	if r.ContentLength != 0 {
		w.Header().Set("Connection", "close") // Otherwise the response would wait for the rest of the body.
	}
	writeJSON(w, status, map[string]errorObject{"error": object})
}

func writeJSON(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // A write fails only if the client has disconnected.
}
