// Package openai is the dialect that openapi.yaml describes: OpenAI's containers API and our extensions to it. It parses
// requests and shapes responses. Package tenant decides what a caller may do.
package openai

import (
	_ "embed" // for the OpenAPI document
	"math"
	"net/http"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/config"
	"github.com/agentvm/agentvm/internal/api/tenant"
)

// OpenAPI is the document that describes every route.
//
//go:embed openapi.yaml
var OpenAPI []byte

// Base is the prefix of every route.
const Base = "/v1"

// Dialect holds the state that the routes keep between requests.
type Dialect struct {
	gate  *tenant.Gate
	ports *http.Transport
	// cursors remembers where recent pages ended, so that a client can delete each item while it pages through a list.
	cursors  *cache[cursor, position]
	listings *cache[listingKey, listing]
}

// New returns the dialect for a gate's sandboxes.
func New(gate *tenant.Gate) *Dialect {
	return &Dialect{
		gate: gate, ports: newPortTransport(),
		cursors: newCache[cursor, position](maxCursors, math.MaxInt64), listings: newCache[listingKey, listing](maxListingBytes, listingTTL),
	}
}

// Close closes the idle connections to sandboxes' ports.
func (d *Dialect) Close() { d.ports.CloseIdleConnections() }

// Handler serves a request whose caller has been identified. Pass its error to WriteError.
type Handler = func(http.ResponseWriter, *http.Request, *tenant.Account) error

// Routes returns the handlers by path (below Base) and method. The empty method matches any method.
func (d *Dialect) Routes() map[string]map[string]Handler {
	const container = "/containers/{container_id}"
	return map[string]map[string]Handler{
		"/containers":                          {"POST": withBody(createContainer), "GET": serve(d.listContainers)},
		container:                              {"GET": serve(getContainer), "DELETE": serve(deleteContainer)},
		container + "/files":                   {"POST": serve(createFile), "GET": serve(d.listFiles)},
		container + "/files/{file_id}":         {"GET": withPath(getFile), "DELETE": withPath(deleteFile)},
		container + "/files/{file_id}/content": {"GET": withPath(getFileContent)},
		container + "/code":                    {"POST": serve(runCode)},
		container + "/interrupt":               {"POST": withBody(interrupt)},
		container + "/commands":                {"POST": serve(d.runCommand)},
		container + "/commands/{command_id}":   {"GET": serve(getCommand), "DELETE": serve(killCommand)},
		container + "/terminal":                {"GET": serve(openTerminal)},
		container + "/suspend":                 {"POST": withBody(suspend)},
		container + "/resume":                  {"POST": withBody(resume)},
		container + "/fork":                    {"POST": withBody(fork)},
		container + "/ports/{port}/{path...}":  {"": serve(d.proxy)},
		"/usage":                               {"GET": serve(getUsage)},
		"/openapi.yaml":                        {"GET": serve(getOpenAPI)},
	}
}

// call is one request, with its response writer and its caller's account.
type call struct {
	w       http.ResponseWriter
	r       *http.Request
	account *tenant.Account
	notice  *backend.Notice
}

func (c call) container() string { return c.r.PathValue("container_id") }

func (c call) limits() config.Limits { return c.account.Gate.Settings.Limits }

// serve adapts a function that returns the value to send as JSON, or nil if it has written the response itself.
func serve(handle func(call) (any, error)) Handler {
	return func(w http.ResponseWriter, r *http.Request, account *tenant.Account) error {
		ctx, notice := backend.WithNotice(r.Context())
		writer := noticeWriter{w, notice}
		result, err := handle(call{writer, r.WithContext(ctx), account, notice})
		if err != nil {
			writer.addHeader()
		} else if result != nil {
			writeJSON(writer, http.StatusOK, result)
		}
		return err
	}
}

func getOpenAPI(c call) (any, error) {
	c.w.Header().Set("Content-Type", "application/yaml")
	_, _ = c.w.Write(OpenAPI) // A write fails only if the client has disconnected.
	return nil, nil
}
