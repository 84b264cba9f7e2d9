package gateway

import (
	"crypto/x509"
	"net"
	"net/netip"
	"testing"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
)

func TestConnectionThatComesAfterTheFinishIsDeniedForThat(t *testing.T) {
	var got audit.Record
	g := newGateway(x509.NewCertPool())
	g.report = func(r audit.Record) { got = r }
	g.configure(protocol.Config{})
	g.finish()
	s := &session{gateway: g, destination: netip.MustParseAddrPort("198.51.100.10:443")}
	if _, err := s.register(&upstream{tcpConn: &net.TCPConn{}, session: s, target: s.target("ok.test", s.destination.Addr())}); err == nil || got.Rule != "built in: the container has stopped" {
		t.Errorf("the record is %+v: %v", got, err)
	}
}

func TestAddressFromAPodsResolverDoesNotOutlastTheLaxPolicy(t *testing.T) {
	c := newFakeGateway(x509.NewCertPool(), policy.Place{}).config.Load()
	up := &upstream{target: policy.Target{Name: "ok.test", Addr: serverAddress, Port: 443}, source: c.sourceOf("ok.test")}
	expect(t, "the verdict on a trusted resolver's address", up.judge(c).Allow, true)
	up.source.podsResolver = true
	expect(t, "the verdict on the address from the pod's", up.judge(c).Allow, false)
}
