package cli

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/ops/doctor"
)

func doctorCommand(load nodeLoader) *cobra.Command {
	cmd := newCommand("doctor", "Check that this node can run sandboxes, and boot a test VM",
		example{"Find out why containers do not start, and how to fix it", "sudo agentvm doctor"})
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		results := doctor.Examine(cmd.Context(), load, func(r doctor.Result) {
			line := fmt.Sprintf("%-4s  %-11s %s\n", r.Status, r.Name, r.Detail)
			if r.Fix != "" {
				line += fmt.Sprintf("%17s fix: %s\n", "", r.Fix)
			}
			if !*asJSON && err == nil {
				_, err = fmt.Fprint(cmd.OutOrStdout(), line)
			}
		})
		if *asJSON {
			err = printJSON(cmd.OutOrStdout(), results)
		}
		if err == nil && slices.ContainsFunc(results, doctor.Result.Failed) {
			return errReported
		}
		return err
	}
	return cmd
}
