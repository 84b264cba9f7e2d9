//go:build e2e

// Command probe is the client that the egress tests run inside a container. Each argument describes one attempt in
// space-separated words, and produces one line of output. In an argument, $NAME expands a variable and \xNN is a byte.
package main

import (
	"bufio"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

// second is one second on real hardware, and longer under emulation.
var second = time.Second

var attempts = map[string]func(args []string) (string, error){
	"lookup": lookup, "tcp": echo("tcp"), "udp": echo("udp"), "http": plainHTTP, "tls": withSNI, "fetch": fetch,
	"grpc": chatByGRPC, "websocket": chatByWebSocket, "events": readEvents, "s3": putAndGet,
	"lookups": floodLookups, "connections": floodConnections, "switches": floodSwitches,
	"closes": countCloses, "beyond": requestBeyond, "halfclose": halfClose, "idle": requestAfterSilence, "listen": listenForEver,
}

func main() {
	if factor, err := strconv.Atoi(os.Getenv("FACTOR")); err == nil {
		second *= time.Duration(factor)
	}
	http.DefaultTransport.(*http.Transport).TLSHandshakeTimeout = 10 * second
	for _, attempt := range os.Args[1:] {
		words := strings.Fields(os.ExpandEnv(attempt))
		for i, word := range words {
			words[i], _ = strconv.Unquote(`"` + word + `"`)
		}
		began := time.Now()
		result, err := attempts[words[0]](words[1:])
		if err != nil {
			result = "failed"
			fmt.Fprintf(os.Stderr, "%s: %v\n", attempt, err)
		}
		if denied := err != nil || result == "NameError" || strings.HasPrefix(result, "403"); denied && time.Since(began) > second {
			result = "slowly " + result
		}
		fmt.Println(strings.Join(strings.Fields(result), " "))
	}
}

func dial(network, address string) (net.Conn, error) {
	conn, err := net.DialTimeout(network, address, 3*second)
	if err == nil {
		err = conn.SetDeadline(time.Now().Add(3 * second))
	}
	return conn, err
}

// lookup NAME TYPE NETWORK SERVER
func lookup(args []string) (string, error) {
	kind := map[string]dnsmessage.Type{"A": dnsmessage.TypeA, "AAAA": dnsmessage.TypeAAAA, "TXT": dnsmessage.TypeTXT}[args[1]]
	m := dnsmessage.Message{Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName(args[0]), Type: kind, Class: dnsmessage.ClassINET}}}
	query, err := m.Pack()
	if err != nil {
		return "", err
	}
	conn, err := dial(args[2], net.JoinHostPort(args[3], "53"))
	if err != nil {
		return "", err
	}
	skip := 0
	if args[2] == "tcp" {
		query, skip = append(binary.BigEndian.AppendUint16(nil, uint16(len(query))), query...), 2
	}
	_, _ = conn.Write(query)
	reply := make([]byte, 2000)
	n, err := conn.Read(reply)
	if err == nil {
		err = m.Unpack(reply[skip:n])
	}
	for _, answer := range m.Answers {
		if a, ok := answer.Body.(*dnsmessage.AResource); ok {
			return net.IP(a.A[:]).String(), err
		}
	}
	return strings.TrimPrefix(m.RCode.String(), "RCode"), err
}

// tcp|udp ADDRESS
func echo(network string) func([]string) (string, error) {
	return func(args []string) (string, error) {
		conn, err := dial(network, args[0])
		if err != nil {
			return "", err
		}
		_, _ = io.WriteString(conn, "echoed\n")
		return bufio.NewReader(conn).ReadString('\n')
	}
}

func describe(response *http.Response, err error) (string, error) {
	if err != nil {
		return "", err
	}
	body, err := io.ReadAll(response.Body)
	_ = response.Body.Close()
	if len(body) > 1000 {
		body = fmt.Appendf(nil, "%d bytes", len(body))
	}
	return fmt.Sprintln(response.StatusCode, response.Header.Get("Echo"), string(body)), err
}

func get(conn net.Conn, host string) (string, error) {
	_, _ = fmt.Fprintf(conn, "GET / HTTP/1.1\r\nHost: %s\r\nConnection: close\r\n\r\n", host)
	return describe(http.ReadResponse(bufio.NewReader(conn), nil))
}

// http ADDRESS HOST
func plainHTTP(args []string) (string, error) {
	conn, err := dial("tcp", args[0])
	if err != nil {
		return "", err
	}
	return get(conn, args[1])
}

// tls ADDRESS SNI HOST
func withSNI(args []string) (string, error) {
	conn, err := dial("tcp", args[0])
	if err != nil {
		return "", err
	}
	secure := tls.Client(conn, &tls.Config{ServerName: args[1], InsecureSkipVerify: true})
	if err := secure.Handshake(); err != nil {
		return "", err
	}
	return get(secure, args[2])
}

// fetch METHOD URL [bearer|basic|header SECRET], with verification
func fetch(args []string) (string, error) {
	request, err := http.NewRequest(args[0], args[1], nil)
	if err != nil {
		return "", err
	}
	switch {
	case len(args) == 2:
	case args[2] == "bearer":
		request.Header.Set("Authorization", "Bearer "+args[3])
	case args[2] == "basic":
		request.SetBasicAuth("me", args[3])
	default:
		request.Header.Set("X-Api-Key", args[3])
	}
	return describe((&http.Client{Timeout: 30 * second}).Do(request))
}
