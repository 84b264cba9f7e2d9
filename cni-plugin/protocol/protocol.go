// Package protocol is what the shim, a sandbox's gateway and the agentvm command say to each other about egress.
package protocol

import (
	"net/netip"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/calls"
	"github.com/agentvm/agentvm/internal/policy"
)

// The gateway's descriptors.
const (
	ShimFD = 3 + iota
	ProxyFD
	DNSStreamFD
	DNSPacketFD
)

// Nothing is the argument or answer of a call that has none.
type Nothing struct{}

// What the shim asks of the gateway.
const (
	// Configure replaces the configuration, and cuts the connections that it denies.
	Configure calls.Method[Config, Nothing] = "Configure"
	// Trust adds the sandbox's CA to some roots in PEM.
	Trust calls.Method[[]byte, TrustStores] = "Trust"
	// ExportAuthority returns the CA's certificate and key, for a template or checkpoint. ImportAuthority takes them, and
	// comes before Trust.
	ExportAuthority calls.Method[Nothing, []byte] = "ExportAuthority"
	ImportAuthority calls.Method[[]byte, Nothing] = "ImportAuthority"
	// Recheck reports whether a name, which the guest looked up long ago, still leads to an address.
	Recheck calls.Method[policy.Target, bool] = "Recheck"
	// Finish ends every connection, and answers once they are in the audit log.
	Finish calls.Method[Nothing, Nothing] = "Finish"
)

// What the gateway asks of the shim.
const (
	// Report adds to the audit log. The answers to a lookup are in force by the time that it returns.
	Report calls.Method[audit.Record, Nothing] = "Report"
	// Fetch returns the present value of a credential, by its ID.
	Fetch calls.Method[string, Secret] = "Fetch"
)

// Config is all that the gateway decides by.
type Config struct {
	Stack policy.Stack
	// Addresses are the guest's. Nothing else may use the gateway.
	Addresses []netip.Addr
	// PodsResolvers is set while the resolvers are a pod's own choice, which the policy does not depend on.
	PodsResolvers bool
	// Placeholders has what the guest holds for each credential in use, by ID.
	Placeholders map[string]string
	// Roots are more CAs for upstream servers, in PEM.
	Roots          []byte
	DeadlineFactor int
}

// TrustStores is one set of roots in the forms that programs read.
type TrustStores struct {
	// CA is the sandbox's alone, and Bundle all of them, in PEM.
	CA, Bundle []byte
	PKCS12     []byte
	// Chromium is a managed policy.
	Chromium []byte
}

// Secret is the real value of a credential.
type Secret struct {
	Value string
	// AWS keys have these too.
	KeyID, SessionToken string
}

// String keeps a secret out of any message.
func (Secret) String() string { return "[secret]" }

// GoString does the same for %#v.
func (s Secret) GoString() string { return s.String() }
