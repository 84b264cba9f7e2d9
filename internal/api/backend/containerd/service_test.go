package containerd

import (
	"bytes"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/toolbox"
	"github.com/agentvm/agentvm/internal/policy"
)

func TestLabelsKeepAllButTheValuesOfSecrets(t *testing.T) {
	now := time.Now().UTC()
	want := box{phase: ready, user: "app", origin: "first", Sandbox: backend.Sandbox{ID: "id", Created: now, LastActive: now, Parent: "parent", Spec: backend.Spec{
		Owner: "alice", Name: strings.Repeat("<", backend.MaxName), Image: "image", Template: "template", Memory: 1, Disk: 2, ExpiresAfter: 3, IdleSuspend: 4, MaxLifetime: 5,
		Network: backend.Network{Disabled: true, Widest: "wide", Policy: "named", AllowedDomains: []string{"b.test", "a.test"}, Secrets: []backend.Secret{secret("a.test", "KEY", "real")}},
	}}}
	labels := want.labels()
	for key, value := range labels {
		if len(key)+len(value) > 4096 || strings.Contains(value, "real") {
			t.Errorf("the label %s is %s", key, value)
		}
	}
	want.Network.Secrets[0].Value = ""
	if got, err := readLabels("id", now, labels); err != nil || !reflect.DeepEqual(*got, want) {
		t.Errorf("got %+v, %v, want %+v", got, err, want)
	}
	labels[versionLabel] = "2"
	if _, err := readLabels("id", now, labels); err == nil {
		t.Error("a later version was read")
	}
}

func offline(t *testing.T, policies map[string]string) *service {
	dir := t.TempDir()
	err := os.WriteFile(dir+"/config.toml", []byte("policy_dir = '"+dir+"'"), 0o600)
	for name, text := range policies {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name+".yaml"), []byte("version: 1\n"+text), 0o600))
	}
	s, configErr := configure(Config{NodeSettings: dir + "/config.toml"})
	if err := errors.Join(err, configErr); err != nil {
		t.Fatal(err)
	}
	return s
}

func TestNetworkIsChecked(t *testing.T) {
	s := offline(t, map[string]string{"wide": "allow: [a.test, '*.b.test', 'plain.test:80']\ndeny: [no.b.test]", "named": "allow: [a.test, c.test]"})
	domains := func(names ...string) backend.Network { return backend.Network{Widest: "wide", AllowedDomains: names} }
	secrets := func(all ...backend.Secret) backend.Network { return backend.Network{Widest: "wide", Secrets: all} }
	for want, networks := range map[error][]backend.Network{
		nil: {
			{}, {Disabled: true}, {AllowedDomains: []string{"*.example"}}, domains("A.test.", "*.b.test", "*.x.b.test", "plain.test"),
			secrets(secret("a.test", "K", "real"), secret("*.b.test", "K", "real")),
		},
		backend.ErrForbidden: {
			domains("c.test"), domains("*.test"), domains("*.a.test"), domains("no.b.test"), secrets(secret("plain.test", "K", "real")),
			{Widest: "wide", Policy: "named", AllowedDomains: []string{"c.test"}}, {Widest: "wide", Policy: "named", AllowedDomains: []string{"x.b.test"}},
		},
		backend.ErrInvalid: {
			domains(""), domains("*"), domains("open"), domains("a.test,open"), domains("a.test:22"), domains("https://a.test"), domains("10.0.0.1"), domains("10.0.0.0/8"),
			secrets(secret("a.test", "../K", "real")), secrets(secret("a.test", "K", "")), secrets(secret("a.test", "K", "real\nX: y")),
			secrets(secret("a.test", "K", "real"), secret("x.b.test", "K", "other")), {Disabled: true, AllowedDomains: []string{"a.test"}},
			{AllowedDomains: []string{"a.test"}, Secrets: []backend.Secret{secret("b.test", "K", "real")}},
		},
	} {
		for _, n := range networks {
			if _, err := s.checkNetwork(n); !errors.Is(err, want) || err != nil && strings.Contains(err.Error(), "real") {
				t.Errorf("%+v: the error is %v, want %v", n, err, want)
			}
		}
	}
}

func TestOwnPolicyDeniesNeighboursAndTheNode(t *testing.T) {
	b := &box{Sandbox: backend.Sandbox{ID: "id", Spec: backend.Spec{Network: backend.Network{Secrets: []backend.Secret{secret("*.a.test", "true", "real"), secret("b.test", "true", "real")}}}}}
	content, err := offline(t, nil).sandboxPolicy(b, []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1"), netip.IPv6Loopback()})
	own, parseErr := policy.Parse("own", content)
	if err := errors.Join(err, parseErr); err != nil {
		t.Fatal(err)
	}
	stack := policy.Stack{Layers: []*policy.Policy{own}}
	for addr, want := range map[string]bool{"10.87.3.4": false, "192.0.2.1": false, "2001:db8::1": false, "192.0.2.2": true, "10.1.1.1": true} {
		if d := stack.Decide(policy.Target{Addr: netip.MustParseAddr(addr), Port: 8000}); d.Allow != want {
			t.Errorf("%s: %+v", addr, d)
		}
	}
	if c := own.Credentials; len(c) != 1 || !c[0].IsFor("x.a.test", 443) || !c[0].IsFor("b.test", 443) || c[0].IsFor("c.test", 443) {
		t.Errorf("the credentials are wrong in\n%s", content)
	}
}

func TestRepliesAreNotBelieved(t *testing.T) {
	frame := func(kind byte, content string) string {
		var b bytes.Buffer
		_ = toolbox.WriteFrame(&b, kind, []byte(content))
		return b.String()
	}
	for _, sent := range []string{
		"", "sh: not found", "M\xff\xff\xff\xff", frame('M', "{}")[:6], frame('M', "[]"), frame('D', "unasked"),
		frame('M', `{"Files":[`+strings.Repeat("{},", maxElements+1)+"{}]}"), frame('M', `{"Failure":{"Kind":"x","Message":"\u001b[2J"}}`),
	} {
		if _, err := readReply(strings.NewReader(sent), 1<<20, nil); err == nil || strings.Contains(err.Error(), "\x1b") {
			t.Errorf("%.40q: the error is %v", sent, err)
		}
	}

	got, err := codeResult(toolbox.Reply{
		Outcome: toolbox.Failed, Stdout: []byte("abcdé"), Exception: &toolbox.Exception{Traceback: []string{"123", "456", "789"}},
		Images: [][]byte{[]byte("<html>")}, Files: []toolbox.File{{Path: []byte("../../etc/passwd")}, {Path: []byte("a"), Size: -1}},
	}, 5)
	want := backend.CodeResult{Outcome: backend.Failed, Stdout: "abcd", Error: &backend.CodeError{Traceback: []string{"123", "45"}}, Truncated: true}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v, want %+v", got, err, want)
	}
	for _, outcome := range []string{"", toolbox.Running, toolbox.Failed} {
		if _, err := codeResult(toolbox.Reply{Outcome: outcome}, 5); !errors.Is(err, backend.ErrSandbox) {
			t.Errorf("the outcome %q without an exception: the error is %v", outcome, err)
		}
	}
}

func secret(domain, name, value string) backend.Secret {
	return backend.Secret{Domain: domain, Name: name, Value: value}
}
