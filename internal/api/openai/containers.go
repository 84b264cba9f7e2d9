package openai

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/tenant"
	"github.com/agentvm/agentvm/internal/settings"
)

const (
	expiryAnchor = "last_active_at"
	// maxMinutes is a century, which still fits in a time.Duration.
	maxMinutes = 100 * 365 * 24 * 60
)

type expiresAfter struct {
	Anchor  string `json:"anchor"`
	Minutes int64  `json:"minutes"`
}

type networkPolicy struct {
	Type           string   `json:"type"`
	AllowedDomains []string `json:"allowed_domains,omitempty"`
	DomainSecrets  []struct {
		Domain string `json:"domain"`
		Name   string `json:"name"`
		Value  string `json:"value"`
	} `json:"domain_secrets,omitempty"`
}

type containerObject struct {
	ID            string         `json:"id"`
	Object        string         `json:"object"`
	Name          string         `json:"name"`
	Status        string         `json:"status"`
	CreatedAt     int64          `json:"created_at"`
	LastActiveAt  int64          `json:"last_active_at"`
	RestartedAt   int64          `json:"restarted_at,omitempty"`
	ExpiresAfter  *expiresAfter  `json:"expires_after,omitempty"`
	MemoryLimit   string         `json:"memory_limit,omitempty"`
	NetworkPolicy *networkPolicy `json:"network_policy,omitempty"`
	Image         string         `json:"image,omitempty"`
	Template      string         `json:"template,omitempty"`
	Policy        string         `json:"policy,omitempty"`
	IdleSuspend   string         `json:"idle_suspend,omitempty"`
	ParentID      string         `json:"parent_id,omitempty"`

	position
}

func containerOf(box backend.Sandbox) containerObject {
	o := containerObject{
		ID: box.ID, Object: "container", Name: box.Name, Status: string(box.Status), CreatedAt: box.Created.Unix(),
		LastActiveAt: box.LastActive.Unix(), Image: box.Image, Template: box.Template, Policy: box.Network.Policy,
		ParentID: box.Parent, position: position{box.Created, box.ID},
	}
	if !box.Restarted.IsZero() {
		o.RestartedAt = box.Restarted.Unix()
	}
	if box.ExpiresAfter > 0 {
		o.ExpiresAfter = &expiresAfter{expiryAnchor, max(int64(box.ExpiresAfter/time.Minute), 1)}
	}
	if box.IdleSuspend > 0 {
		o.IdleSuspend = box.IdleSuspend.String()
	}
	switch {
	case box.Memory%(1<<30) != 0:
		o.MemoryLimit = fmt.Sprintf("%dm", box.Memory>>20)
	case box.Memory > 0:
		o.MemoryLimit = fmt.Sprintf("%dg", box.Memory>>30)
	}
	switch {
	case box.Network.Disabled:
		o.NetworkPolicy = &networkPolicy{Type: "disabled"}
	case len(box.Network.AllowedDomains) > 0:
		o.NetworkPolicy = &networkPolicy{Type: "allowlist", AllowedDomains: box.Network.AllowedDomains}
	}
	return o
}

func containerResult(box backend.Sandbox, err error) (any, error) { return containerOf(box), err }

type deletedObject struct {
	ID      string `json:"id"`
	Object  string `json:"object"`
	Deleted bool   `json:"deleted"`
}

type createBody struct {
	Name          string            `json:"name"`
	ExpiresAfter  *expiresAfter     `json:"expires_after"`
	MemoryLimit   string            `json:"memory_limit"`
	NetworkPolicy *networkPolicy    `json:"network_policy"`
	FileIDs       []string          `json:"file_ids"`
	Skills        []json.RawMessage `json:"skills"`
	Image         string            `json:"image"`
	Template      string            `json:"template"`
	Policy        string            `json:"policy"`
	IdleSuspend   string            `json:"idle_suspend"`
}

func (b createBody) request() (tenant.Request, error) {
	r := tenant.Request{Name: b.Name, Image: b.Image, Template: b.Template, Policy: b.Policy}
	switch {
	case b.Name == "":
		return r, invalid("name", "is required")
	case len(b.FileIDs) > 0:
		return r, unsupported("file_ids", "it has no Files API, so upload each file to the container")
	case len(b.Skills) > 0:
		return r, unsupported("skills", "upload a skill's files to the container")
	case b.MemoryLimit != "" && r.Memory.UnmarshalText([]byte(b.MemoryLimit)) != nil:
		return r, invalid("memory_limit", "is %.40q, but must be a size such as 1g, 4g or 512m", b.MemoryLimit)
	}
	if b.IdleSuspend != "" {
		r.IdleSuspend = new(settings.Duration)
		if r.IdleSuspend.UnmarshalText([]byte(b.IdleSuspend)) != nil {
			return r, invalid("idle_suspend", "is %.40q, but must be off, or a second or more, such as 90s or 5m", b.IdleSuspend)
		}
	}
	if e := b.ExpiresAfter; e != nil {
		if e.Anchor != expiryAnchor {
			return r, invalid("expires_after.anchor", "must be %s", expiryAnchor)
		}
		if e.Minutes < 1 || e.Minutes > maxMinutes {
			return r, invalid("expires_after.minutes", "must be from 1 to %d", maxMinutes)
		}
		r.ExpiresAfter = time.Duration(e.Minutes) * time.Minute
	}
	if p := b.NetworkPolicy; p != nil {
		if p.Type != "disabled" && p.Type != "allowlist" {
			return r, invalid("network_policy.type", "must be disabled or allowlist")
		}
		if p.Type == "allowlist" && p.AllowedDomains == nil {
			return r, invalid("network_policy.allowed_domains", "is required in an allowlist")
		}
		r.Offline, r.Domains = p.Type == "disabled" || len(p.AllowedDomains) == 0, p.AllowedDomains
		for _, secret := range p.DomainSecrets {
			r.Secrets = append(r.Secrets, backend.Secret(secret))
		}
	}
	return r, nil
}

func createContainer(c call, body createBody) (any, error) {
	request, err := body.request()
	if err != nil {
		return nil, err
	}
	return containerResult(c.account.Create(c.r.Context(), request))
}

func (d *Dialect) listContainers(c call) (any, error) {
	query, err := readPageQuery(c, "name")
	if err != nil {
		return nil, err
	}
	all, err := c.account.List(c.r.Context())
	if err != nil {
		return nil, err
	}
	name := c.r.URL.Query().Get("name")
	var objects []containerObject
	for _, box := range all {
		if name == "" || box.Name == name {
			objects = append(objects, containerOf(box))
		}
	}
	if objects, err = remaining(c, d.cursors, query, objects); err != nil {
		return nil, err
	}
	return firstPage(c, d.cursors, query, objects), nil
}

func getContainer(c call) (any, error) {
	return containerResult(c.account.Get(c.r.Context(), c.container()))
}

func deleteContainer(c call) (any, error) {
	return deletedObject{c.container(), "container.deleted", true}, c.account.Delete(c.r.Context(), c.container())
}

type suspendBody struct {
	Until *int64 `json:"until"`
}

func suspend(c call, body suspendBody) (any, error) {
	var until time.Time
	if body.Until != nil {
		if now := time.Now().Unix(); *body.Until <= now || *body.Until > now+maxMinutes*60 {
			return nil, invalid("until", "must be in the future, in Unix seconds")
		}
		until = time.Unix(*body.Until, 0)
	}
	return containerResult(c.account.Suspend(c.r.Context(), c.container(), until))
}

func resume(c call, _ struct{}) (any, error) {
	return containerResult(c.account.Resume(c.r.Context(), c.container()))
}

type forkBody struct {
	Name string `json:"name"`
}

func fork(c call, body forkBody) (any, error) {
	return containerResult(c.account.Fork(c.r.Context(), c.container(), body.Name))
}
