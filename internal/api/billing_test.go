package api_test

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/usage"
	"github.com/agentvm/agentvm/test/apitest"
)

const allowed, spent = `{"allow":true}`, `{"allow":false,"message":"top up"}`

// hook is a fake billing webhook. It always allows bob.
type hook struct {
	answer, last sync.Map
}

// set sets the webhook's response for alice. "hang" and "fail" simulate an outage.
func (h *hook) set(answer string) { h.answer.Store("alice", answer) }

func (h *hook) event(kind string) apitest.Answer {
	body, _ := h.last.LoadOrStore(kind, "{}")
	return apitest.Answer{Body: body.(string)}
}

func (r *rig) bill() *hook {
	h, secret := &hook{}, "whsec_"+base64.StdEncoding.EncodeToString([]byte("a secret that is long enough to use"))
	verifier := openai.NewClient(option.WithWebhookSecret(secret)).Webhooks
	s := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		body, _ := io.ReadAll(request.Body)
		if err := verifier.VerifySignature(body, request.Header); err != nil {
			r.Error(err)
		}
		event := apitest.Answer{Body: string(body)}
		if event.Get("token") == "alice" {
			h.last.Store(event.Get("type"), event.Body)
		}
		switch answer, _ := h.answer.LoadOrStore(event.Get("token"), allowed); answer {
		case "hang":
			<-request.Context().Done()
		case "fail":
			http.Error(w, allowed, http.StatusInternalServerError)
		default:
			_, _ = fmt.Fprint(w, answer)
		}
	}))
	r.Cleanup(s.Close)
	r.settings.Billing.URL, r.settings.Billing.SecretFile = s.URL, r.TempDir()+"/secret"
	r.check(os.WriteFile(r.settings.Billing.SecretFile, []byte(secret+"\n"), 0o600))
	return h
}

func TestBillingRefusesCreatesAndFailsClosed(t *testing.T) {
	t.Parallel()
	r := newRig(t, `billing.timeout = "2s"`)
	h := r.bill()
	alice := r.serve().alice
	container := alice.Create(`"memory_limit":"4g"`)
	h.set(spent)
	r.equal("the refusal", alice.Want(402, "POST "+container+"/fork", "").Get("error.message"), "payment required: top up")
	e := h.event("create")
	r.equal("the event", []string{e.Get("version"), e.Get("container.memory_bytes"), e.Get("container.parent_id")}, []any{1, int64(4 << 30), path.Base(container)})
	alice.MCP("").Call("run_code", `{"code":"1"}`, true, "top up")
	for _, answer := range []string{"hang", "fail", "", "{}", `{"allow":"yes"}`} {
		h.set(answer)
		alice.Want(503, "POST /containers", `{"name":"a"}`)
	}
	r.equal("the containers", alice.Want(200, "GET /containers", "").Get("data.#"), 1)
}

func TestSpentBalanceKeepsSandboxesAsleep(t *testing.T) {
	t.Parallel()
	r := newRig(t, `billing.interval = "1s"`)
	r.fake.Terminal = newEchoTerminal
	h, s := r.bill(), r.serve()
	container, bobs := furnished(s.alice), s.bob.Create()
	asleep := func() bool { return r.box(container).Status == backend.Suspended }
	terminal := s.alice.Socket(container + "/terminal")
	r.exchange(terminal, "")
	sleeper := s.alice.Create()
	s.alice.Want(200, "POST "+sleeper+"/suspend", "")

	h.set(spent)
	r.equal("an open terminal", r.exchange(terminal, ""), "StatusPolicyViolation")
	r.eventually("it is suspended", asleep)
	r.eventually("one that was asleep is detained too", func() bool {
		_, detained := r.fake.Detained.Load(alices(sleeper))
		return detained
	})
	s.alice.Want(200, "DELETE "+sleeper, "")
	s.stop()

	h.set("fail")
	s = r.serve()
	for _, request := range containerRoutes(container) {
		if !strings.HasSuffix(request[0], container) && !strings.HasSuffix(request[0], "/suspend") {
			s.alice.Want(402, request[0], request[1], request[2:]...)
		}
	}
	s.alice.Want(402, "POST "+container+"/suspend", fmt.Sprintf(`{"until":%d}`, time.Now().Unix()+5))
	s.alice.MCP("").Call("run_code", `{"code":"1","sandbox_id":"`+path.Base(container)+`"}`, true, "top up")
	r.equal("after all that", s.alice.Want(200, "GET "+container, "").Get("status"), "suspended")
	r.equal("another token's", s.bob.Want(200, "GET "+bobs, "").Get("status"), "running")

	r.fake.Set(alices(container), backend.Running) // The operator resumes the sandbox.
	r.eventually("it is suspended again", asleep)
	s.alice.Want(200, "DELETE "+container, "")

	// A token without sandboxes gets no periodic check, so only the request itself can ask the webhook.
	h.set(allowed)
	r.eventually("payment takes effect", func() bool { return s.alice.Do("POST /containers", `{"name":"a"}`).Status == 200 })
}

func TestBillingOutageSuspendsNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, `billing.interval = "1s"`, `rates.running_hour = 3600`)
	h := r.bill()
	alice := r.serve().alice
	container := alice.Create()
	r.meter(audit.Identity{Sandbox: "cntr_a", Namespace: "default"}, "alice", 50*time.Millisecond)
	h.set("fail")
	h.last.Clear()
	r.eventually("a check", func() bool {
		return h.event("check").Get("containers.0.id") == path.Base(container) && h.event("check").Get("days.#") == "2"
	})
	if e := h.event("check"); e.Get("days.1.cost") != e.Get("days.1.running_seconds") || e.Get("days.0.cost")+e.Get("days.1.cost") == "00" {
		t.Errorf("the check is %s", e.Body)
	}
	alice.Want(200, "POST "+container+"/code", `{"code":""}`)
}

func (r *rig) meter(who audit.Identity, token string, d time.Duration) {
	subject := usage.Subject{Identity: who, VCPUs: 2, Memory: 4 << 30, Labels: map[string]string{"token": token}}
	m := usage.Start(r.node, subject, func() usage.Counters { return usage.Counters{} })
	time.Sleep(d)
	if err := m.Close(); err != nil {
		r.Error(err)
	}
}

func TestUsageIsTheTokensOwnAndPriced(t *testing.T) {
	r := newRig(t, `rates = {currency = "EUR", vcpu_hour = 3, gib_hour = 0.75}`)
	synctest.Test(t, func(*testing.T) { // Its clock starts in the year 2000.
		r.meter(audit.Identity{Sandbox: "cntr_a", Namespace: "default"}, "alice", time.Minute)
		r.meter(audit.Identity{Sandbox: "cntr_b", Namespace: "default"}, "alice", 2*time.Minute)
		r.meter(audit.Identity{Sandbox: "cntr_c", Namespace: "default"}, "bob", time.Minute)
		r.meter(audit.Identity{Sandbox: "pod", Namespace: "k8s.io", PodNamespace: "team"}, "alice", time.Minute)
	})
	alice := r.serve().alice
	for query, want := range map[string]string{"": "0 0 EUR", "since=0": "2 0.45 EUR", "since=0&until=946684820": "1 0.05 EUR"} {
		a := alice.Want(200, "GET /usage?"+query, "")
		r.equal(query, a.Get("containers.#")+" "+a.Get("total.cost")+" "+a.Get("currency"), want)
	}
	for _, query := range []string{"since=yesterday", "since=9&until=9", "until=1800000000000"} {
		alice.Want(400, "GET /usage?"+query, "")
	}
}

func TestStalledSandboxDelaysNoOtherHold(t *testing.T) {
	t.Parallel()
	r := newRig(t, `billing.interval = "1s"`)
	r.fake.Detaining = func(ctx context.Context, ref backend.Ref) {
		if box, _ := r.fake.Get(ctx, ref); box.Name == "stalls" {
			<-ctx.Done()
		}
	}
	h, alice := r.bill(), r.serve().alice
	alice.Want(200, "POST /containers", `{"name":"stalls"}`)
	other := alice.Create()
	h.set(spent)
	for _, when := range []string{"at first", "in a later sweep"} {
		r.eventually("the other is suspended "+when, func() bool { return r.box(other).Status == backend.Suspended })
		r.fake.Set(alices(other), backend.Running)
	}
}
