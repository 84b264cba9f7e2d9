package draft

import (
	"context"
	_ "embed"
	"fmt"
	"maps"
	"net/url"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"text/template"
	"time"

	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/sys/suggest"
)

//go:embed agent.yaml
var agentTemplate string

// ready is the policies that come with agentvm. They name no package registry: each tool is asked which registry it uses.
var ready = map[string]struct {
	title string
	tools []string
}{
	"python": {"A coding agent for Python", []string{"pip"}},
	"node":   {"A coding agent for Node", []string{"npm"}},
	"github": {"A coding agent for any GitHub repository", []string{"pip", "npm", "go"}},
}

// registryURLs return the URLs that a tool would fetch packages from.
var registryURLs = map[string]func(context.Context) []string{"pip": askPip, "npm": askNpm, "go": askGo}

// Names lists the ready policies.
func Names() []string { return slices.Sorted(maps.Keys(ready)) }

type registry struct{ Destination, Tool string }

// Ready returns the text of a ready-made policy, and a warning for each registry that could not be found.
func Ready(ctx context.Context, name, secretDir string) (text string, warnings []string, err error) {
	kind, ok := ready[name]
	if !ok {
		return "", nil, fmt.Errorf("there is no ready policy %q; the nearest of %s is %q", name, strings.Join(Names(), ", "), suggest.Nearest(name, Names()))
	}
	var registries []registry
	for _, tool := range kind.tools {
		found := false
		for _, address := range registryURLs[tool](ctx) {
			destination, ok := destinationOf(address)
			found = found || ok
			if ok && !slices.ContainsFunc(registries, func(r registry) bool { return r.Destination == destination }) {
				registries = append(registries, registry{destination, tool})
			}
		}
		if !found {
			warnings = append(warnings, tool+" is not on PATH, or named no registry that a sandbox can reach: add that to the allow list by hand")
		}
	}
	var out strings.Builder
	err = template.Must(template.New(name).Funcs(template.FuncMap{
		"secret": func(file string) string { return strconv.Quote(filepath.Join(secretDir, file)) },
	}).Parse(agentTemplate)).Execute(&out, map[string]any{"Name": name, "Title": kind.title, "Registries": registries, "Writes": name == "github"})
	return out.String(), warnings, err
}

// destinationOf keeps only the host and port, since a registry's URL may hold a password.
func destinationOf(address string) (string, bool) {
	u, err := url.Parse(strings.Trim(address, `'"`))
	if err != nil || u.Scheme != "http" && u.Scheme != "https" {
		return "", false
	}
	rule, err := policy.ParseRule(u.Scheme + "://" + u.Host)
	target, single := rule.Target()
	return rule.String(), err == nil && single && target.Name != "localhost" && (target.Name != "" || target.Addr.IsGlobalUnicast())
}

// output returns a program's standard output, which is empty if the program is missing or fails.
func output(ctx context.Context, program string, args ...string) string {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	// The current directory may be a project in which an agent has planted settings for the tool.
	cmd.Dir, cmd.Env = "/", append(cmd.Environ(), "COLUMNS=1000")
	stdout, err := cmd.Output()
	if err != nil {
		return ""
	}
	return string(stdout)
}

func askPip(ctx context.Context) (urls []string) {
	pip := "pip"
	if _, err := exec.LookPath(pip); err != nil {
		pip = "pip3"
	}
	var index string
	for line := range strings.Lines(output(ctx, pip, "config", "list")) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		if strings.HasSuffix(key, ".extra-index-url") {
			urls = append(urls, strings.Fields(strings.ReplaceAll(value, `\n`, " "))...)
		} else if strings.HasSuffix(key, ".index-url") && (index == "" || strings.HasPrefix(key, ":env:")) {
			index = value
		}
	}
	// pip states its default only in its help.
	if index == "" {
		match := regexp.MustCompile(`(?s)--index-url.*?\(default:?\s+(\S+?)\)`)
		if found := match.FindStringSubmatch(output(ctx, pip, "install", "--help")); found != nil {
			index = found[1]
		}
	}
	urls = append([]string{index}, urls...)
	// The default index keeps its files on a second host, which pip knows.
	known := strings.Fields(output(ctx, "python3", "-I", "-c", "from pip._internal.models.index import PyPI as i; print(i.netloc, i.file_storage_domain)"))
	if len(known) == 2 && slices.ContainsFunc(urls, func(u string) bool { return strings.Contains(u, "//"+known[0]+"/") }) {
		urls = append(urls, "https://"+known[1])
	}
	return urls
}

func askNpm(ctx context.Context) []string {
	urls := strings.Fields(output(ctx, "npm", "config", "get", "registry"))
	for line := range strings.Lines(output(ctx, "npm", "config", "list")) {
		if key, value, _ := strings.Cut(line, "="); strings.HasPrefix(key, "@") && strings.HasSuffix(strings.TrimSpace(key), ":registry") {
			urls = append(urls, strings.TrimSpace(value))
		}
	}
	return urls
}

func askGo(ctx context.Context) []string {
	urls := strings.FieldsFunc(output(ctx, "go", "env", "GOPROXY"), func(r rune) bool { return strings.ContainsRune(",|\n ", r) })
	// The checksum database is NAME[+KEY] [URL].
	switch database := strings.Fields(output(ctx, "go", "env", "GOSUMDB")); {
	case len(database) > 1:
		urls = append(urls, database[1])
	case len(database) == 1 && database[0] != "off":
		name, _, _ := strings.Cut(database[0], "+")
		urls = append(urls, "https://"+name)
	}
	return urls
}
