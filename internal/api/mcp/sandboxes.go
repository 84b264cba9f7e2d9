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
	Template       string   `json:"template,omitempty" jsonschema:"In place of an image"`
	Policy         string   `json:"policy,omitempty" jsonschema:"What the network allows"`
	AllowedDomains []string `json:"allowed_domains,omitempty" jsonschema:"The only domains that it may reach"`
}

type deleteArguments struct {
	SandboxID string `json:"sandbox_id"`
}

func (t tools) addSandboxes(server *sdk.Server) {
	// These get other names than the default sandbox's, or they would take its place.
	addInSandbox(t, server, &sdk.Tool{
		Name: "fork_sandbox",
		Description: "Copy a sandbox with its files, processes and Python variables, to try something without changing the original. " +
			"Returns the copy's ID, to give as sandbox_id.",
	}, func(ctx context.Context, id string, _ target) (reply, error) {
		return madeReply(t.account.Fork(ctx, id, fmt.Sprintf("fork of %.200s", t.name)))
	})
	images, templates, policies := t.account.Offers()
	add(t, server, &sdk.Tool{
		Name: "create_sandbox",
		Description: fmt.Sprintf("Make another sandbox, if the default one does not suit. Returns its ID, to give as sandbox_id. "+
			"Images: %q. Templates: %q. Policies: %q.", images, templates, policies),
	}, func(ctx context.Context, in createArguments) (reply, error) {
		return madeReply(t.account.Create(ctx, tenant.Request{
			Name: fmt.Sprintf("beside %.200s", t.name), Image: in.Image, Template: in.Template, Policy: in.Policy, Domains: in.AllowedDomains,
		}))
	})
	add(t, server, &sdk.Tool{Name: "list_sandboxes", Description: "List the sandboxes.", Annotations: readOnly}, t.listSandboxes)
	add(t, server, &sdk.Tool{
		Name: "delete_sandbox", Description: "Delete a sandbox, with its files and variables.",
	}, func(ctx context.Context, in deleteArguments) (reply, error) {
		if err := t.account.Delete(ctx, in.SandboxID); err != nil {
			return reply{}, err
		}
		return reply{text: "Deleted " + in.SandboxID + "."}, nil
	})
}

func madeReply(box backend.Sandbox, err error) (reply, error) {
	if err != nil {
		return reply{}, err
	}
	return reply{text: "sandbox_id: " + box.ID}, nil
}

func (t tools) listSandboxes(ctx context.Context, _ struct{}) (reply, error) {
	all, err := t.account.List(ctx)
	if err != nil {
		return reply{}, err
	}
	var lines []string
	for _, box := range all {
		if box.Status != backend.Expired {
			lines = append(lines, fmt.Sprintf("%s %q %s %s", box.ID, box.Name, box.Status, cmp.Or(box.Template, box.Image)))
		}
	}
	return reply{text: cmp.Or(strings.Join(lines, "\n"), "[No sandboxes.]")}, nil
}
