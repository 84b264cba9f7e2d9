package policy

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/settings"
)

var place = Place{
	Node: []netip.Addr{netip.MustParseAddr("10.4.0.1"), netip.MustParseAddr("203.0.113.1")},
	Near: prefixes("10.4.0.0/24", "10.96.0.0/12"), Resolvers: []netip.Addr{netip.MustParseAddr("192.168.0.1")},
}

func stackOf(t *testing.T, bodies ...string) *Stack {
	t.Helper()
	s := &Stack{Place: place}
	for _, body := range bodies {
		p, err := Parse("p", []byte("version: 1\n"+body))
		if IsBuiltIn(body) {
			p, err = builtIn(body), nil
		}
		if err != nil {
			t.Fatal(err)
		}
		s.Layers = append(s.Layers, p)
	}
	return s
}

// target reads "NAME ADDRESS PORT", with a dash for what is unknown.
func target(text string) (t Target) {
	var addr string
	_, _ = fmt.Sscan(text, &t.Name, &addr, &t.Port)
	t.Name = strings.TrimPrefix(t.Name, "-")
	t.Addr, _ = netip.ParseAddr(addr)
	return t
}

func TestDecisions(t *testing.T) {
	for _, c := range []struct{ policy, allowed, denied string }{
		{None, "", "a.test - 443, - 198.51.100.1 443"},
		{Public,
			"a.test - 22, - 198.51.100.1 0, - 2001:db8::1 1, - 10.4.0.7 80, - 10.96.0.1 443, - 192.168.0.1 53",
			"- 10.4.0.1 22, a.test 203.0.113.1 443, - 192.168.0.1 80, - 100.64.0.1 1, - fd00::1 1, - ::ffff:10.0.0.1 1, - 64:ff9b::a00:1 1, - 2002:a00:1:: 1"},
		{Open, "- 10.4.0.1 22, - fd00::1 1", ""},
		{`allow: ["*.ok.test:443"]`, "a.ok.test - 443, a.b.ok.test 198.51.100.1 443", "ok.test - 443, notok.test - 443, ok.test.no.test - 443, a.ok.test - 9999, a.ok.test 10.0.0.1 443"},
		{"allow: [a.test, 10.0.0.0/8:80]\ndeny: [10.1.0.0/16]", "a.test - 80, a.test - 443, a.test 10.0.0.1 80, - 10.0.0.1 80", "a.test - 22, a.test 10.0.0.1 443, a.test 10.1.0.1 80, - 10.0.0.1 0"},
		{"allow: [public]\ndeny: [a.test, 'b.test:22', 198.51.100.1]", "b.test - 23", "a.test - 22, b.test - 22, - 64:ff9b::198.51.100.1 1, c.test ::ffff:198.51.100.1 1"},
		{"credentials: [{env: A, file: /a, hosts: [a.test]}]", "a.test - 443", "a.test - 80"},
	} {
		for list, want := range map[string]bool{c.allowed: true, c.denied: false} {
			for text := range strings.SplitSeq(list, ", ") {
				if d := stackOf(t, c.policy).Decide(target(text)); text != "" && (d.Allow != want || d.Rule == "") {
					t.Errorf("%q, %s: %+v", c.policy, text, d)
				}
			}
		}
	}
}

func TestNoPolicyOpensAMetadataAddress(t *testing.T) {
	for _, body := range []string{Open, `allow: [0.0.0.0/0, "::/0", "*", 169.254.0.0/16]`} {
		for addr := range strings.FieldsSeq("169.254.169.254 169.254.170.2 ::ffff:169.254.169.254 64:ff9b::169.254.169.254 fd00:ec2::254 fd20:ce::254 " +
			"100.100.100.200 168.63.129.16 192.0.0.192 fe80::1 fe80::1%eth0 127.0.0.11 ::1 0.0.0.0 224.0.0.1 255.255.255.255") {
			if d := stackOf(t, body).Decide(target("a.test " + addr + " 80")); d.Allow || !d.Final {
				t.Errorf("%s under %s: %+v", addr, body, d)
			}
		}
	}
}

func TestLookups(t *testing.T) {
	s := stackOf(t, "allow: ['*.ok.test:22', 10.0.0.0/8]\ndeny: [a.ok.test, 'b.ok.test:22']")
	for name, want := range map[string]bool{"c.ok.test": true, "b.ok.test": true, "a.ok.test": false, "ok.test": false, "1.0.0.10.in-addr.arpa": false} {
		if d := s.Lookup(name); d.Allow != want {
			t.Errorf("%s: %+v", name, d)
		}
	}
}

func TestNarrowingNeverWidens(t *testing.T) {
	random := rand.New(rand.NewPCG(4, 2))
	pick := func(choices string) string { all := strings.Fields(choices); return all[random.IntN(len(all))] }
	list := func(scopes string) (rules []string) {
		for range random.IntN(4) {
			rule := pick("a.test b.a.test *.a.test *.test * 10.0.0.0/8 10.4.0.1 0.0.0.0/0 198.51.100.0/24 "+scopes) + pick("- - :443 :22 :1-100 :*")
			if rule = strings.TrimSuffix(rule, "-"); !strings.Contains(rule, "n:") && !strings.Contains(rule, "c:") {
				rules = append(rules, rule)
			}
		}
		return rules
	}
	body := func() string {
		allow, _ := json.Marshal(list("public open public open"))
		deny := []byte("[]")
		if random.IntN(2) == 0 {
			deny, _ = json.Marshal(list(""))
		}
		return fmt.Sprintf("allow: %s\ndeny: %s", allow, deny)
	}
	stillAllowed := 0
	for range 2000 {
		wide := stackOf(t, body())
		extra, err := Narrowing("n", strings.Join(list("public open"), ","))
		if err != nil {
			t.Fatal(err)
		}
		// The gateway decides by a copy that has come through JSON.
		encoded, _ := json.Marshal(Stack{Layers: []*Policy{wide.Layers[0], []*Policy{extra, stackOf(t, body()).Layers[0]}[random.IntN(2)]}, Place: place})
		var narrow Stack
		if err := json.Unmarshal(encoded, &narrow); err != nil {
			t.Fatal(err)
		}
		for range 20 {
			to := target(pick("- a.test b.a.test c.test") + " " + pick("- 10.4.0.1 10.4.0.9 10.9.9.9 198.51.100.1 2001:db8::1") + " " + pick("0 22 80 443"))
			byNames, _ := narrow.DecideAny(to.Addr, to.Port, []string{to.Name})
			wideByNames, _ := wide.DecideAny(to.Addr, to.Port, []string{to.Name})
			if narrow.Decide(to).Allow && !wide.Decide(to).Allow || narrow.Lookup(to.Name).Allow && !wide.Lookup(to.Name).Allow || byNames.Allow && !wideByNames.Allow {
				t.Fatalf("%+v is allowed only with the second layer: %s", to, encoded)
			}
			if narrow.Decide(to).Allow {
				stillAllowed++
			}
		}
	}
	if stillAllowed < 1000 {
		t.Errorf("only %d cases were allowed, which proves little", stillAllowed)
	}
}

func TestResolve(t *testing.T) {
	node := settings.Default()
	node.PolicyDir, node.Ceiling, node.NamespaceCeilings, node.OpenNamespaces = t.TempDir(), "top", map[string]string{"dev": "low"}, []string{"ops"}
	for name, body := range map[string]string{"top": "", "low": "", "net": "", "team": "namespaces: [dev]"} {
		if err := os.WriteFile(node.PolicyDir+"/"+name+".yaml", []byte("version: 1\n"+body), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for want, r := range map[string]Request{
		"top public":                      {},
		"top net open io.agentvm.allow":   {Networks: []string{"net", ""}, Choices: []Choice{{Policy: Open, Allow: new("")}}},
		"low team":                        {Choices: []Choice{{Policy: "team"}, {Policy: "team", Namespace: "dev"}}},
		"top open":                        {Choices: []Choice{{Policy: Open, Namespace: "ops"}}},
		"low net":                         {Choices: []Choice{{Policy: "team", Namespace: "dev"}}, Override: "net"},
		`"ops" may not select the policy`: {Choices: []Choice{{Policy: "team"}, {Namespace: "ops"}}},
		"open_namespaces":                 {Choices: []Choice{{Policy: Open, Namespace: "dev"}}},
		`the nearest is "team"`:           {Networks: []string{"teem"}},
	} {
		layers, _, err := NewLibrary(node).Resolve(r)
		var names []string
		for _, p := range layers {
			names = append(names, p.Name)
		}
		if got := strings.Join(names, " "); got != want && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("got %q, %v; want %q", got, err, want)
		}
	}
}
