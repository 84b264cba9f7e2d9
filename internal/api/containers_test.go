package api_test

import (
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/responses"

	"github.com/agentvm/agentvm/internal/api/backend"
)

func TestOfficialClientMakesContainersAndFiles(t *testing.T) {
	r := newRig(t)
	client, ctx := r.serve().alice.OpenAI(), t.Context()
	made, err := client.Containers.New(ctx, openai.ContainerNewParams{
		Name: "résumé", MemoryLimit: "4g", ExpiresAfter: openai.ContainerNewParamsExpiresAfter{Anchor: "last_active_at", Minutes: 7},
		NetworkPolicy: openai.ContainerNewParamsNetworkPolicyUnion{OfAllowlist: &responses.ContainerNetworkPolicyAllowlistParam{
			AllowedDomains: []string{"a.example"},
			DomainSecrets:  []responses.ContainerNetworkPolicyDomainSecretParam{{Domain: "a.example", Name: "KEY", Value: "hush"}},
		}},
	})
	r.check(err)
	r.equal("the spec", r.box(made.ID).Spec, backend.Spec{
		Owner: "alice", Name: "résumé", Image: "base", Memory: 4 << 30, ExpiresAfter: 7 * time.Minute,
		Network: backend.Network{Widest: "public", AllowedDomains: []string{"a.example"}, Secrets: []backend.Secret{{Domain: "a.example", Name: "KEY", Value: "hush"}}},
	})
	got, err := client.Containers.Get(ctx, made.ID)
	r.check(err)
	r.equal("the object", []any{got.Name, got.Status, got.MemoryLimit, got.ExpiresAfter.Minutes, got.NetworkPolicy.AllowedDomains}, "[résumé running 4g 7 [a.example]]")
	r.equal("it shows the secret", strings.Contains(made.RawJSON()+got.RawJSON(), "hush"), false)

	const content = "<script>\x00\xff"
	file, err := client.Containers.Files.New(ctx, made.ID, openai.ContainerFileNewParams{File: openai.File(strings.NewReader(content), `d/é "1".html`, "text/html")})
	r.check(err)
	again, err := client.Containers.Files.Get(ctx, made.ID, file.ID)
	r.check(err)
	r.equal("the file", []any{again.Path, again.Bytes, again.Source, again.ContainerID}, []any{`/mnt/data/d/é "1".html`, len(content), "user", made.ID})
	download, err := client.Containers.Files.Content.Get(ctx, made.ID, file.ID)
	r.check(err)
	data, err := io.ReadAll(download.Body)
	r.check(errors.Join(err, download.Body.Close()))
	r.equal("the content", string(data), content)
	r.equal("its type", download.Header.Get("Content-Type"), "application/octet-stream")
	r.contains("its disposition", download.Header.Get("Content-Disposition"), "attachment;")

	for _, params := range []openai.ContainerFileNewParams{{FileID: openai.String("file-1")}, {FileID: openai.String("file-1"), File: strings.NewReader("a")}} {
		_, err = client.Containers.Files.New(ctx, made.ID, params)
		if e, ok := errors.AsType[*openai.Error](err); !ok || e.StatusCode != 400 || e.Param != "file_id" || e.Code != "unsupported_parameter" {
			t.Errorf("a file's ID: %v", err)
		}
	}
	r.check(client.Containers.Files.Delete(ctx, made.ID, file.ID))
	files, err := client.Containers.Files.List(ctx, made.ID, openai.ContainerFileListParams{})
	r.check(err)
	r.equal("the files left", len(files.Data), 0)
	r.check(client.Containers.Delete(ctx, made.ID))
	_, err = client.Containers.Get(ctx, made.ID)
	if e, ok := errors.AsType[*openai.Error](err); !ok || e.StatusCode != 404 {
		t.Errorf("a deleted container: %v", err)
	}
}

func TestPaging(t *testing.T) {
	r := newRig(t, "quota.sandboxes = 30")
	alice := r.serve().alice
	client := alice.OpenAI()
	var ids []string
	for i := range 23 {
		ids = append(ids, alice.Want(200, "POST /containers", fmt.Sprintf(`{"name":"n%d"}`, i%10)).Get("id"))
		alice.Upload(200, "/containers/"+ids[0], fmt.Sprint(i), "")
	}
	first := alice.Want(200, "GET /containers", "")
	r.equal("the first page", []string{first.Get("data.#"), first.Get("first_id"), first.Get("last_id"), first.Get("has_more")}, []any{20, ids[22], ids[3], true})
	r.equal("more after a full page", alice.Want(200, "GET /containers?limit=23", "").Get("has_more"), false)
	for _, query := range []string{"limit=0", "limit=101", "limit=x", "order=up", "after=cntr_unknown"} {
		r.equal("the blame", alice.Want(400, "GET /containers?"+query, "").Get("error.param"), strings.Split(query, "=")[0])
	}

	var names []string
	files := client.Containers.Files.ListAutoPaging(t.Context(), ids[0], openai.ContainerFileListParams{Limit: openai.Int(5), Order: "asc"})
	for files.Next() {
		names = append(names, path.Base(files.Current().Path))
	}
	r.check(files.Err())
	r.equal("the files", names, "[0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22]")

	list := func(params openai.ContainerListParams, remove bool) (listed []string) {
		pages := client.Containers.ListAutoPaging(t.Context(), params)
		for pages.Next() {
			if listed = append(listed, pages.Current().ID); remove {
				r.check(client.Containers.Delete(t.Context(), pages.Current().ID))
			}
		}
		r.check(pages.Err())
		return listed
	}
	r.equal("oldest first", list(openai.ContainerListParams{Limit: openai.Int(4), Order: "asc"}, false), ids)
	r.equal("by name", list(openai.ContainerListParams{Limit: openai.Int(1), Name: openai.String("n1")}, false), []string{ids[21], ids[11], ids[1]})
	slices.Reverse(ids)
	r.equal("while deleting", list(openai.ContainerListParams{Limit: openai.Int(6)}, true), ids)
}

func TestOperatorSetsWhatCanBeChosen(t *testing.T) {
	r := newRig(t, `widest_policy = "wide"`, `policies = ["coding"]`, `images.big = "example/big:1"`, `templates.pandas.memory = "2g"`,
		`defaults.idle_suspend = "1m"`, `limits = {disk = "5g", lifetime = "8h"}`, `tokens.bob = {policies = [], templates = []}`)
	s := r.serve()
	for fields, want := range map[string]string{
		`"file_ids":[]`:                          "base  1024 1m0s {true wide  [] []}",
		`"image":"big","memory_limit":"512m"`:    "example/big:1  512 1m0s {true wide  [] []}",
		`"template":"pandas"`:                    " pandas 2048 1m0s {true wide  [] []}",
		`"policy":"coding","idle_suspend":"off"`: "base  1024 0s {false wide coding [] []}",

		`"policy":"coding","network_policy":{"type":"allowlist","allowed_domains":["a"]}`: "base  1024 1m0s {false wide coding [a] []}",
		`"policy":"coding","network_policy":{"type":"allowlist","allowed_domains":[]}`:    "base  1024 1m0s {true wide  [] []}",
		`"policy":"coding","network_policy":{"type":"disabled"}`:                          "base  1024 1m0s {true wide  [] []}",
	} {
		box := r.box(s.alice.Create(fields))
		r.equal(fields, fmt.Sprintf("%s %s %d %s %v", box.Image, box.Template, box.Memory>>20, box.IdleSuspend, box.Network), want)
		r.equal("the operator's bounds", []any{box.Disk >> 30, box.MaxLifetime, box.ExpiresAfter}, "[5 8h0m0s 20m0s]")
	}
	s.alice.Want(403, "POST /containers", `{"name":"a","policy":"open"}`)
	s.bob.Want(403, "POST /containers", `{"name":"a","policy":"coding"}`)
	s.bob.Want(400, "POST /containers", `{"name":"a","template":"pandas"}`)

	coding := s.alice.Create(`"policy":"coding"`)
	r.settings.Policies = nil
	r.serve().alice.Want(403, "POST "+coding+"/fork", "")
}

func TestBadCreatesSayWhy(t *testing.T) {
	r := newRig(t)
	alice := r.serve().alice
	for body, want := range map[string]string{
		``: "name is required", `[]`: "JSON object", `{"name":`: "not JSON", `{"name":"a"}{}`: "goes on", `{"name":1}`: "name needs a string",
		`{"name":"a\n"}`: "control", `{"name":"` + strings.Repeat("a", 257) + `"}`: "256",
	} {
		r.contains(body, alice.Want(400, "POST /containers", body).Get("error.message"), want)
	}
	for fields, want := range map[string]string{
		`"file_ids":["file-1"]`: "file_ids is not supported", `"skills":[{}]`: "skills is not supported", `"imgae":"x"`: "imgae is not a known field",
		`"image":"example/other"`: `there are ["base"]`, `"template":"t"`: "no template", `"image":"base","template":"t"`: "not both",
		`"memory_limit":"much"`: "a size", `"memory_limit":"64g"`: "to 16Gi", `"memory_limit":"4"`: "from 128Mi", `"idle_suspend":"90"`: "90s",

		`"expires_after":{"minutes":1}`:                                         "last_active_at",
		`"expires_after":{"anchor":"last_active_at","minutes":0}`:               "from 1",
		`"expires_after":{"anchor":"last_active_at","minutes":1.5}`:             "whole number",
		`"expires_after":{"anchor":"last_active_at","minutes":99999}`:           "at most 10080 minutes",
		`"expires_after":{"anchor":"last_active_at","minutes":307445734561826}`: "from 1",
		`"network_policy":{"type":"open"}`:                                      "disabled or allowlist",
		`"network_policy":{"type":"allowlist"}`:                                 "allowed_domains is required",
		`"network_policy":{"type":"disabled","allowed_domains":["a"]}`:          "without a network",
	} {
		r.contains(fields, alice.Want(400, "POST /containers", `{"name":"a",`+fields+"}").Get("error.message"), want)
	}
	r.equal("the containers made", alice.Want(200, "GET /containers", "").Get("data.#"), 0)
}

func TestBadUploadsWriteNothing(t *testing.T) {
	r := newRig(t)
	alice := r.serve().alice
	container := alice.Create()
	const part = "--b\r\nContent-Disposition: form-data; name=file; filename=a\r\n\r\ncontent\r\n"
	for _, body := range []string{"", "--b--", part, part + part + "--b--", strings.Replace(part, "; filename=a", "", 1) + "--b--"} {
		alice.Want(400, "POST "+container+"/files", body, "Content-Type", "multipart/form-data; boundary=b")
	}
	r.equal("the blame", alice.Want(400, "POST "+container+"/files", `{"file_id":"file-1"}`).Get("error.param"), "file_id")
	r.equal("the files", alice.Want(200, "GET "+container+"/files", "").Get("data.#"), 0)
	alice.Want(404, "GET "+container+"/files/"+backend.FileID("../../etc/passwd")+"/content", "")
}

func TestSuspendResumeForkAndExpiry(t *testing.T) {
	r := newRig(t)
	alice := r.serve().alice
	container := alice.Create()
	for _, until := range []int64{0, time.Now().Unix() - 1, time.Now().UnixMilli()} {
		alice.Want(400, "POST "+container+"/suspend", fmt.Sprintf(`{"until":%d}`, until))
	}
	r.equal("suspended", alice.Want(200, "POST "+container+"/suspend", fmt.Sprintf(`{"until":%d}`, time.Now().Unix()+60)).Get("status"), "suspended")
	r.equal("resumed", alice.Want(200, "POST "+container+"/resume", "").Get("status"), "running")
	fork := alice.Want(200, "POST "+container+"/fork", `{"name":"copy"}`)
	r.equal("the fork", fork.Get("name")+" "+fork.Get("parent_id"), "copy "+path.Base(container))

	brief, err := r.fake.Create(t.Context(), backend.Spec{Owner: "alice", ExpiresAfter: 1})
	r.check(err)
	r.eventually("the server expires it", func() bool { return alice.Want(200, "GET /containers/"+brief.ID, "").Get("status") == "expired" })
	r.equal("its files", alice.Want(400, "GET /containers/"+brief.ID+"/files", "").Get("error.code"), "container_expired")
}

func TestUnknownFieldIsNamedAtAnyDepth(t *testing.T) {
	r := newRig(t)
	alice := r.serve().alice
	for members, blamed := range map[string]string{
		`"Image":"base","skills":[{"any":1}],"typo":1`:                                    "typo",
		`"expires_after":{"anchor":"last_active_at","hours":1}`:                           "hours",
		`"network_policy":{"allowed_domains":[],"domain_secrets":[{},{"host":"a.test"}]}`: "host",
	} {
		r.equal("the blame", alice.Want(400, "POST /containers", `{"name":"a",`+members+"}").Get("error.param"), blamed)
	}
}
