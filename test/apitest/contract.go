// Package apitest supports tests of the API. It provides a client, a check of all traffic against the OpenAPI document, and an
// in-memory backend.
package apitest

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"
	"github.com/getkin/kin-openapi/routers/gorillamux"

	"github.com/agentvm/agentvm/internal/api/openai"
)

// Document loads and validates the OpenAPI document.
var Document = sync.OnceValues(func() (*openapi3.T, error) {
	doc, err := openapi3.NewLoader().LoadFromData(openai.OpenAPI)
	if err != nil {
		return nil, err
	}
	return doc, doc.Validate(context.Background())
})

var router = sync.OnceValues(func() (routers.Router, error) {
	doc, err := Document()
	if err != nil {
		return nil, err
	}
	return gorillamux.NewRouter(doc)
})

// portPath matches the proxied path, which is replaced before validation because an OpenAPI parameter cannot contain slashes.
var portPath = regexp.MustCompile(`(/ports/[^/]+/).*`)

func init() {
	openapi3filter.RegisterBodyDecoder("text/event-stream", openapi3filter.PlainBodyDecoder)
}

// Contract is a transport that fails a test if a response violates the document, or if the server accepts a request that does.
type Contract struct {
	T    testing.TB
	Next http.RoundTripper
}

// RoundTrip checks a response once it has been read to its end, so that streams still stream.
func (c Contract) RoundTrip(r *http.Request) (_ *http.Response, err error) {
	var body []byte
	sent, seen := r.Clone(r.Context()), r.Clone(context.Background())
	if r.Body != nil && r.Body != http.NoBody {
		if body, err = io.ReadAll(r.Body); err != nil {
			return nil, err
		}
		sent.Body, seen.Body = io.NopCloser(bytes.NewReader(body)), io.NopCloser(bytes.NewReader(body))
	}
	response, err := c.Next.RoundTrip(sent)
	if err != nil {
		return nil, err
	}
	seen.URL = &url.URL{Path: portPath.ReplaceAllString(r.URL.Path, "${1}rest"), RawQuery: r.URL.RawQuery}
	routes, err := router()
	if err != nil {
		return nil, err
	}
	route, parameters, err := routes.FindRoute(seen)
	if err != nil {
		if response.StatusCode < 400 {
			c.T.Errorf("%s %s got %s, but is not in the document", r.Method, r.URL, response.Status)
		}
		return response, nil
	}
	input := &openapi3filter.RequestValidationInput{Request: seen, PathParams: parameters, Route: route, Options: &openapi3filter.Options{
		AuthenticationFunc: openapi3filter.NoopAuthenticationFunc, IncludeResponseStatus: true, SkipSettingDefaults: true,
		// The library would parse an uploaded file by its type.
		ExcludeRequestBody: portPath.MatchString(r.URL.Path) || strings.HasPrefix(r.Header.Get("Content-Type"), "multipart/"),
	}}
	if err := openapi3filter.ValidateRequest(seen.Context(), input); err != nil && response.StatusCode < 400 {
		c.T.Errorf("%s %s got %s, but breaks the document: %v", r.Method, r.URL, response.Status, err)
	}
	check := func(content []byte) {
		output := &openapi3filter.ResponseValidationInput{RequestValidationInput: input, Status: response.StatusCode, Header: response.Header, Options: input.Options}
		if err := openapi3filter.ValidateResponse(seen.Context(), output.SetBodyBytes(content)); err != nil {
			c.T.Errorf("the answer to %s %s breaks the document: %v", r.Method, r.URL, err)
		}
	}
	switch {
	case response.StatusCode == http.StatusSwitchingProtocols:
		check(nil)
	case response.Header.Get("Content-Type") == "application/json": // A client need not read this to its end.
		content, err := io.ReadAll(response.Body)
		if _ = response.Body.Close(); err != nil {
			return nil, err
		}
		check(content)
		response.Body = io.NopCloser(bytes.NewReader(content))
	default:
		response.Body = &checkedBody{ReadCloser: response.Body, check: check}
	}
	return response, nil
}

type checkedBody struct {
	io.ReadCloser
	content []byte
	check   func([]byte)
}

func (b *checkedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if b.content = append(b.content, p[:n]...); err == io.EOF {
		b.check(b.content)
	}
	return n, err
}
