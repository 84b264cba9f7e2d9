package openai

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/agentvm/agentvm/internal/api/tenant"
	"github.com/agentvm/agentvm/internal/settings"
)

// limitBody refuses a body that says that it is too large, and makes any other fail when it gets there.
func limitBody(c call, limit settings.Size) error {
	if c.r.ContentLength > int64(limit) {
		return bodyError(&http.MaxBytesError{Limit: int64(limit)})
	}
	c.r.Body = http.MaxBytesReader(c.w, c.r.Body, int64(limit))
	return nil
}

// bodyError blames the caller for a body that could not be read.
func bodyError(err error) error {
	if over, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return fmt.Errorf("%w: this request's body may have at most %s (%d bytes)", tenant.ErrTooLarge, settings.Size(over.Limit), over.Limit)
	}
	if errors.Is(err, errStalled) {
		return errStalled
	}
	return tenant.Invalid("the body cannot be read: %.200v", err)
}

// refuseRetry keeps OpenAI's clients from running something twice, as they would after a broken connection.
func refuseRetry(c call) error {
	if count := c.r.Header.Get("X-Stainless-Retry-Count"); count != "" && count != "0" {
		return tenant.Invalid("this is the client's own retry, and the first attempt may have run: send it again if that is wanted")
	}
	return nil
}

// decode reads a JSON object, whatever the Content-Type says. No body is an empty object.
func (s *Server) decode(c call, into any) error {
	if err := limitBody(c, s.gate.Settings.Limits.Body); err != nil {
		return err
	}
	body, err := io.ReadAll(c.r.Body)
	if err != nil {
		return bodyError(err)
	}
	decoder := json.NewDecoder(bytes.NewReader(bytes.TrimPrefix(body, []byte("\xef\xbb\xbf"))))
	decoder.DisallowUnknownFields()
	switch err := decoder.Decode(into); {
	case err == io.EOF:
		return nil
	case err != nil:
		return jsonError(err)
	}
	if _, err := decoder.Token(); err != io.EOF {
		return tenant.Invalid("the body goes on after its JSON object")
	}
	return nil
}

func jsonError(err error) error {
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		if mismatch.Field == "" {
			return tenant.Invalid("the body must be a JSON object")
		}
		wanted := map[reflect.Kind]string{
			reflect.String: "a string", reflect.Bool: "true or false", reflect.Int64: "a whole number", reflect.Float64: "a number",
			reflect.Slice: "an array", reflect.Map: "an object", reflect.Struct: "an object",
		}
		return invalid(mismatch.Field, "needs %s, but has a JSON %.40s", wanted[mismatch.Type.Kind()], mismatch.Value)
	}
	if quoted, ok := strings.CutPrefix(err.Error(), "json: unknown field "); ok {
		return invalid(fmt.Sprintf("%.80s", strings.Trim(quoted, `"`)), "is not a known field")
	}
	return tenant.Invalid("the body is not JSON: %v", err)
}

// readQuery refuses a parameter that is unknown or repeated. A filter that was ignored would give a wrong answer.
func readQuery(c call, known ...string) (url.Values, error) {
	query, err := url.ParseQuery(c.r.URL.RawQuery)
	if err != nil {
		return nil, tenant.Invalid("the query cannot be read: %.200v", err)
	}
	for _, name := range slices.Sorted(maps.Keys(query)) {
		if !slices.Contains(known, name) {
			return nil, invalid(fmt.Sprintf("%.80s", name), "is not a known parameter; this route has %s", strings.Join(known, ", "))
		}
		if len(query[name]) > 1 {
			return nil, invalid(name, "may be given only once")
		}
	}
	return query, nil
}

// number reads a whole number from a query or a path. No text gives usual.
func number(param, text string, usual, least, most int64) (int64, error) {
	if text == "" {
		return usual, nil
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < least || n > most {
		return 0, invalid(param, "is %.40q, but must be a whole number from %d to %d", text, least, most)
	}
	return n, nil
}
