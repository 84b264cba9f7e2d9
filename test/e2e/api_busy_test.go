//go:build e2e

package e2e

import (
	"io"
	"path"
	"testing"
	"time"

	"github.com/agentvm/agentvm/test/apitest"
)

// startWaiting starts a foreground command that runs until a file named go appears, and returns once the command is running.
func (r *apiRig) startWaiting(container string) <-chan apitest.Answer {
	r.Helper()
	answered := make(chan apitest.Answer, 1)
	go func() {
		answered <- r.api.Do("POST "+container+"/commands", `{"command":"touch started; until [ -e go ]; do sleep 0.1; done; rm started go; echo finished"}`)
	}()
	r.sh(container, "until [ -e started ]; do sleep 0.1; done")
	return answered
}

func TestAPISuspendIsRefusedWhileACallerWaits(t *testing.T) {
	r := onAPI(t, busybox)
	r.start("serve")
	container := r.api.Create()
	refused := func(during string) {
		r.Helper()
		r.equal("a suspend during "+during, r.api.Want(409, "POST "+container+"/suspend", "").Get("error.code"), "container_busy")
	}

	answered := r.startWaiting(container)
	refused("a command")
	r.contains("the operator's suspend", r.try("agentvm", "suspend", path.Base(container)).stderr, "is under way")
	r.api.Upload(200, container, "go", "")
	r.equal("the command's output", (<-answered).Get("stdout"), "finished\n")

	r.api.Upload(200, container, "cgi-bin/slow", "#!/bin/sh\ncd /mnt/data; touch asked; until [ -e answer ]; do sleep 0.1; done; printf 'Content-Type: text/plain\\r\\n\\r\\nlate'\n")
	r.sh(container, "chmod +x cgi-bin/slow; httpd -p 127.0.0.1:8000; truncate -s 1G large")
	page := make(chan string, 1)
	go func() { page <- r.api.Do("GET "+container+"/ports/8000/cgi-bin/slow", "").Body }()
	r.sh(container, "until [ -e asked ]; do sleep 0.1; done")
	refused("a request to a port")
	r.api.Upload(200, container, "answer", "")
	r.equal("the port's answer", <-page, "late")

	download, err := r.api.HTTP().Get(r.api.URL + container + "/files/cfile_bGFyZ2U/content")
	r.check(err)
	r.check(coreError(io.ReadFull(download.Body, make([]byte, 1))))
	refused("a download")
	r.check(download.Body.Close())
	r.within(20*time.Second, "it can be suspended", func() bool { return r.api.Do("POST "+container+"/suspend", "").Get("status") == "suspended" })
}
