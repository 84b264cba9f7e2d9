package gateway

import (
	"crypto/x509"
	"net"
	"net/netip"
	"testing"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/internal/audit"
)

func TestConnectionThatComesAfterTheFinishIsDeniedForThat(t *testing.T) {
	var got audit.Record
	g := newGateway(x509.NewCertPool())
	g.report = func(r audit.Record) { got = r }
	g.configure(protocol.Config{})
	g.finish()
	s := &session{gateway: g, destination: netip.MustParseAddrPort("198.51.100.10:443")}
	if _, err := s.adopt(&upstream{tcpConn: &net.TCPConn{}, session: s, target: s.target("ok.test", s.destination.Addr())}); err == nil || got.Rule != "built in: the container has stopped" {
		t.Errorf("the record is %+v: %v", got, err)
	}
}
