package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/api/config"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/usage"
)

type usageFlags struct {
	since, until, format, by, token, settings string
	json, records                             bool
}

func usageCommand(load nodeLoader) *cobra.Command {
	cmd := newCommand("usage [CONTAINER]", "Show the CPU, memory, disk and network that containers have used, including removed containers",
		example{"Show what the container web used in the last 90 minutes", "sudo agentvm usage web --since 90m"},
		example{"Export a week's totals for each namespace", "sudo agentvm usage --since 7d --by namespace --format csv"})
	cmd.Long = cmd.Short + ".\n\nA record that straddles --since or --until counts in proportion to its time inside. --records lists it whole."
	var f usageFlags
	cmd.Flags().StringVar(&f.since, "since", "", "from this time: "+timeExamples)
	cmd.Flags().StringVar(&f.until, "until", "", "up to this time")
	cmd.Flags().StringVar(&f.format, "format", "table", "the output format: `table|csv|json`")
	cmd.Flags().BoolVar(&f.json, "json", false, "the same as --format json")
	cmd.Flags().StringVar(&f.by, "by", "sandbox", "what to add up by: `token|sandbox|namespace`")
	cmd.Flags().StringVar(&f.token, "token", "", "only the sandboxes of the API token `TOKEN_NAME`")
	cmd.Flags().StringVar(&f.settings, "settings", "", "the API's settings `FILE`, whose rate card gives the costs (default "+config.DefaultPath+")")
	cmd.Flags().BoolVar(&f.records, "records", false, "list the records instead of adding them up")
	cmd.RunE = load.then(func(node settings.Node, args []string) error {
		window, flagsErr := f.check(cmd)
		api, err := config.Load(f.settings)
		if err := cmp.Or(flagsErr, err); err != nil {
			return err
		}
		_ = usage.Recover(node) // Read also finds the records that Recover cannot move, and reports the same errors.
		return f.report(cmd, node, &api, window, args)
	})
	return cmd
}

func (f *usageFlags) report(cmd *cobra.Command, node settings.Node, api *config.Settings, window usage.Window, args []string) error {
	nameOf, sums := newNamer(node), usageSums{}
	wanted := func(audit.Identity) bool { return true }
	// Records that can be read are printed together with the error for the others, unless reading was interrupted.
	var unread error
	read := func(visit func(usage.Record)) (interrupted error) {
		unread = usage.Read(cmd.Context(), node, window, func(r usage.Record) {
			r.Name = nameOf(r.Identity)
			if wanted(r.Identity) && (f.token == "" || f.token == api.TokenOf(r)) {
				visit(r)
			}
		})
		return context.Cause(cmd.Context())
	}
	if !f.records || len(args) == 1 {
		if err := read(func(r usage.Record) { sums.add(sumOf(window.Clip(r), api.TokenOf(r))) }); err != nil {
			return err
		}
	}
	if len(args) == 1 {
		chosen, err := sums.pick(args[0])
		if err != nil {
			return errors.Join(err, unread)
		}
		wanted = func(c audit.Identity) bool { return c.Sandbox == chosen.Sandbox && c.Namespace == chosen.Namespace }
		maps.DeleteFunc(sums, func(c audit.Identity, _ usageSum) bool { return !wanted(c) })
	}
	if f.records {
		var records []usage.Record
		if err := read(func(r usage.Record) { records = append(records, r) }); err != nil {
			return err
		}
		slices.SortStableFunc(records, func(a, b usage.Record) int { return a.Start.Compare(b.Start) })
		return errors.Join(printUsage(cmd.OutOrStdout(), f.format, records, recordColumns()), unread)
	}
	rows, columns := sums.oldestFirst(), sandboxColumns
	switch f.by {
	case "namespace":
		rows, columns = sums.byNamespace(), namespaceColumns
	case "token":
		rows, columns = sums.byToken(), tokenColumns
	}
	if api.Rates.Priced() {
		columns = slices.Concat(columns, costColumns)
		for i := range rows {
			rows[i].Cost, rows[i].Currency = new(api.Rates.Cost(rows[i].Amounts)), api.Rates.Currency
		}
	}
	return errors.Join(printUsage(cmd.OutOrStdout(), f.format, rows, columns), unread)
}

func (f *usageFlags) check(cmd *cobra.Command) (window usage.Window, err error) {
	switch {
	case !slices.Contains([]string{"table", "csv", "json"}, f.format):
		return window, fmt.Errorf("--format is %q, but must be table, csv or json", f.format)
	case f.json && f.format != "json" && cmd.Flags().Changed("format"):
		return window, fmt.Errorf("--json contradicts --format %s", f.format)
	case f.by != "sandbox" && f.by != "namespace" && f.by != "token":
		return window, fmt.Errorf("--by is %q, but must be token, sandbox or namespace", f.by)
	case f.records && cmd.Flags().Changed("by"):
		return window, errors.New("--records lists what --by would add up: give only one")
	case f.json:
		f.format = "json"
	}
	now := time.Now().UTC()
	if window.Since, err = pastTime(f.since, now); err != nil {
		return window, fmt.Errorf("--since: %w", err)
	}
	if window.Until, err = pastTime(f.until, now); err != nil {
		return window, fmt.Errorf("--until: %w", err)
	}
	if f.until != "" && !window.Since.Before(window.Until) {
		return window, errors.New("--since must be before --until")
	}
	return window, nil
}

const timeExamples = "2026-01-02T15:04:05Z, a day in UTC such as 2026-01-02, or an age such as 90m or 7d"

// pastTime parses a time in one of the forms in timeExamples. Empty text gives the zero time.
func pastTime(text string, now time.Time) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	for _, layout := range []string{time.RFC3339, time.DateOnly} {
		if t, err := time.Parse(layout, text); err == nil {
			return t, nil
		}
	}
	if age, err := time.ParseDuration(text); err == nil && age >= 0 {
		return now.Add(-age), nil
	}
	if number, ok := strings.CutSuffix(text, "d"); ok {
		if days, err := strconv.ParseUint(number, 10, 16); err == nil {
			return now.AddDate(0, 0, -int(days)), nil
		}
	}
	return time.Time{}, fmt.Errorf("%q is not a time: give %s", text, timeExamples)
}
