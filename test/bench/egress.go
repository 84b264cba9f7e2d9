//go:build e2e

package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/agentvm/agentvm/cni-plugin/enforcer"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/test/e2e/world"
)

const egress topic = "Egress, with no VM in the path"

const streamSize = 256 << 20

// timeGateway downloads over TLS from two addresses of one server. The first is allowed by address, and passes
// unproxied. The second is allowed by name, and goes through the gateway. A veth pair stands in for the VM.
func timeGateway() (err error) {
	internet, err := world.Start()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, internet.Close()) }()
	guest, err := network.New()
	if err != nil {
		return err
	}
	stop, err := enforceEgress(guest)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, stop(), guest.Close()) }()

	var times [2]samples
	for round := range *rounds + 1 {
		for i, address := range []string{world.Bad, world.Good} {
			took, err := download(guest, address)
			if err != nil {
				return err
			}
			if round > 0 {
				times[i] = append(times[i], took)
			}
		}
	}
	rate := func(i int) float64 { return streamSize / 1e6 / times[i].median().Seconds() }
	egress.add(row{Name: fmt.Sprintf("A TLS download of %d MiB, direct", streamSize>>20), Unit: "MB/s", Value: rate(0)})
	egress.add(row{Name: "Through the gateway ÷ direct", Value: rate(1) / rate(0)})
	return nil
}

// enforceEgress puts the real rules, enforcer and gateway between the guest namespace and the mock internet.
func enforceEgress(guest *network.Namespace) (stop func() error, err error) {
	node := settings.Default()
	dir, err := os.MkdirTemp("", "bench")
	if err != nil {
		return nil, err
	}
	node.PolicyDir, node.StateDir = dir, dir
	container, err := network.New()
	if err != nil {
		return nil, err
	}
	if err := errors.Join(
		os.WriteFile(dir+"/bench.yaml", []byte("{version: 1, allow: [bench.test, "+world.Bad+"]}"), 0o600),
		os.WriteFile(dir+"/resolv.conf", []byte("nameserver "+world.Resolver), 0o600),
		container.CreateTap(0),
	); err != nil {
		return nil, err
	}
	if _, err := output("sh", "-ec", `
		printf '%s\n' "link add bench type veth peer name eth0 address $3 netns $0" 'address add 192.0.2.1/24 dev bench' 'link set bench up' | ip -batch -
		printf '%s\n' 'address add 192.0.2.2/24 dev eth0' 'link set eth0 up' 'route add default via 192.0.2.1' "link del $2" \
			"link add $2 type veth peer name eth0 address $3 netns $1" | nsenter --net=$0 ip -batch -
		printf '%s\n' 'address add 192.0.2.2/24 dev eth0' 'link set eth0 arp off up' 'route add default dev eth0' | nsenter --net=$1 ip -batch -`,
		container.Path(), guest.Path(), network.TapName, "02:00:00:00:00:01"); err != nil {
		return nil, err
	}
	w, err := enforcer.New(node, audit.Identity{Sandbox: "bench", Namespace: "bench"}, policy.Choice{Policy: "bench"})
	if err != nil {
		return nil, err
	}
	ctx := context.Background()
	if _, err := w.Prepare(enforcer.Host{
		Network: container, Dir: dir + "/egress", Gateway: settings.LibFile("agentvm-gateway"), UID: 65534,
		Launch:  func(cmd *exec.Cmd) error { return container.Do(cmd.Start) },
		Protect: func(_, _ []string) error { return nil }, Changed: func(string) {}, Fail: func(err error) { fmt.Fprintln(os.Stderr, err) },
	}, dir+"/resolv.conf"); err != nil {
		return nil, err
	}
	_, err = container.Connect(w.Guard)
	return func() error { return errors.Join(w.Close(ctx), container.Close(), os.RemoveAll(dir)) }, err
}

func download(guest *network.Namespace, address string) (took time.Duration, err error) {
	var conn net.Conn
	began := time.Now()
	if err := guest.Do(func() error {
		conn, err = net.DialTimeout("tcp", address+":443", 10*time.Second)
		return err
	}); err != nil {
		return 0, err
	}
	defer conn.Close() //nolint:errcheck // The download is over.
	secure := tls.Client(conn, &tls.Config{ServerName: "bench.test", InsecureSkipVerify: true})
	if _, err := fmt.Fprintf(secure, "GET /bytes/%d HTTP/1.1\r\nHost: bench.test\r\n\r\n", streamSize); err != nil {
		return 0, err
	}
	_, err = io.CopyN(io.Discard, secure, streamSize)
	return time.Since(began), err
}

// timeDecisions times policy decisions for the same mix of allowed and denied targets, under 10 rules and under 10,000.
func timeDecisions() error {
	random := rand.New(rand.NewPCG(1, 1))
	address := func() netip.Addr {
		return netip.AddrFrom4([4]byte{byte(11 + random.IntN(80)), byte(random.Uint32()), byte(random.Uint32()), 1})
	}
	var rules []string
	var targets []policy.Target
	for i := range 10_000 {
		name, addr := fmt.Sprintf("host%d.zone%d.example", i, i%97), address()
		prefix, _ := addr.Prefix(20 + i%13)
		rules = append(rules, fmt.Sprintf("%q", []string{name, "*." + name, prefix.String() + ":443"}[i%3]))
		if i < 10 || i%10 == 0 {
			targets = append(targets, policy.Target{Name: []string{name, "a.b." + name, ""}[i%3], Addr: addr, Port: 443}, policy.Target{Name: "other." + name[4:], Addr: address(), Port: 443})
		}
	}
	var stacks [2]policy.Stack
	for i, count := range []int{10, len(rules)} {
		p, err := policy.Parse("bench", []byte("{version: 1, allow: ["+strings.Join(rules[:count], ",")+"]}"))
		if err != nil {
			return err
		}
		stacks[i].Layers = []*policy.Policy{p}
	}
	const passes = 20
	var times [2]samples
	var allowed [2]int
	for range *rounds {
		for i := range stacks {
			began := time.Now()
			for n := range passes * len(targets) {
				if stacks[i].Decide(targets[n%len(targets)]).Allow {
					allowed[i]++
				}
			}
			times[i] = append(times[i], time.Since(began)/time.Duration(passes*len(targets)))
		}
	}
	if allowed[0] == 0 || allowed[1] <= allowed[0] {
		return fmt.Errorf("the policies allowed %d and %d targets", allowed[0], allowed[1])
	}
	egress.add(row{Name: "A decision among 10 rules", Unit: "ns", Value: float64(times[0].median())})
	egress.add(row{Name: "Among 10,000 ÷ among 10", Value: times[1].over(times[0])})
	return nil
}
