package firecracker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

const (
	pause  = `PATCH /vm {"state":"Paused"}`
	resume = `PATCH /vm {"state":"Resumed"}`
	create = `PUT /snapshot/create {"mem_file_path":"next-memory","snapshot_path":"next-state","snapshot_type":"%s"}`
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// fakeVMM serves Firecracker's API in a VM's jail, while a sleeping process stands in for the VMM.
type fakeVMM struct {
	*testing.T
	*vm
	dir      string
	requests chan string
	// overrides answer the next requests to /snapshot/create. Every other request succeeds.
	overrides chan http.HandlerFunc
}

func (f *fakeVMM) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	if r.ContentLength != int64(len(body)) || r.Header.Get("Content-Type") != "application/json" {
		f.Errorf("Firecracker needs JSON with a Content-Length, and got the headers %v", r.Header)
	}
	f.requests <- fmt.Sprint(r.Method, " ", r.URL.Path, " ", strings.TrimSpace(string(body)))
	if r.URL.Path == "/snapshot/create" && len(f.overrides) > 0 {
		(<-f.overrides)(w, r)
		return
	}
	w.WriteHeader(http.StatusNoContent)
}

func (f *fakeVMM) launch(cmd *exec.Cmd) error {
	jail, err := os.Open(filepath.Join(f.dir, "firecracker", jailID, "root"))
	must(f.T, err)
	listener, err := net.Listen("unix", fmt.Sprintf("/proc/self/fd/%d/%s", jail.Fd(), apiSocket))
	must(f.T, err)
	server := &http.Server{Handler: f}
	go func() { _ = server.Serve(listener) }()
	f.Cleanup(func() { _, _ = server.Close(), jail.Close() })
	cmd.Args, cmd.SysProcAttr = []string{"sleep", "600"}, nil
	return cmd.Start()
}

// restore returns a VM whose jail is in dir, and checks the request that loaded it.
func restore(t *testing.T, dir string) *fakeVMM {
	if os.Geteuid() != 0 {
		t.Skip("a jail needs root")
	}
	f := &fakeVMM{T: t, dir: dir, requests: make(chan string, 16), overrides: make(chan http.HandlerFunc, 1)}
	snapshot := t.TempDir()
	for _, name := range []string{driver.StateFile, driver.MemoryFile} {
		must(t, os.WriteFile(filepath.Join(snapshot, name), []byte(name), 0o444))
	}
	config := driver.Config{Dir: dir, Launch: f.launch, Rate: driver.Rate{Bytes: 1001}}
	restored, err := Driver{Firecracker: "firecracker", Jailer: "sleep"}.Restore(t.Context(), config, snapshot)
	must(t, err)
	f.vm = restored.(*vm)
	t.Cleanup(f.process.Kill)
	f.received(`PUT /snapshot/load {"snapshot_path":"state","mem_backend":{"backend_type":"File","backend_path":"memory"},` +
		`"track_dirty_pages":true,"resume_vm":true}`)
	return f
}

func (f *fakeVMM) received(want ...string) {
	f.Helper()
	var got []string
	for len(f.requests) > 0 {
		got = append(got, <-f.requests)
	}
	if !reflect.DeepEqual(got, want) {
		f.Errorf("the requests were\n%s\nand not\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func (f *fakeVMM) save(ctx context.Context) error {
	dir, err := os.MkdirTemp(f.dir, "")
	must(f.T, err)
	return f.Save(ctx, dir)
}

func respond(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

func TestBootConfig(t *testing.T) {
	encode := func(slots bool) (fields map[string]json.RawMessage) {
		content, err := json.Marshal(newBootConfig(driver.Config{Shape: driver.Shape{VCPUs: 2, Memory: 1 << 30, Slots: slots}, Tap: "tap"}))
		must(t, errors.Join(err, json.Unmarshal(content, &fields)))
		return fields
	}
	fields := encode(false)
	for name, want := range map[string]string{
		"machine-config":     `{"mem_size_mib":1024,"track_dirty_pages":true,"vcpu_count":2}`,
		"drives":             `[]`,
		"network-interfaces": `[{"host_dev_name":"tap","iface_id":"net"}]`,
		"vsock":              `{"guest_cid":3,"uds_path":"vsock.sock"}`,
		"balloon":            `{"amount_mib":0,"deflate_on_oom":false,"free_page_reporting":true}`,
	} {
		if got := string(fields[name]); got != want {
			t.Errorf("%s is %s, not %s", name, got, want)
		}
	}
	var drives []map[string]any
	must(t, json.Unmarshal(encode(true)["drives"], &drives))
	if len(drives) != wire.Slots {
		t.Fatalf("there are %d drives", len(drives))
	}
	for slot, drive := range drives {
		if drive["is_read_only"] == wire.IsWritableSlot(slot) || drive["cache_type"] != "Writeback" || drive["path_on_host"] != wire.SlotName(slot) {
			t.Errorf("drive %d is %v", slot, drive)
		}
	}
}

func TestDriveIsReopenedWithItsRateLimit(t *testing.T) {
	f := restore(t, t.TempDir())
	must(t, f.reopenDrive(t.Context(), "slot3"))
	f.received(`PATCH /drives/slot3 {"drive_id":"slot3","path_on_host":"slot3",` +
		`"rate_limiter":{"bandwidth":{"refill_time":250,"size":251},"ops":{"refill_time":250,"size":0}}}`)
}

func TestSaveWritesADiffAndEndsTheVM(t *testing.T) {
	f := restore(t, t.TempDir())
	must(t, f.save(t.Context()))
	f.received(pause, fmt.Sprintf(create, "Diff"))
	if !f.process.Exited() {
		t.Error("the VMM is still running")
	}
}

func TestFailedSaveResumesTheVMAndTheNextSaveIsFull(t *testing.T) {
	for want, response := range map[string]http.HandlerFunc{
		`bad\x1b[0m`: respond(400, `{"fault_message":"bad\u001b[0m"}`),
		"Cannot perform sync_all on the memory backing file": respond(400, `{"fault_message":"Cannot perform sync_all on the memory backing file"}`),
		"500 Internal Server Error":                          respond(500, ""),
		"200 OK":                                             respond(200, "{}"),
		"400 Bad Request":                                    respond(400, `{"fault_message":"`+strings.Repeat("x", maxResponse)+`"}`),
	} {
		f := restore(t, t.TempDir())
		f.overrides <- response
		if err := f.save(t.Context()); fmt.Sprint(err) != "PUT /snapshot/create to Firecracker: "+want {
			t.Errorf("got %v, want %s", err, want)
		}
		f.received(pause, fmt.Sprintf(create, "Diff"), resume)
		must(t, f.save(t.Context()))
		f.received(pause, fmt.Sprintf(create, "Full"))
	}
}

func TestOnlyAFailedWriteKeepsTheNextSaveADiff(t *testing.T) {
	f := restore(t, t.TempDir())
	f.overrides <- respond(400, `{"fault_message":"Create snapshot error: Cannot write memory file: No space left on device"}`)
	if f.save(t.Context()) == nil {
		t.Error("a refused save succeeded")
	}
	f.received(pause, fmt.Sprintf(create, "Diff"), resume)

	ctx, cancel := context.WithCancel(t.Context())
	f.overrides <- func(_ http.ResponseWriter, r *http.Request) {
		cancel()
		<-r.Context().Done()
	}
	if err := f.save(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled save returned %v", err)
	}
	f.received(pause, fmt.Sprintf(create, "Diff"), resume)

	must(t, f.save(t.Context()))
	f.received(pause, fmt.Sprintf(create, "Full"))
}
