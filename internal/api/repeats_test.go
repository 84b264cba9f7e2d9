package api_test

import "testing"

func TestNothingIsRunOrOverwrittenByAccident(t *testing.T) {
	r := newRig(t)
	alice := r.serve().alice
	container := alice.Create()
	for route, body := range map[string]string{"/code": `{"code":"1"}`, "/commands": `{"command":"true"}`} {
		alice.Want(200, "POST "+container+route, body, "X-Stainless-Retry-Count", "0")
		r.contains("a retry", alice.Want(400, "POST "+container+route, body, "X-Stainless-Retry-Count", "1").Body, "may have run")
	}
	for _, name := range []string{"anonymous_file", "anonymous_file", "upload", "upload"} {
		alice.Upload(200, container, name, "content")
	}
	r.equal("the files", alice.Want(200, "GET "+container+"/files", "").Get("data.#"), 4)
	const call = `{"jsonrpc":"2.0","id":1,"method":"ping"}`
	r.contains("a batch", alice.Want(400, "POST /mcp", " ["+call+"]", "Accept", "application/json, text/event-stream").Body, "not a batch")
}

func TestForkFollowsTheSettingsOfToday(t *testing.T) {
	r := newRig(t, `defaults.policy = "public"`)
	before := r.serve()
	container := before.alice.Create()
	before.stop()
	r.settings.WidestPolicy = "stricter"
	r.contains("the refusal", r.serve().alice.Want(403, "POST "+container+"/fork", "").Body, "have changed")
}
