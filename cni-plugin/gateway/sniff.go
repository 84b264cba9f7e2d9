package gateway

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"strings"

	"golang.org/x/crypto/cryptobyte"

	"github.com/agentvm/agentvm/internal/policy"
)

// maxHead bounds how much of a connection is read in search of an SNI or Host.
const maxHead = 64 << 10

// handshakeRecord is the type of the TLS records that carry a ClientHello.
const handshakeRecord = 22

type protocolKind int

const (
	protocolOther protocolKind = iota
	protocolTLS
	protocolHTTP
)

var (
	errShort     = errors.New("more is needed")
	errMalformed = errors.New("malformed")
)

// greeting is the protocol and host name at the start of a connection.
type greeting struct {
	kind protocolKind
	// host is the SNI or the Host as it was sent, or empty if there is none.
	host string
}

// sniff reads the start of a connection. It returns errShort if it cannot tell yet.
func sniff(head []byte) (greeting, error) {
	if len(head) > 0 && head[0] == handshakeRecord {
		host, err := serverName(head)
		return greeting{protocolTLS, host}, err
	}
	// Servers skip blank lines before a request, and accept any word as its method.
	head = bytes.TrimLeft(head, "\r\n")
	switch method := bytes.IndexFunc(head, func(r rune) bool { return r <= ' ' || r > '~' }); {
	case method < 0:
		return greeting{}, errShort
	case method == 0 || head[method] != ' ':
		return greeting{}, nil
	}
	var host string
	for i, line := range strings.SplitAfter(string(head), "\n") {
		line, whole := strings.CutSuffix(line, "\n")
		line = strings.TrimSuffix(line, "\r")
		switch key, value, isField := strings.Cut(line, ":"); {
		case !whole:
		case i == 0 && !strings.Contains(line, " HTTP/"):
			return greeting{}, nil
		case line == "":
			return greeting{protocolHTTP, host}, nil
		case i > 0 && !isField:
			host += "\n" + line // The Host may have a line break in it. The request is refused either way.
		case strings.EqualFold(key, "host"):
			if host != "" {
				host += "\n"
			}
			host += strings.Trim(value, " \t")
		}
	}
	return greeting{}, errShort
}

// serverName finds the SNI in a ClientHello, which may span records. crypto/tls would refuse a name with a final dot.
func serverName(records []byte) (string, error) {
	const recordHeader, messageHeader, clientHello = 5, 4, 1
	var message []byte
	for len(message) < messageHeader || len(message) < messageHeader+int(binary.BigEndian.Uint32(message)&0xffffff) {
		if len(records) < recordHeader {
			return "", errShort
		}
		end := recordHeader + int(binary.BigEndian.Uint16(records[3:]))
		if records[0] != handshakeRecord || end == recordHeader {
			return "", errMalformed
		}
		if len(records) < end {
			return "", errShort
		}
		message, records = append(message, records[recordHeader:end]...), records[end:]
	}
	var hello, skipped, extensions cryptobyte.String
	if s := cryptobyte.String(message[1:]); message[0] != clientHello || !s.ReadUint24LengthPrefixed(&hello) ||
		!hello.Skip(2+32) || // the version and the random
		!hello.ReadUint8LengthPrefixed(&skipped) || !hello.ReadUint16LengthPrefixed(&skipped) || !hello.ReadUint8LengthPrefixed(&skipped) ||
		!hello.Empty() && (!hello.ReadUint16LengthPrefixed(&extensions) || !hello.Empty()) {
		return "", errMalformed
	}
	var name cryptobyte.String
	for !extensions.Empty() {
		var kind uint16
		var nameKind uint8
		var body, list cryptobyte.String
		if !extensions.ReadUint16(&kind) || !extensions.ReadUint16LengthPrefixed(&body) {
			return "", errMalformed
		}
		// Two names are refused, because the server might use the name that was not checked.
		if kind == 0 && (name != nil || !body.ReadUint16LengthPrefixed(&list) || !body.Empty() ||
			!list.ReadUint8(&nameKind) || nameKind != 0 || !list.ReadUint16LengthPrefixed(&name) || !list.Empty() || name.Empty()) {
			return "", errMalformed
		}
	}
	return string(name), nil
}

// hostName returns the name in an SNI or Host. The name is empty if host is empty or an IP address.
func hostName(host string) (name string, ok bool) {
	if bare, port, err := net.SplitHostPort(host); err == nil && strings.Trim(port, "0123456789") == "" {
		host = bare
	}
	if addr, err := netip.ParseAddr(strings.Trim(host, "[]")); host == "" || err == nil && addr.Zone() == "" {
		return "", true
	}
	return policy.CleanName(host)
}
