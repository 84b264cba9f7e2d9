package openai

import (
	"bytes"
	"cmp"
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

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/tenant"
	"github.com/agentvm/agentvm/internal/settings"
)

// limitBody refuses a body whose Content-Length is over the limit, and makes reads fail once any other body exceeds it.
func (c call) limitBody(limit settings.Size) error {
	if c.r.ContentLength > int64(limit) {
		return tenant.BodyTooLarge(limit)
	}
	c.r.Body = http.MaxBytesReader(c.w, c.r.Body, int64(limit))
	return nil
}

// bodyError turns a failure to read the request's body into a client error.
func bodyError(err error) error {
	if over, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return tenant.BodyTooLarge(settings.Size(over.Limit))
	}
	if errors.Is(err, tenant.ErrStalled) {
		return tenant.ErrStalled
	}
	return backend.Invalid("the body cannot be read: %.200v", err)
}

// refuseRetry refuses the automatic retry that OpenAI's clients send after a broken connection, which could run code twice.
func refuseRetry(c call) error {
	if count := c.r.Header.Get("X-Stainless-Retry-Count"); count != "" && count != "0" {
		return backend.Invalid("this is the client's own retry, and the first attempt may have run: send it again if that is wanted")
	}
	return nil
}

// withBody decodes the request's body for a handler.
func withBody[T any](handle func(call, T) (any, error)) Handler {
	return serve(func(c call) (any, error) {
		var body T
		if err := c.decode(&body); err != nil {
			return nil, err
		}
		return handle(c, body)
	})
}

// decode reads the body as a JSON object, whatever the Content-Type says. An empty body counts as an empty object.
func (c call) decode(into any) error {
	if err := c.limitBody(c.limits().Body); err != nil {
		return err
	}
	body, err := io.ReadAll(c.r.Body)
	if err != nil {
		return bodyError(err)
	}
	body = bytes.TrimPrefix(body, []byte("\xef\xbb\xbf"))
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.DisallowUnknownFields()
	switch err := decoder.Decode(into); {
	case err == io.EOF:
		return nil
	case err != nil:
		return jsonError(err, body, into)
	}
	if _, err := decoder.Token(); err != io.EOF {
		return backend.Invalid("the body goes on after its JSON object")
	}
	return nil
}

func jsonError(err error, body []byte, into any) error {
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		if mismatch.Field == "" {
			return backend.Invalid("the body must be a JSON object")
		}
		wanted := map[reflect.Kind]string{
			reflect.String: "a string", reflect.Bool: "true or false", reflect.Int64: "a whole number", reflect.Float64: "a number",
			reflect.Slice: "an array", reflect.Map: "an object", reflect.Struct: "an object",
		}
		return invalid(mismatch.Field, "needs %s, but has a JSON %.40s", wanted[mismatch.Type.Kind()], mismatch.Value)
	}
	return cmp.Or(unknownField(body, reflect.TypeOf(into)), backend.Invalid("the body is not JSON: %v", err))
}

// unknownField names a key in the JSON value for which type t has no field, or returns nil. encoding/json refuses such a key,
// but has no error type that carries its name.
func unknownField(value []byte, t reflect.Type) (err error) {
	var elements []json.RawMessage
	var members map[string]json.RawMessage
	switch {
	case t.Kind() == reflect.Pointer:
		return unknownField(value, t.Elem())
	case t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Struct && json.Unmarshal(value, &elements) == nil:
		for i := 0; i < len(elements) && err == nil; i++ {
			err = unknownField(elements[i], t.Elem())
		}
	case t.Kind() == reflect.Struct && json.Unmarshal(value, &members) == nil:
		fields := reflect.VisibleFields(t)
		for _, key := range slices.Sorted(maps.Keys(members)) {
			i := slices.IndexFunc(fields, func(f reflect.StructField) bool {
				return strings.EqualFold(key, strings.TrimSuffix(f.Tag.Get("json"), ",omitempty"))
			})
			if i < 0 {
				return cmp.Or(err, invalid(fmt.Sprintf("%.80s", key), "is not a known field"))
			}
			err = cmp.Or(err, unknownField(members[key], fields[i].Type))
		}
	}
	return err
}

// readQuery refuses an unknown or repeated parameter, because ignoring a filter would silently give a wrong result.
func readQuery(c call, known ...string) (url.Values, error) {
	query, err := url.ParseQuery(c.r.URL.RawQuery)
	if err != nil {
		return nil, backend.Invalid("the query cannot be read: %.200v", err)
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

// number parses an integer from a query or a path. Empty text gives the fallback.
func number(param, text string, fallback, least, most int64) (int64, error) {
	if text == "" {
		return fallback, nil
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < least || n > most {
		return 0, invalid(param, "is %.40q, but must be a whole number from %d to %d", text, least, most)
	}
	return n, nil
}
