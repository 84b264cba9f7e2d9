package cli

import (
	"cmp"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/agentvm/agentvm/internal/api/config"
	"github.com/agentvm/agentvm/internal/api/tokens"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/rootfs/disk"
)

// completeFlags sets up completion for the flags of cmd and its subcommands. A flag's placeholder is the word in backquotes
// in its help text.
func completeFlags(cmd *cobra.Command) {
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		placeholder, _ := pflag.UnquoteUsage(flag)
		values := func(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
			return complete(cmd, placeholder, typed, nil)
		}
		_ = cmd.RegisterFlagCompletionFunc(flag.Name, values) // It fails only if the flag already has a function.
	})
	for _, sub := range cmd.Commands() {
		completeFlags(sub)
	}
}

// complete returns the values of a placeholder that start with typed and are not among the arguments already given.
func complete(cmd *cobra.Command, placeholder, typed string, given []string) ([]string, cobra.ShellCompDirective) {
	placeholder = strings.Trim(strings.TrimPrefix(placeholder, "[NAMESPACE/]"), "[].")
	switch placeholder {
	case "FILE":
		return nil, cobra.ShellCompDirectiveDefault
	case "DIR":
		return nil, cobra.ShellCompDirectiveFilterDirs
	}
	// Whoever starts a container chooses its name, so root's shell is offered only names that need no quoting.
	plain := regexp.MustCompile(`^\w[\w./-]*$`)
	return slices.DeleteFunc(candidates(cmd, placeholder), func(name string) bool {
		return !strings.HasPrefix(name, typed) || !plain.MatchString(name) || slices.Contains(given, name)
	}), cobra.ShellCompDirectiveNoFileComp
}

// candidates lists the values of a placeholder. It ignores errors, so that completion stays silent for a user who is not
// root and on a node that is not set up.
func candidates(cmd *cobra.Command, placeholder string) (names []string) {
	if strings.Contains(placeholder, "|") {
		return strings.Split(placeholder, "|")
	}
	node, err := settings.Load(cmd.Flag("config").Value.String())
	if err != nil {
		return nil
	}
	switch placeholder {
	case "CONTAINER":
		records, _ := listNamed(node, newNamer(node))
		for _, r := range records {
			names = append(names, cmp.Or(r.Name, shortID(r.ID)), shortID(r.ID))
		}
	case "POLICY":
		names = policy.NewLibrary(node).Names()
	case "TEMPLATE":
		refs, _ := stored.List(snapshot.TemplatesOf(node).Dir)
		names = mapSlice(refs, stored.Ref.String)
	case "VOLUME":
		refs, _ := stored.List(disk.VolumesOf(node).Dir)
		names = mapSlice(refs, stored.Ref.String)
	case "SECRET_NAME":
		entries, _ := os.ReadDir(node.SecretDir)
		names = mapSlice(entries, os.DirEntry.Name)
	case "TOKEN_NAME":
		api, _ := config.Load(cmd.Flag("settings").Value.String())
		infos, _ := tokens.Store(api.TokenDir).List()
		names = mapSlice(infos, func(info tokens.Info) string { return info.Name })
	}
	slices.Sort(names)
	return slices.Compact(names)
}
