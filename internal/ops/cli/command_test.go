package cli

import (
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
)

// visibleCommands returns cmd and every command below it that the help lists.
func visibleCommands(cmd *cobra.Command) []*cobra.Command {
	if cmd.Hidden {
		return nil
	}
	all := []*cobra.Command{cmd}
	for _, sub := range cmd.Commands() {
		all = append(all, visibleCommands(sub)...)
	}
	return all
}

func pathOf(cmd *cobra.Command) []string { return strings.Fields(cmd.CommandPath())[1:] }

// parseExample checks the agentvm command in a line of shell without running it, and returns that command's path.
func parseExample(line string) (string, error) {
	_, line, _ = strings.Cut(line, "agentvm ")
	if end := strings.IndexAny(line, "<>|)"); end >= 0 {
		line = line[:end]
	}
	cmd, args, err := rootCommand(io.Discard).Find(strings.Fields(line))
	if err != nil {
		return "", err
	}
	if err := cmd.ParseFlags(args); err != nil {
		return "", err
	}
	if cmd.HasSubCommands() {
		return "", errors.New("it names no subcommand")
	}
	return cmd.CommandPath(), cmd.ValidateArgs(cmd.Flags().Args())
}

func TestEveryCommandHasAnExampleThatParses(t *testing.T) {
	for _, cmd := range visibleCommands(rootCommand(io.Discard)) {
		help, _, status := run(append(pathOf(cmd), "--help")...)
		if status != 0 || cmd.Example == "" || !strings.Contains(help, "Examples:\n"+cmd.Example) {
			t.Errorf("%s --help has no example, or failed with status %d:\n%s", cmd.CommandPath(), status, help)
			continue
		}
		for e := range strings.SplitSeq(cmd.Example, "\n\n") {
			purpose, line, _ := strings.Cut(e, "\n")
			path, err := parseExample(line)
			if err != nil || !strings.HasPrefix(path, cmd.CommandPath()) || len(strings.Fields(purpose)) < 3 {
				t.Errorf("%s has an example that runs %q (%v):\n%s", cmd.CommandPath(), path, err, e)
			}
		}
	}
}

func TestEveryMissingOrSurplusArgumentIsNamed(t *testing.T) {
	_, config := node(t)
	for _, cmd := range visibleCommands(rootCommand(io.Discard)) {
		args := pathOf(cmd)
		if cmd.HasSubCommands() || args[0] == "help" || args[0] == "completion" {
			continue
		}
		expect := func(want string) {
			stdout, stderr, status := run(slices.Concat(args, []string{config})...)
			if status != 1 || stdout != "" || !strings.HasPrefix(stderr, cmd.CommandPath()+": "+want) ||
				!strings.Contains(stderr, "\nUsage: "+cmd.Parent().CommandPath()+" "+cmd.Use) {
				t.Errorf("%v: status %d, output %q and %q; want %q", args, status, stdout, stderr, want)
			}
		}
		for _, param := range strings.Fields(cmd.Use)[1:] {
			if !strings.HasSuffix(param, "]") {
				expect("missing " + strings.TrimSuffix(param, "..."))
			}
			args = append(args, "x")
		}
		if !strings.HasSuffix(cmd.Use, "...") && args[0] != "secret" {
			args = append(args, "surplus")
			expect(`unexpected argument "surplus"`)
		}
	}
}

func TestMisuseMessages(t *testing.T) {
	_, config := node(t)
	for args, want := range map[string]string{
		"suspend":    "agentvm suspend: missing CONTAINER\nUsage: agentvm suspend CONTAINER... [flags]\n",
		"policy set": "agentvm policy set: missing CONTAINER and POLICY\nUsage: agentvm policy set CONTAINER POLICY [flags]\n",
		"secret set key hunter2": "agentvm secret set: unexpected second argument: give the secret's value on standard input\n" +
			"Usage: agentvm secret set SECRET_NAME [flags]\n",
	} {
		if _, stderr, status := run(append(strings.Fields(args), config)...); status != 1 || stderr != want {
			t.Errorf("%s: status %d, %q; want %q", args, status, stderr, want)
		}
	}
}

// Cobra ends a completion with one of these directives for the shell.
const offerFiles, offerNoFiles, offerDirs = ":0", ":4", ":16"

// expectCompletions presses Tab at the end of each line, and checks the offered words and the directive.
func expectCompletions(t *testing.T, config string, cases map[string]string) {
	t.Helper()
	for line, want := range cases {
		stdout, stderr, status := run(append([]string{"__complete", config}, strings.Split(line, " ")...)...)
		// The shell's script discards the line that cobra always prints on standard error.
		silent := strings.HasPrefix(stderr, "Completion ended") && strings.Count(stderr, "\n") == 1
		if got := strings.Join(strings.Fields(stdout), " "); got != want || status != 0 || !silent {
			t.Errorf("%q offers %q, want %q; status %d, %q", line, got, want, status, stderr)
		}
	}
}

func TestCompletion(t *testing.T) {
	dir, config := node(t)
	mockDocker(t, answer(`[{"Id": "d0", "Names": ["/db"]}]`))
	putSandbox(t, dir, "moby", "d0")
	for id, name := range map[string]string{strings.Repeat("a", 64): "web", "b1": "$(reboot)", "b2": "two\nlines", "b3": "--until=1h"} {
		record := inventory.Record{Version: 1, ID: id, Name: name, Status: "running", ShimPID: os.Getpid()}
		if err := inventory.WriteJSON(dir+"/sandboxes/"+id+".json", record); err != nil {
			t.Fatal(err)
		}
	}
	for _, sub := range []string{"policies", "secrets", "volumes/_/cache", "volumes/team/data", "saved/_/analyst"} {
		if err := os.MkdirAll(dir+"/"+sub, 0o700); err != nil {
			t.Fatal(err)
		}
	}
	for _, file := range []string{"policies/coding.yaml", "secrets/github", "secrets/.new-1", "sandboxes/damaged.json"} {
		put(t, dir+"/"+file, "")
	}
	api := apiSettings(t, "token_dir = '"+dir+"/tokens'")
	run("token", "create", "alice", api)

	expectCompletions(t, config, map[string]string{
		"suspend ":                   "aaaaaaaaaaaa b1 b2 b3 d0 db web " + offerNoFiles,
		"resume b1 b":                "b2 b3 " + offerNoFiles,
		"usage w":                    "web " + offerNoFiles,
		"audit web ":                 offerNoFiles,
		"policy set web ":            "coding none open public " + offerNoFiles,
		"policy explain c":           "coding " + offerNoFiles,
		"policy explain coding ":     offerNoFiles,
		"policy init ":               "github node python " + offerNoFiles,
		"template rm ":               "analyst " + offerNoFiles,
		"volume rm ":                 "cache team/data " + offerNoFiles,
		"volume create ":             offerNoFiles,
		"secret set ":                "github " + offerNoFiles,
		"token rm " + api + " ":      "alice " + offerNoFiles,
		"usage " + api + " --token ": "alice " + offerNoFiles,
		"mcp " + api + " --as ":      "alice " + offerNoFiles,
		"usage --format ":            "table csv json " + offerNoFiles,
		"suspend web --until ":       offerNoFiles,
		"ls ":                        offerNoFiles,
		"policy check a.yaml ":       offerFiles,
		"capture web ":               offerFiles,
		"capture web -o ":            offerFiles,
		"ls --config ":               offerFiles,
		"token ls --settings ":       offerFiles,
		"install --root ":            offerDirs,
	})
}

func TestCompletionIsSilentOnANodeThatCannotBeRead(t *testing.T) {
	dir, empty := node(t)
	put(t, dir+"/broken.toml", "not TOML")
	unreadableDir, unreadable := node(t)
	// Root can read any directory, so files in place of the directories cause the errors that other users would get.
	for _, name := range []string{"sandboxes", "saved", "volumes", "secrets", "policies"} {
		put(t, unreadableDir+"/"+name, "")
	}
	cases := map[string]string{}
	for _, line := range []string{"suspend ", "policy explain c", "template rm ", "volume rm ", "secret set ", "token rm --settings=" + dir + "/broken.toml "} {
		cases[line] = offerNoFiles
	}
	for _, config := range []string{empty, unreadable, "--config=" + dir + "/absent.toml", "--config=" + dir + "/broken.toml"} {
		expectCompletions(t, config, cases)
	}
}
