package firecracker

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
	"github.com/go-openapi/runtime"
	"github.com/go-openapi/runtime/client"
	"github.com/go-openapi/strfmt"

	"github.com/agentvm/agentvm/internal/sys/tail"
)

// maxResponse bounds what is read from the VMM, which a hostile guest may have taken over.
const maxResponse = 64 << 10

// api returns the SDK's client. Write each request's parameters as a literal, so that only its context bounds it: the SDK's
// constructors add a timeout that a large snapshot would exceed.
func (v *vm) api() *operations.Client { return operations.New(transport{v}, nil) }

// transport carries the SDK's requests to a VM's API socket.
type transport struct{ vm *vm }

// Submit implements runtime.ClientTransport.
func (t transport) Submit(operation *runtime.ClientOperation) (any, error) {
	encoder := client.NewWithClient("localhost", "/", nil, &http.Client{Transport: t})
	encoder.Debug = false // Otherwise DEBUG in containerd's environment would log every request.
	result, err := encoder.Submit(operation)
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = failed.Err // The URL is made up, and would only mislead.
	}
	return result, err
}

// RoundTrip sends one request on a new connection. An http.Transport would keep buffers and goroutines in every idle shim.
func (t transport) RoundTrip(request *http.Request) (response *http.Response, err error) {
	conn, err := t.vm.connect(request.Context(), apiSocket, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close() //nolint:errcheck // The response has been read by then.
	if err := closeOnCancel(request.Context(), conn, func() error {
		if err := request.Write(conn); err != nil {
			return err
		}
		response, err = readResponse(conn) //nolint:bodyclose // The SDK closes it.
		return err
	}); err != nil {
		return nil, fmt.Errorf("%s %s to Firecracker: %w", request.Method, request.URL.Path, err)
	}
	return response, nil
}

// refusal is an error that Firecracker reported, so it is no longer working on the request.
type refusal string

func (r refusal) Error() string { return string(r) }

// readResponse accepts only 204, which is how every request of this driver succeeds. The SDK panics on any other 2xx, and would
// pass on the VMM's message unescaped.
func readResponse(conn io.Reader) (*http.Response, error) {
	response, err := http.ReadResponse(bufio.NewReader(io.LimitReader(conn, maxResponse)), nil)
	if err != nil || response.StatusCode == http.StatusNoContent {
		return response, err
	}
	fault := models.Error{FaultMessage: response.Status}
	_ = json.NewDecoder(response.Body).Decode(&fault) // Without a body, the status is the message.
	return nil, refusal(tail.Printable(fault.FaultMessage))
}

// The SDK describes the API of Firecracker 1.0. The types below add the newer fields.

type bootConfig struct {
	models.FullVMConfiguration
	Balloon balloon `json:"balloon"`
}

type balloon struct {
	models.Balloon
	FreePageReporting bool `json:"free_page_reporting"`
}

type loadParams struct {
	SnapshotPath    string        `json:"snapshot_path"`
	MemBackend      memoryBackend `json:"mem_backend"`
	TrackDirtyPages bool          `json:"track_dirty_pages"`
	ResumeVM        bool          `json:"resume_vm"`
}

type memoryBackend struct {
	Type string `json:"backend_type"`
	Path string `json:"backend_path"`
}

// loadSnapshot replaces the SDK's LoadSnapshot, whose body can name the memory and the page tracking only by deprecated fields.
func (v *vm) loadSnapshot(ctx context.Context, params loadParams) error {
	_, err := transport{v}.Submit(&runtime.ClientOperation{
		Context: ctx, //nolint:staticcheck // The SDK's own operations pass their context in this field.
		Method:  http.MethodPut, PathPattern: "/snapshot/load", Reader: &operations.LoadSnapshotReader{},
		Params: runtime.ClientRequestWriterFunc(func(request runtime.ClientRequest, _ strfmt.Registry) error {
			return errors.Join(request.SetTimeout(0), request.SetBodyParam(params))
		}),
	})
	return err
}
