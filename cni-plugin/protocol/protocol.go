// Package protocol defines the calls between a sandbox's enforcer, which runs in the shim, and its gateway.
package protocol

import (
	"net/netip"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

// The descriptors that the gateway inherits. The first two are connections to the enforcer, one for each direction of calls.
const (
	FromEnforcerFD = 3 + iota
	ToEnforcerFD
	ProxyFD
	DNSStreamFD
	DNSPacketFD
)

// The calls that the gateway answers. The large methods run one at a time, and never hold up Recheck or Finish.
const (
	// Configure replaces the configuration, and cuts the connections that the new policy denies.
	Configure rpc.LargeMethod[Config, rpc.Nothing] = "Configure"
	// Trust returns trust stores that contain the sandbox's CA and the given PEM roots.
	Trust rpc.LargeMethod[[]byte, TrustStores] = "Trust"
	// ExportAuthority returns the CA's certificate and key, for a template or checkpoint.
	ExportAuthority rpc.LargeMethod[rpc.Nothing, []byte] = "ExportAuthority"
	// ImportAuthority restores an exported CA. It must be called before Trust.
	ImportAuthority rpc.LargeMethod[[]byte, rpc.Nothing] = "ImportAuthority"
	// Recheck reports whether a name, which the guest looked up long ago, still resolves to an address.
	Recheck rpc.Method[policy.Target, bool] = "Recheck"
	// Finish closes every connection, and returns once they are all in the audit log.
	Finish rpc.Method[rpc.Nothing, rpc.Nothing] = "Finish"
)

// The calls that the enforcer answers.
const (
	// Report adds a record to the audit log. When it returns for a lookup, the guest can connect to the answers.
	Report rpc.Method[audit.Record, rpc.Nothing] = "Report"
	// Fetch returns the current value of a credential, by its ID.
	Fetch rpc.Method[string, Secret] = "Fetch"
)

// Config is everything that the gateway's decisions depend on.
type Config struct {
	Stack policy.Stack
	// Addresses are the guest's IP addresses. The gateway serves no other source.
	Addresses []netip.Addr
	// PodsResolvers is set while the gateway uses resolvers that a pod chose, because the policy does not depend on them.
	PodsResolvers bool
	// Placeholders maps the ID of each credential in use to the placeholder that the guest holds.
	Placeholders map[string]string
	// Roots are extra CAs for verifying upstream servers, in PEM.
	Roots          []byte
	DeadlineFactor int
}

// TrustStores is one set of root certificates, in the formats that programs read.
type TrustStores struct {
	// CA is the sandbox's CA, and Bundle is that CA followed by the other roots. Both are PEM.
	CA, Bundle []byte
	PKCS12     []byte
	// Chromium is a managed browser policy that trusts the CA.
	Chromium []byte
}

// Secret is the real value of a credential.
type Secret struct {
	Value string
	// KeyID and SessionToken are set only for AWS keys.
	KeyID, SessionToken string
}

// String keeps a secret out of any message.
func (Secret) String() string { return "[secret]" }

// GoString does the same for %#v.
func (s Secret) GoString() string { return s.String() }
