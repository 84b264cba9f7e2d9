// Package config reads the settings of `agentvm serve` and `agentvm mcp`. docs/api.md describes each.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
)

// DefaultPath is the settings file, which need not exist.
const DefaultPath = "/etc/agentvm/api.toml"

// Settings is the whole file.
type Settings struct {
	Version int `toml:"version"`

	Listen         string            `toml:"listen"`
	TLSCert        string            `toml:"tls_cert"`
	TLSKey         string            `toml:"tls_key"`
	AllowPlainHTTP bool              `toml:"allow_plain_http"`
	Origins        []string          `toml:"origins"`
	TokenDir       string            `toml:"token_dir"`
	WidestPolicy   string            `toml:"widest_policy"`
	Policies       []string          `toml:"policies"`
	Images         map[string]string `toml:"images"`

	Templates map[string]Template `toml:"templates"`
	Defaults  Defaults            `toml:"defaults"`
	Limits    Limits              `toml:"limits"`
	Quota     Quota               `toml:"quota"`
	Tokens    map[string]Token    `toml:"tokens"`
	Rates     Rates               `toml:"rates"`
	Billing   Billing             `toml:"billing"`
	Node      Node                `toml:"node"`
}

// Template offers a template that was saved from one of the API's sandboxes. Its key in Settings is the saved name.
type Template struct {
	Memory settings.Size `toml:"memory"`
}

// Defaults fill in what a request leaves out.
type Defaults struct {
	Image        string            `toml:"image"`
	Template     string            `toml:"template"`
	Policy       string            `toml:"policy"`
	Memory       settings.Size     `toml:"memory"`
	ExpiresAfter settings.Duration `toml:"expires_after"`
	IdleSuspend  settings.Duration `toml:"idle_suspend"`
	Timeout      settings.Duration `toml:"timeout"`
}

// Limits bound one request, one sandbox, or the server.
type Limits struct {
	Body         settings.Size     `toml:"body"`
	File         settings.Size     `toml:"file"`
	Output       settings.Size     `toml:"output"`
	Memory       settings.Size     `toml:"memory"`
	Disk         settings.Size     `toml:"disk"`
	Timeout      settings.Duration `toml:"timeout"`
	ExpiresAfter settings.Duration `toml:"expires_after"`
	Lifetime     settings.Duration `toml:"lifetime"`
	Stall        settings.Duration `toml:"stall"`
	Connections  int               `toml:"connections"`
}

// Quota bounds what one token may use at a time.
type Quota struct {
	Sandboxes int           `toml:"sandboxes"`
	Memory    settings.Size `toml:"memory"`
	Requests  int           `toml:"requests"`
}

// Token overrides the common settings for one token. A field that is not set keeps the common value.
type Token struct {
	Sandboxes *int          `toml:"sandboxes"`
	Memory    settings.Size `toml:"memory"`
	Requests  *int          `toml:"requests"`
	Policies  *[]string     `toml:"policies"`
	Templates *[]string     `toml:"templates"`
}

// Billing configures the operator's webhook. Billing is off without a URL.
type Billing struct {
	URL        string            `toml:"url"`
	SecretFile string            `toml:"secret_file"`
	Interval   settings.Duration `toml:"interval"`
	Timeout    settings.Duration `toml:"timeout"`
}

// Node configures containerd and the sandboxes' network. An empty field gets the default of containerd.Config.
type Node struct {
	Containerd  string   `toml:"containerd"`
	Namespace   string   `toml:"namespace"`
	Snapshotter string   `toml:"snapshotter"`
	Subnet      string   `toml:"subnet"`
	CNIPath     string   `toml:"cni_path"`
	Resolvers   []string `toml:"resolvers"`
}

// Default returns the settings that apply without a file.
func Default() Settings {
	const minute, hour = settings.Duration(time.Minute), settings.Duration(time.Hour)
	return Settings{
		Version:      1,
		TokenDir:     "/etc/agentvm/tokens",
		WidestPolicy: policy.Public,
		Defaults:     Defaults{Policy: policy.None, Memory: 1 << 30, ExpiresAfter: 20 * minute, Timeout: 5 * minute},
		Limits: Limits{
			Body: 4 << 20, File: 512 << 20, Output: 1 << 20, Memory: 16 << 30,
			Timeout: hour, ExpiresAfter: 7 * 24 * hour, Stall: minute / 2, Connections: 4096,
		},
		Quota:   Quota{Sandboxes: 20, Memory: 32 << 30, Requests: 64},
		Rates:   Rates{Currency: "USD"},
		Billing: Billing{Interval: minute, Timeout: minute / 12},
		Node:    Node{Namespace: "default"},
	}
}

// Load reads the file at path, or at DefaultPath if path is empty.
func Load(path string) (Settings, error) {
	content, err := os.ReadFile(cmp.Or(path, DefaultPath))
	if path == "" && errors.Is(err, fs.ErrNotExist) {
		return Default(), nil
	}
	if err != nil {
		return Settings{}, fmt.Errorf("read the API's settings: %w", err)
	}
	return Parse(cmp.Or(path, DefaultPath), content)
}

// Parse reads settings from TOML. name is the file's name in error messages.
func Parse(name string, content []byte) (Settings, error) {
	s := Default()
	if err := settings.DecodeTOML(name, content, &s, func() error {
		s.fitDefaults()
		return s.check()
	}); err != nil {
		return Settings{}, err
	}
	return s, nil
}

// fitDefaults lowers the built-in defaults to the file's limits. If the file names no default, a sole image, or else a sole
// template, becomes the default.
func (s *Settings) fitDefaults() {
	builtIn := Default().Defaults
	lower(&s.Defaults.Memory, builtIn.Memory, s.Limits.Memory)
	lower(&s.Defaults.Timeout, builtIn.Timeout, s.Limits.Timeout)
	lower(&s.Defaults.ExpiresAfter, builtIn.ExpiresAfter, s.Limits.ExpiresAfter)
	switch {
	case s.Defaults.Image != "" || s.Defaults.Template != "":
	case len(s.Images) == 1:
		s.Defaults.Image = slices.Collect(maps.Keys(s.Images))[0]
	case len(s.Images) == 0 && len(s.Templates) == 1:
		s.Defaults.Template = slices.Collect(maps.Keys(s.Templates))[0]
	}
}

func lower[T ~int64](value *T, builtIn, limit T) {
	if *value == builtIn && limit > 0 {
		*value = min(builtIn, limit)
	}
}

// UseImage offers an image under its reference, and makes it the default.
func (s *Settings) UseImage(ref string) {
	if s.Images == nil {
		s.Images = map[string]string{}
	}
	s.Images[ref] = cmp.Or(s.Images[ref], ref)
	s.Defaults.Image, s.Defaults.Template = ref, ""
}

// Grant is the quota, policies and templates that one token may use.
type Grant struct {
	Quota
	Policies, Templates []string
}

// Grant merges a token's overrides with the common settings.
func (s *Settings) Grant(token string) Grant {
	own := s.Tokens[token]
	return Grant{
		Quota: Quota{
			Sandboxes: *cmp.Or(own.Sandboxes, &s.Quota.Sandboxes),
			Memory:    cmp.Or(own.Memory, s.Quota.Memory),
			Requests:  *cmp.Or(own.Requests, &s.Quota.Requests),
		},
		Policies:  *cmp.Or(own.Policies, &s.Policies),
		Templates: *cmp.Or(own.Templates, new(slices.Sorted(maps.Keys(s.Templates)))),
	}
}
