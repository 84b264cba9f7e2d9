package api_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/openai/openai-go/v3"
)

func TestListsRefuseUnknownFilters(t *testing.T) {
	r := newRig(t)
	alice := r.serve().alice
	container := alice.Create()
	for route, blamed := range map[string]string{
		"/containers?status=running": "status", "/containers?name=a&name=b": "name", container + "/files?name=a": "name", "/usage?token=bob": "token",
	} {
		r.equal("the blame", alice.Want(400, "GET "+route, "").Get("error.param"), blamed)
	}
}

func TestPagingListsASandboxsFilesOnce(t *testing.T) {
	const count = 5000
	r := newRig(t)
	s := r.serve()
	container := s.alice.Create()
	for i := range count {
		_, err := r.fake.WriteFile(t.Context(), alices(container), fmt.Sprintf("%04d", i), strings.NewReader(""))
		r.check(err)
	}
	seen, last, client := map[string]bool{}, "", s.alice.OpenAI()
	files := client.Containers.Files.ListAutoPaging(t.Context(), alices(container).ID, openai.ContainerFileListParams{Limit: openai.Int(100), Order: "asc"})
	for files.Next() {
		seen[files.Current().ID], last = true, files.Current().ID
	}
	r.check(files.Err())
	r.equal("the files and the listings", []any{len(seen), r.fake.Listings.Load()}, []any{count, 1})

	s.alice.Upload(200, container, "new", "")
	r.equal("what follows the last page", s.alice.Want(200, "GET "+container+"/files?order=asc&after="+last, "").Get("data.0.path"), "/mnt/data/new")
	next := "GET " + container + "/files?after=" + s.alice.Want(200, "GET "+container+"/files", "").Get("last_id")
	s.bob.Want(404, next, "")
	s.alice.Want(200, "DELETE "+container, "")
	s.alice.Want(404, next, "")
}

func TestServerWakesASandboxWhoseShimCannot(t *testing.T) {
	r := newRig(t)
	alice := r.serve().alice
	due, later := alice.Create(), alice.Create()
	for container, after := range map[string]time.Duration{due: 0, later: time.Hour} {
		_, err := r.fake.Suspend(t.Context(), alices(container), time.Now().Add(after))
		r.check(err)
	}
	r.eventually("it wakes", func() bool { return r.box(due).Status == "running" })
	r.equal("the other one", r.box(later).Status, "suspended")
}
