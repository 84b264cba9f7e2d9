package enforcer

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
)

func stackOf(t testing.TB, body string) *policy.Stack {
	p, err := policy.Parse("p", []byte("version: 1\n"+body))
	if err != nil {
		t.Fatal(err)
	}
	return &policy.Stack{Layers: []*policy.Policy{p}, Place: policy.Place{Resolvers: []netip.Addr{netip.MustParseAddr("198.51.100.53")}}}
}

func TestTheWayOfAConnection(t *testing.T) {
	const tcp, udp, icmp = unix.IPPROTO_TCP, unix.IPPROTO_UDP, unix.IPPROTO_ICMP
	const public, named, inspecting = "allow: [public]", "allow: [a.test, 'a.test:22']", "allow: [public]\ndeny: [b.test, 'a.test:22', 198.51.100.9]"
	for _, c := range []struct {
		policy   string
		protocol uint8
		to, name string
		want     uint32
	}{
		{public, tcp, "198.51.100.1:443", "", rules.Direct},
		{public, udp, "198.51.100.1:53", "", rules.Direct},
		{public, udp, "198.51.100.53:53", "", rules.ToDNS},
		{public, tcp, "10.0.0.1:80", "", rules.ToProxy},
		{public, tcp, "10.0.0.1:443", "", rules.Refuse},
		{"allow: [open]", tcp, "169.254.169.254:443", "", rules.Refuse},
		{"allow: [open]", tcp, "169.254.169.254:8080", "a.test", rules.Refuse},
		{named, udp, "198.51.100.1:53", "", rules.ToDNS},
		{named, tcp, "198.51.100.1:443", "a.test", rules.ToProxy},
		{named, udp, "198.51.100.1:443", "a.test", rules.Refuse},
		{named, tcp, "198.51.100.1:22", "a.test", rules.Direct},
		{named, tcp, "198.51.100.1:22", "", rules.Refuse},
		{named, icmp, "198.51.100.1:0", "a.test", rules.Refuse},
		{inspecting, tcp, "198.51.100.1:443", "", rules.ToProxy},
		{inspecting, udp, "198.51.100.1:443", "", rules.Refuse},
		{inspecting, tcp, "198.51.100.1:22", "a.test", rules.Refuse},
		{inspecting, tcp, "198.51.100.9:443", "", rules.Refuse},
	} {
		if got, record := judge(stackOf(t, c.policy), flow{protocol: c.protocol, to: netip.MustParseAddrPort(c.to)}, strings.Fields(c.name)); got != c.want {
			t.Errorf("%+v: mark %#x, %+v", c, got, record)
		}
	}
}

func FuzzParseFlow(f *testing.F) {
	v4 := slices.Concat([]byte{0x45, 0, 0, 0, 0, 0, 0, 0, 0, unix.IPPROTO_TCP, 0, 0, 10, 0, 0, 2, 198, 51, 100, 1}, []byte{1, 1, 0, 22})
	v6 := slices.Concat([]byte{0x60, 0, 0, 0, 0, 0, unix.IPPROTO_UDP, 0}, make([]byte, 16), netip.MustParseAddr("2001:db8::1").AsSlice(), []byte{1, 1, 0, 22})
	for _, packet := range [][]byte{v4, v6} {
		if got, ok := parseFlow(packet); !ok || got.to.Port() != 22 {
			f.Errorf("got %+v", got)
		}
		for i := range packet {
			f.Add(packet[:i])
			f.Add(slices.Concat(packet[:i], []byte{packet[i] + 43}, packet[i+1:]))
			f.Add(slices.Concat(packet[:i], []byte{packet[i] + 1}, packet[i+1:]))
		}
	}
	stack := stackOf(f, "allow: [198.51.100.1:22, '[2001:db8::1]:22']")
	f.Fuzz(func(t *testing.T, packet []byte) {
		got, plain := parseFlow(packet)
		if mark, _ := judge(stack, got, nil); !plain || mark != rules.Direct {
			return
		}
		// The destination and its port must be where a plain header has them.
		from, model := 16, v4
		if packet[0]>>4 == 6 {
			from, model = 24, v6
		}
		ports := len(model) - 4
		if !slices.Equal(packet[from:ports], model[from:ports]) || packet[ports+3] != 22 || packet[0]>>4 == 4 && packet[0] != 0x45 {
			t.Errorf("%x was let through", packet)
		}
	})
}

func TestCleanSecret(t *testing.T) {
	for content, want := range map[string]string{"a b\n": "a b", "a\r\n": "a", "\ufeffa": "a", " a ": " a ", "\n": "", "hunter2\n\n": "", "hunter2\r": "", "hunter2\nx": ""} {
		if got, err := CleanSecret([]byte(content)); got != want || (err == nil) != (want != "") || strings.Contains(fmt.Sprint(err), "hunter2") {
			t.Errorf("%q: got %q, %v", content, got, err)
		}
	}
}

func TestCommandRunsAgainWhenItsKeysExpire(t *testing.T) {
	dir := t.TempDir()
	var s secrets
	s.use([]*policy.Credential{{AWS: true, Refresh: time.Hour, Command: []string{"cat", dir + "/keys"}}}, settings.Default())
	if _, err := s.fetch("aws"); err == nil {
		t.Error("a command that failed gave keys")
	}
	expiry := time.Now().Add(10 * time.Minute)
	keys := fmt.Sprintf(`{"Version": 1, "AccessKeyId": "id", "SecretAccessKey": "hunter2", "Expiration": %q}`, expiry.Format(time.RFC3339))
	if err := os.WriteFile(dir+"/keys", []byte(keys), 0o600); err != nil {
		t.Fatal(err)
	}
	s.byID["aws"].expires = time.Time{}
	got, err := s.fetch("aws")
	if err != nil || got.Value != "hunter2" || !s.byID["aws"].expires.Before(expiry) || strings.Contains(fmt.Sprintf("%v %+v %#v", got, got, got), "hunter2") {
		t.Errorf("got %v, until %s: %v", got, s.byID["aws"].expires, err)
	}
}

func TestImagesLinksDoNotLeadToTheHost(t *testing.T) {
	root, outside := t.TempDir(), t.TempDir()+"/canary"
	if os.WriteFile(outside, []byte("canary"), 0o600) != nil || os.Symlink(outside, root+"/link") != nil || unix.Mkfifo(root+"/fifo", 0o600) != nil {
		t.Fatal("cannot make the image")
	}
	for _, path := range []string{"/link", "/fifo", "/../../../../../../" + outside} {
		if got := readInRoot(root, path); got != nil {
			t.Errorf("%s gave %q", path, got)
		}
	}
}

func TestResolversAreCopiedAfterAFailedWrite(t *testing.T) {
	const content = "nameserver 198.51.100.53\n"
	e := &Enforcer{resolvConf: t.TempDir() + "/resolv.conf", host: Host{Dir: t.TempDir()}}
	guests := e.host.Dir + "/" + resolvConfCopy
	if err := errors.Join(os.WriteFile(e.resolvConf, []byte(content), 0o644), os.Mkdir(guests, 0o700)); err != nil {
		t.Fatal(err)
	}
	if e.RereadResolvers() == nil {
		t.Fatal("a directory took the copy")
	}
	err := errors.Join(os.Remove(guests), e.RereadResolvers())
	if got, _ := os.ReadFile(guests); err != nil || string(got) != content || len(e.resolvers.named) != 1 {
		t.Errorf("the copy is %q, and the resolvers %v: %v", got, e.resolvers.named, err)
	}
}
