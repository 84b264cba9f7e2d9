//go:build e2e

package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"maps"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
)

// These are the acts against the gateway and the egress rules. They send only to the addresses that they are given.
func init() {
	maps.Copy(acts, map[string]func(*process, []string) any{
		"bad-lookups": badLookups, "bad-greetings": badGreetings, "forge-packets": forgePackets, "hoard-connections": hoardConnections,
	})
}

// online permanently moves the calling goroutine into the network namespace that contains the link.
func online() {
	runtime.LockOSThread()
	fd := must(unix.Open(wire.NetnsPath, unix.O_RDONLY, 0))
	check(unix.Setns(fd, unix.CLONE_NEWNET))
	check(unix.Close(fd))
}

// bad-lookups RESOLVER sends malformed DNS queries, and returns the code of each reply.
func badLookups(_ *process, args []string) any {
	online()
	const header, question, typeA = "id\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00", "\x02ok\x04test\x00", "\x00\x01\x00\x01"
	var codes []byte
	for _, query := range []string{
		header + question[:5],
		header + "\xc0\x0c" + typeA, // The name points at itself.
		"id\x01\x00\xff\xff\xff\xff\xff\xff\xff\xff" + strings.Repeat(question+typeA, 80),
		header + string(byte(len(escapes))) + escapes + question + typeA,
	} {
		conn := must(net.Dial("udp", args[0]+":53"))
		reply := make([]byte, 512)
		for n := 0; n == 0; n, _ = conn.Read(reply) {
			must(conn.Write([]byte(query)))
			check(conn.SetReadDeadline(time.Now().Add(5 * time.Second)))
		}
		codes = append(codes, reply[3]&0xf)
	}
	return codes
}

// bad-greetings ADDRESS opens connections with malformed first bytes, and returns how each was answered.
func badGreetings(_ *process, args []string) any {
	online()
	var answers []string
	for _, greeting := range []struct{ port, text string }{
		{"80", "GET / HTTP/1.1\r\nHost: ok.test\r\n" + strings.Repeat("A: b\r\n", 20_000)},
		{"80", "GET / HTTP/1.1\r\nHost: ok.te"},
		{"80", "GET / HTTP/1.1\r\nHost: ok.test\r\nHost: no.test\r\n\r\n"},
		{"80", "GET / HTTP/1.1\r\nHost: " + escapes + "\r\n\r\n"},
		{"443", "\x16\x03\x01\x00\x04\x01\xff\xff\xff" + strings.Repeat("\x16\x03\x01\x00\x01x", 20_000)},
		{"443", "\x16\x03\x01\xff\xff\x01"},
		{"443", "\x17\x03\x03\x00\x01x"}, // Data comes before the hello.
	} {
		conn := must(net.Dial("tcp", args[0]+":"+greeting.port)).(*net.TCPConn)
		_, _ = io.WriteString(conn, greeting.text) // The gateway need not wait for the end.
		_ = conn.CloseWrite()
		switch answer, _ := io.ReadAll(conn); {
		case len(answer) == 0:
			answers = append(answers, "reset")
		case answer[0] == 21:
			answers = append(answers, "alert")
		default:
			answers = append(answers, string(bytes.Fields(answer)[1]))
		}
	}
	return answers
}

// forge-packets OWN OTHER ALLOWED DENIED sends UDP to port 9999 in ways that could hide the source or the destination. Last it
// sends an honest packet, and returns the echo.
func forgePackets(_ *process, args []string) any {
	online()
	own, other, allowed, denied := args[0], args[1], args[2], args[3]
	raw := must(unix.Socket(unix.AF_INET, unix.SOCK_RAW, unix.IPPROTO_RAW))
	address := func(text string) []byte { return netip.MustParseAddr(text).AsSlice() }
	// The kernel fills in the length and the checksum.
	send := func(from, to string, fragment uint16, options, payload []byte) {
		header := binary.BigEndian.AppendUint16([]byte{0x45 + byte(len(options)/4), 0, 0, 0, 0, 1}, fragment)
		packet := slices.Concat(header, []byte{64, unix.IPPROTO_UDP, 0, 0}, address(from), address(to), options, payload)
		check(unix.Sendto(raw, packet, 0, &unix.SockaddrInet4{Addr: [4]byte(address(to))}))
	}
	datagram := func(from, to uint16) []byte {
		return append(binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(nil, from), to), "\x00\x10\x00\x00whatever"...)
	}
	const moreFragments, sourceRoute, noOperation = 0x2000, 131, 1
	send(other, allowed, 0, nil, datagram(1, 9999))
	send(own, allowed, 0, append([]byte{noOperation, sourceRoute, 7, 4}, address(denied)...), datagram(2, 9999))
	send(own, allowed, 0, []byte{noOperation, noOperation, noOperation, noOperation}, datagram(3, 443))
	send(own, denied, moreFragments, nil, datagram(4, 9999)[:8])
	send(own, denied, 1, nil, datagram(4, 9999)[8:])
	send(own, allowed, 0, nil, datagram(5, 9999)[:3])

	conn, echo := must(net.Dial("udp", allowed+":9999")), make([]byte, 100)
	must(conn.Write([]byte("honest")))
	return string(echo[:must(conn.Read(echo))])
}

// hoarded keeps the garbage collector from closing the connections.
var hoarded []net.Conn

// hoard-connections ADDRESS COUNT SIZE opens connections to port 80, and sends on each the start of a request that never ends.
func hoardConnections(_ *process, args []string) any {
	online()
	start := fmt.Appendf(nil, "GET /%0*d", number(args[2]), 0)
	for range number(args[1]) {
		// The gateway resets the connections beyond its limit.
		if conn, err := net.Dial("tcp", args[0]+":80"); err == nil {
			_, _ = conn.Write(start)
			hoarded = append(hoarded, conn)
		}
	}
	return "done"
}
