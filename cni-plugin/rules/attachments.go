package rules

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"

	"github.com/agentvm/agentvm/internal/host/nft"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const (
	attachmentVersion = 1
	attachmentPrefix  = "attachment-"
	maxComment        = 120
	maxAttachment     = 32 << 10
)

// Attachment is the CNI plugin's record of one network in a namespace. It is stored in the rule comments of an unhooked chain, so
// it arrives in one transaction with the rules, ends with the namespace, and leaves no file to collect.
type Attachment struct {
	Version int `json:"version"`
	// Network is the policy in the network's configuration, if any.
	Network string        `json:"network,omitempty"`
	Pod     policy.Choice `json:"pod"`
}

// Key returns the name of the chain that stores the attachment of a network and link.
func Key(network, link string) string {
	return fmt.Sprintf("%s%.8x", attachmentPrefix, sha256.Sum256([]byte(network+"\x00"+link)))
}

// Attach installs the rules, and stores the attachment under key.
func Attach(key string, a Attachment) error {
	a.Version = attachmentVersion
	record, err := json.Marshal(a)
	if err != nil {
		return err
	}
	if len(record) > maxAttachment {
		return fmt.Errorf("the annotation %s is over 32 KiB: put so long a list in a policy", policy.AllowAnnotation)
	}
	return install(func(t nft.Table) {
		chain := t.Conn.AddChain(&nftables.Chain{Table: t.Table, Name: key})
		t.Conn.FlushChain(chain)
		for part := range slices.Chunk(base64.StdEncoding.AppendEncode(nil, record), maxComment) {
			comment := userdata.AppendString(nil, userdata.TypeComment, string(part))
			t.Conn.AddRule(&nftables.Rule{Table: t.Table, Chain: chain, Exprs: nft.Verdict(expr.VerdictContinue), UserData: comment})
		}
	})
}

// chains returns the table's chains by name. The map is empty if the table does not exist.
func chains(t nft.Table) (map[string]*nftables.Chain, error) {
	all, err := t.Conn.ListChainsOfTableFamily(t.Table.Family)
	ours := map[string]*nftables.Chain{}
	for _, c := range all {
		if c.Table.Name == tableName {
			ours[c.Name] = c
		}
	}
	return ours, err
}

// Attachments returns the stored attachments by key.
func Attachments() (found map[string]Attachment, err error) {
	found = map[string]Attachment{}
	return found, nft.With(tableName, func(t nft.Table) error {
		all, err := chains(t)
		for name, chain := range all {
			if err == nil && strings.HasPrefix(name, attachmentPrefix) {
				found[name], err = readAttachment(t, chain)
			}
		}
		if err != nil {
			return fmt.Errorf("read what agentvm-egress recorded: %w", err)
		}
		return nil
	})
}

func readAttachment(t nft.Table, chain *nftables.Chain) (a Attachment, err error) {
	parts, err := t.Conn.GetRules(t.Table, chain)
	if err != nil {
		return a, err
	}
	var text strings.Builder
	for _, part := range parts {
		comment, _ := userdata.GetString(part.UserData, userdata.TypeComment)
		text.WriteString(comment)
	}
	record, err := base64.StdEncoding.DecodeString(text.String())
	if err == nil {
		err = stored.Decode("it", record, attachmentVersion, &a)
	}
	return a, err
}

// Check fails unless the chains that block traffic exist and contain rules.
func Check() error {
	return nft.With(tableName, func(t nft.Table) error {
		for _, name := range []string{"ask", "to-gateway", "refuse"} {
			if found, err := t.Conn.GetRules(t.Table, &nftables.Chain{Name: name}); err != nil || len(found) == 0 {
				return errors.Join(fmt.Errorf("the chain %s of the table %s is missing or empty", name, tableName), err)
			}
		}
		return nil
	})
}

// Detach removes an attachment. With the last attachment it removes the table, unless the namespace still has a tap.
func Detach(key string) error {
	links, err := net.Interfaces()
	if err != nil {
		return err
	}
	return remove(key, slices.ContainsFunc(links, func(link net.Interface) bool { return link.Name == nft.TapName }))
}

// Uninstall removes the table of a namespace whose tap is down, unless the table still stores an attachment.
func Uninstall() error { return remove("", false) }

func remove(key string, keepTable bool) error {
	return nft.With(tableName, func(t nft.Table) error {
		all, err := chains(t)
		if err != nil || len(all) == 0 {
			return err
		}
		for name, chain := range all {
			if name == key {
				t.Conn.FlushChain(chain)
				t.Conn.DelChain(chain)
			} else if strings.HasPrefix(name, attachmentPrefix) {
				keepTable = true
			}
		}
		if !keepTable {
			t.Conn.DelTable(t.Table)
		}
		return t.Conn.Flush()
	})
}
