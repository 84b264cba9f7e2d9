package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/cni-plugin/enforcer"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/policy/draft"
	"github.com/agentvm/agentvm/internal/sandbox/control"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/atomicfile"
)

func policyCommand(load nodeLoader) *cobra.Command {
	return group("policy", "Write, check and apply egress policies",
		checkCommand(), explainCommand(load), setCommand(load), suggestCommand(load), initCommand(load))
}

func checkCommand() *cobra.Command {
	cmd := newCommand("check FILE...", "Check policy files for mistakes",
		example{"Check a policy before you install it", "agentvm policy check coding.yaml"})
	cmd.RunE = func(_ *cobra.Command, paths []string) (errs error) {
		for _, path := range paths {
			p, err := policy.ParseFile(path)
			if err != nil {
				errs = errors.Join(errs, err)
				continue
			}
			// Missing secrets and certificates are only warnings, because the file may be meant for another node.
			_, secretsErr := enforcer.Available(p.Credentials)
			_, rootsErr := enforcer.ReadRoots(p.Trust)
			for _, err := range []error{secretsErr, rootsErr} {
				if err != nil {
					cmd.PrintErrf("agentvm: warning: %s would not start a container here: %v\n", path, err)
				}
			}
			cmd.Println(path + ": ok")
		}
		return errs
	}
	return cmd
}

func explainCommand(load nodeLoader) *cobra.Command {
	cmd := newCommand("explain POLICY HOST:PORT", "Show whether a policy allows a destination, and which rule decides",
		example{"Ask whether the policy python allows PyPI", "sudo agentvm policy explain python pypi.org:443"})
	cmd.RunE = load.then(func(node settings.Node, args []string) error {
		rule, err := policy.ParseRule(args[1])
		if err != nil {
			return err
		}
		target, ok := rule.Target()
		if !ok {
			return fmt.Errorf("%q is not one host and port, such as example.com:443", args[1])
		}
		var stack policy.Stack
		if stack.Layers, _, err = policy.NewLibrary(node).Resolve(policy.Request{Override: args[0]}); err != nil {
			return err
		}
		if stack.Place, err = enforcer.NodePlace(node); err != nil {
			return err
		}
		if target.Port == 0 && target.Name != "" {
			target.Port = policy.TLSPort
		}
		decision := stack.Decide(target)
		cmd.Printf("%s %s\nrule: %s\n", decision.Verdict(), target, decision.Rule)
		if !decision.Allow || target.Name == "" {
			return nil
		}
		if to := stack.Rewrite(target.Name); to != target.Name {
			cmd.Printf("It is resolved as %s.\n", to)
		}
		for _, c := range stack.Credentials() {
			if c.IsFor(target.Name, target.Port) {
				cmd.Printf("It is decrypted, for the credential %s.\n", c.ID())
			}
		}
		cmd.Println("Its address is checked too, when it connects.")
		return nil
	})
	return cmd
}

func setCommand(load nodeLoader) *cobra.Command {
	cmd := newCommand("set CONTAINER POLICY", "Change a running container's policy, and close the connections that it denies",
		example{"Cut the container web off from the network", "sudo agentvm policy set web none"})
	cmd.RunE = load.then(func(node settings.Node, args []string) error {
		record, err := findSandbox(node, args[0])
		if err := errors.Join(err, policy.CheckName(args[1])); err != nil {
			return err
		}
		notes, err := control.Call(cmd.Context(), record, control.SetPolicy, args[1])
		if err != nil {
			return fmt.Errorf("set the policy of %s: %w", args[0], err)
		}
		for _, note := range notes {
			cmd.PrintErrln("agentvm: warning:", note)
		}
		cmd.Printf("%s has the policy %s until it stops\n", args[0], args[1])
		return nil
	})
	return cmd
}

func suggestCommand(load nodeLoader) *cobra.Command {
	cmd := newCommand("suggest CONTAINER", "Print the narrowest policy that covers a container's audit log",
		example{"Draft a policy from the connections of the container web", "sudo agentvm policy suggest web > web.yaml"})
	cmd.RunE = load.then(func(node settings.Node, args []string) error {
		trail, _, err := findTrail(node, args[0])
		if err != nil {
			return err
		}
		var run draft.Run
		if run.Place, err = enforcer.NodePlace(node); err != nil {
			return err
		}
		if err := trail.Read(cmd.Context(), func() bool { return false }, func(r audit.Record) error {
			run.Add(r)
			return nil
		}); err != nil {
			return err
		}
		if trail.Truncated() {
			cmd.PrintErrln("agentvm: warning: the log has been rotated, so its oldest records may be missing")
		}
		cmd.Print(run.Policy())
		return nil
	})
	return cmd
}

func initCommand(load nodeLoader) *cobra.Command {
	cmd := newCommand("init "+strings.Join(draft.Names(), "|"), "Install a ready-made policy for a coding agent, with your package registries",
		example{"Install the policy python, which lets pip download packages", "sudo agentvm policy init python"})
	force := cmd.Flags().Bool("force", false, "replace the policy if it exists")
	onlyPrint := cmd.Flags().Bool("print", false, "print the policy instead of installing it")
	cmd.RunE = load.then(func(node settings.Node, args []string) error {
		text, warnings, err := draft.Ready(cmd.Context(), args[0], node.SecretDir)
		if err != nil {
			return err
		}
		for _, warning := range warnings {
			cmd.PrintErrln("agentvm: warning:", warning)
		}
		if *onlyPrint {
			cmd.Print(text)
			return nil
		}
		path := policy.NewLibrary(node).Path(args[0])
		if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) && !*force {
			return fmt.Errorf("%s exists: --force replaces it, and --print shows the new one", path)
		}
		if err := atomicfile.Place(path, []byte(text), 0o644); err != nil {
			return err
		}
		cmd.Printf("wrote %s: read it, and select it with --annotation %s=%s\n", path, policy.PolicyAnnotation, args[0])
		return nil
	})
	return cmd
}
