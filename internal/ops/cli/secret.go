package cli

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/agentvm/agentvm/cni-plugin/enforcer"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/atomicfile"
)

func secretCommand(load loader) *cobra.Command {
	cmd := &cobra.Command{Use: "set NAME", Short: "Write a secret's file from standard input; running containers use it at once"}
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(args) != 1 {
			return errors.New("give the secret's name, and its value on standard input")
		}
		return policy.CheckName(args[0])
	}
	cmd.RunE = load.then(func(node settings.Node, args []string) error {
		content, err := readSecret(cmd)
		if err != nil {
			return err
		}
		// A file of AWS profiles is the one secret that has several lines.
		value := string(content)
		if !strings.Contains(strings.ToLower(value), "aws_secret_access_key") || len(content) > enforcer.MaxSecret {
			if value, err = enforcer.CleanSecret(content); err != nil {
				return err
			}
		}
		path := filepath.Join(node.SecretDir, args[0])
		if err := atomicfile.Place(path, []byte(value), 0o600); err != nil {
			return err
		}
		cmd.Println("wrote", path)
		return nil
	})
	return group("secret", "Keep the secrets that credentials use", cmd)
}

func readSecret(cmd *cobra.Command) ([]byte, error) {
	type result struct {
		content []byte
		err     error
	}
	read := func() ([]byte, error) { return io.ReadAll(io.LimitReader(cmd.InOrStdin(), enforcer.MaxSecret+1)) }
	if f, ok := cmd.InOrStdin().(*os.File); ok {
		if state, err := term.GetState(int(f.Fd())); err == nil {
			defer cmd.PrintErrln()
			defer term.Restore(int(f.Fd()), state) //nolint:errcheck // It is only for Ctrl-C.
			cmd.PrintErr("secret: ")
			read = func() ([]byte, error) { return term.ReadPassword(int(f.Fd())) }
		}
	}
	done := make(chan result, 1)
	go func() {
		content, err := read()
		done <- result{content, err}
	}()
	select {
	case r := <-done:
		return r.content, r.err
	case <-cmd.Context().Done():
		return nil, errors.New("interrupted: nothing was written")
	}
}
