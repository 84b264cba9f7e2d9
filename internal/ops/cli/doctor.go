package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/ops/doctor"
)

func doctorCommand(load loader) *cobra.Command {
	cmd := &cobra.Command{Use: "doctor", Short: "Check that this node can run sandboxes, and boot one", Args: cobra.NoArgs}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		var all []doctor.Result
		var outcome error
		for r := range doctor.Examine(cmd.Context(), load) {
			if all = append(all, r); r.Status == doctor.Fail {
				outcome = errReported
			}
			if *asJSON {
				continue
			}
			line := fmt.Sprintf("%-4s  %-11s %s\n", r.Status, r.Name, r.Detail)
			if r.Fix != "" {
				line += fmt.Sprintf("%17s fix: %s\n", "", r.Fix)
			}
			if _, err := fmt.Fprint(cmd.OutOrStdout(), line); err != nil {
				return err
			}
		}
		if *asJSON {
			if err := printJSON(cmd.OutOrStdout(), all); err != nil {
				return err
			}
		}
		return outcome
	}
	return cmd
}
