package mcp

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/tenant"
)

type createArguments struct {
	Image          string   `json:"image,omitempty"`
	Template       string   `json:"template,omitempty" jsonschema:"A saved template to start from, in place of an image"`
	Policy         string   `json:"policy,omitempty" jsonschema:"The name of a network policy"`
	AllowedDomains []string `json:"allowed_domains,omitempty" jsonschema:"The only domains that the sandbox may reach"`
}

type deleteArguments struct {
	SandboxID string `json:"sandbox_id"`
}

func (t tools) addSandboxes(server *sdk.Server) {
	// New sandboxes must not get the default sandbox's name, or they would become the default.
	addInSandbox(t, server, &sdk.Tool{
		Name: "fork_sandbox",
		Description: "Copy a sandbox with its files, processes and Python variables, to try something without changing the original. " +
			"Returns the copy's ID, to give as sandbox_id.",
	}, func(ctx context.Context, id string, _ target) (reply, error) {
		return createdReply(t.account.Fork(ctx, id, fmt.Sprintf("fork of %.200s", t.name)))
	})
	images, templates, policies := t.account.Offers()
	add(t, server, &sdk.Tool{
		Name: "create_sandbox",
		Description: fmt.Sprintf("Make another sandbox, for work that needs another image or network than the default sandbox has. Returns its ID, to give as sandbox_id. "+
			"Images: %q. Templates: %q. Policies: %q.", images, templates, policies),
	}, func(ctx context.Context, in createArguments) (reply, error) {
		return createdReply(t.account.Create(ctx, tenant.Request{
			Name: fmt.Sprintf("beside %.200s", t.name), Image: in.Image, Template: in.Template, Policy: in.Policy, Domains: in.AllowedDomains,
		}))
	})
	add(t, server, &sdk.Tool{Name: "list_sandboxes", Description: "List the sandboxes.", Annotations: readOnly}, t.listSandboxes)
	add(t, server, &sdk.Tool{
		Name: "delete_sandbox", Description: "Delete a sandbox, with its files and variables.",
	}, func(ctx context.Context, in deleteArguments) (reply, error) {
		return reply{text: "Deleted " + in.SandboxID + "."}, t.account.Delete(ctx, in.SandboxID)
	})
}

func createdReply(box backend.Sandbox, err error) (reply, error) {
	return reply{text: "sandbox_id: " + box.ID}, err
}

func (t tools) listSandboxes(ctx context.Context, _ struct{}) (reply, error) {
	all, err := t.account.List(ctx)
	var lines []string
	for _, box := range all {
		if box.Status != backend.Expired {
			lines = append(lines, fmt.Sprintf("%s %q %s %s", box.ID, box.Name, box.Status, cmp.Or(box.Template, box.Image)))
		}
	}
	return reply{text: cmp.Or(strings.Join(lines, "\n"), "[No sandboxes.]")}, err
}
