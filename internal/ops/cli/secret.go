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

func secretCommand(load nodeLoader) *cobra.Command {
	cmd := newCommand("set SECRET_NAME", "Store a secret from standard input; running containers use it at once",
		example{"Store the API key in key.txt as the secret anthropic", "sudo agentvm secret set anthropic < key.txt"})
	checkCount := cmd.Args
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(args) > 1 { // The second argument is probably the secret, so the message must not quote it.
			return misuse(cmd, "unexpected second argument: give the secret's value on standard input")
		}
		if err := checkCount(cmd, args); err != nil {
			return err
		}
		return policy.CheckName(args[0])
	}
	cmd.RunE = load.then(func(node settings.Node, args []string) error {
		content, err := readSecret(cmd)
		if err != nil {
			return err
		}
		// An AWS credentials file is the only secret that may have several lines.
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
	return group("secret", "Store the secrets that policies use as credentials", cmd)
}

func readSecret(cmd *cobra.Command) ([]byte, error) {
	read := func() ([]byte, error) { return io.ReadAll(io.LimitReader(cmd.InOrStdin(), enforcer.MaxSecret+1)) }
	if f, ok := cmd.InOrStdin().(*os.File); ok {
		if state, err := term.GetState(int(f.Fd())); err == nil {
			defer cmd.PrintErrln()
			defer term.Restore(int(f.Fd()), state) //nolint:errcheck // Best effort: it turns echo back on after Ctrl-C.
			cmd.PrintErr("secret: ")
			read = func() ([]byte, error) { return term.ReadPassword(int(f.Fd())) }
		}
	}
	var content []byte
	done := make(chan error, 1)
	go func() {
		var err error
		content, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return content, err
	case <-cmd.Context().Done():
		return nil, errors.New("interrupted: nothing was written")
	}
}
