package policy

import (
	"fmt"
	"strings"
	"testing"
	"unicode/utf16"
)

func TestRulesAsPeopleTypeThem(t *testing.T) {
	for typed, want := range map[string]string{
		" Packages.EXAMPLE. ": "packages.example", "*.CDN.example:8000-8100": "*.cdn.example:8000-8100", "*": "*", "host:*": "host:*",
		"https://Host.example/": "host.example:443", "HTTP://host.example": "host.example:80", "https://*.a.example:8443": "*.a.example:8443",
		"host.example/": "host.example", "host.example.:22": "host.example:22", "_srv.a-b.example": "_srv.a-b.example",
		"Bücher.example": "xn--bcher-kva.example", "*.例え。テスト:443": "*.xn--r8jz45g.xn--zckzah:443", "https://bücher.example/": "xn--bcher-kva.example:443",
		"10.20.0.0/16:5432": "10.20.0.0/16:5432", "10.0.0.1/32": "10.0.0.1", "https://10.0.0.1/": "10.0.0.1:443", "::ffff:10.0.0.1": "10.0.0.1",
		"2001:DB8::1": "2001:db8::1", "[2001:db8::1]:22": "[2001:db8::1]:22", "2001:db8::/32": "2001:db8::/32",
		"2001:db8::/32:443": "[2001:db8::/32]:443", "[2001:db8::]/32:443": "[2001:db8::/32]:443", "Public": "public",
	} {
		r, err := ParseRule(typed)
		again, _ := ParseRule(r.String())
		if err != nil || r.String() != want || again != r {
			t.Errorf("%q: got %s, then %s, %v; want %s", typed, r, again, err, want)
		}
	}
}

const sample = `version: 1
allow:
  - packages.example
  - "*.cdn.example"
  - 10.20.0.0/16:5432
deny: [upload.cdn.example]
rewrite: {Packages.example.: mirror.corp.example}
credentials:
  - env: TOKEN
    file: /etc/agentvm/secrets/github
    hosts: [api.github.com]
    methods: [get, POST]
  - aws: {file: /etc/agentvm/secrets/aws, profile: default}
    hosts: ["*.amazonaws.com"]
    services: S3
protect: [git, /workspace//.mcp.json]
capture: no
limits: {bandwidth: 100Mbit, new_connections: 200/s}
namespaces: [agents]
`

func TestFilesAsEditorsSaveThem(t *testing.T) {
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(sample)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for name, content := range map[string]string{
		"plain": sample, "CRLF": strings.ReplaceAll(sample, "\n", "\r\n"), "a BOM": "\ufeff" + sample, "UTF-16": string(wide), "markers": "--- # note\n" + sample + "---\n",
	} {
		p, err := Parse("p", []byte(content))
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		got := fmt.Sprint(p.Rewrite, p.Credentials[0].Methods, p.Credentials[1].Services, p.Protect, p.Limits, p.Capture)
		if want := "map[packages.example:mirror.corp.example] [GET POST] [s3] [git /workspace/.mcp.json] {12500000 200} false"; got != want {
			t.Errorf("%s: got %s", name, got)
		}
	}
}

func TestMistakesAreRefusedWithTheirLine(t *testing.T) {
	const credential = "credentials:\n- env: A\n  file: /a\n"
	for body, want := range map[string]string{
		"alow: []":                              `line 2: unknown key "alow"; the nearest is "allow"`,
		"allow:\n- a.test\n- 10.0.0.0/33":       `line 4: "10.0.0.0/33": it is not a valid address or CIDR`,
		"allow: [10.0.0.256]":                   "line 2: \"10.0.0.256\": it is not a valid address",
		"allow: [10.0.0.1/8]":                   "write 10.0.0.0/8 for the network",
		"allow:\n- https://a.test/simple":       "line 3: \"https://a.test/simple\": a destination cannot have a path",
		"allow: [a.test/simple]":                "cannot have a path",
		"allow: [a.test:443/simple]":            "cannot have a path",
		"allow: [a.test:0]":                     "the port must be",
		"allow: [a*.test]":                      "the whole first label",
		"allow: [.a.test]":                      "write *.a.test",
		"allow: [a.test b.test]":                "not a valid host name",
		"allow: [169.254.169.254]":              "can never be allowed",
		"allow:\n- *.a.test":                    `line 3: YAML needs quotes around this: "*.a.test"`,
		"allow:\n- [2001:db8::1]:443":           "line 3: YAML needs quotes",
		"allow:\n\t- a.test":                    "line 3: it is indented with a tab",
		"allow:\u00a0[]\ndeny: []":              "line 2: it has a no-break space",
		"allow:\n- a.test: 443":                 "line 3: want a single value",
		"deny: [a.test]\ndeny: [b.test]":        `line 3: "deny" appears twice`,
		"---\nallow: [a.test]":                  "a second begins here",
		"limits: {bandwidth: 10mb}":             "not a bandwidth",
		"limits: {band_width: 1Mbit}":           `the nearest is "bandwidth"`,
		"protect: [.env]":                       "not an absolute path",
		"rewrite: {a.test: 'b.test:80'}":        "without a port",
		credential:                              "line 3: a credential needs hosts",
		credential + "  hosts: [a.test:80]":     "line 5: \"a.test:80\": a credential goes to one port, and only over TLS",
		credential + "  hosts: ['*']":           "goes to a host name",
		credential + "  hosts: a\n  paths: []":  "line 6: paths is empty",
		credential + "  hosts: a\n  command: x": "a list of words",
		"# " + strings.Repeat("x", MaxSize):     "over the limit of 1 MiB",
	} {
		if _, err := Parse("p", []byte("version: 1\n"+body)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60q: got %v, want %q", body, err, want)
		}
	}
	for content, want := range map[string]string{"": "it is empty", "allow: []": "`version: 1` is missing", "version: 2": "line 1"} {
		if _, err := Parse("p", []byte(content)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", content, err, want)
		}
	}
}

func FuzzCleanName(f *testing.F) {
	for _, seed := range []string{"A.OK.TEST.", "a\x00.test", "a%00.test", "a#.test", "a..test", "\u212a.test", strings.Repeat("a.", 200)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		name, ok := CleanName(text)
		if ok && (len(name) > 253 || strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789-_.") != "" || len(text)-len(name) > 1 || strings.Contains("."+name+".", "..")) {
			t.Errorf("%q passed as %q", text, name)
		}
	})
}
