package cli

import (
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

func usageCommand(load loader) *cobra.Command {
	cmd := &cobra.Command{
		Use: "usage [CONTAINER]", Short: "Show what containers have used, also those that are gone", Args: cobra.MaximumNArgs(1),
		Long: "Show what containers have used, also those that are gone.\n\n" +
			"A record that straddles --since or --until counts in proportion to its time inside. --records lists it whole.",
	}
	var f usageFlags
	cmd.Flags().StringVar(&f.since, "since", "", "from this time: "+timeExamples)
	cmd.Flags().StringVar(&f.until, "until", "", "up to this time")
	cmd.Flags().StringVar(&f.format, "format", "table", "table, csv or json")
	cmd.Flags().BoolVar(&f.json, "json", false, "the same as --format json")
	cmd.Flags().StringVar(&f.by, "by", "sandbox", "add up by token, sandbox or namespace")
	cmd.Flags().StringVar(&f.token, "token", "", "only the sandboxes of this token of the API")
	cmd.Flags().StringVar(&f.settings, "settings", "", "the API's settings, whose rate card gives the costs (default "+config.DefaultPath+")")
	cmd.Flags().BoolVar(&f.records, "records", false, "list the records instead of adding them up")
	cmd.RunE = load.then(func(node settings.Node, args []string) error {
		window, err := f.check(cmd)
		if err != nil {
			return err
		}
		api, err := config.Load(f.settings)
		if err != nil {
			return err
		}
		_ = usage.Recover(node) // Read finds whatever this cannot move, and reports the same damage.
		return f.report(cmd, node, &api, window, args)
	})
	return cmd
}

func (f *usageFlags) report(cmd *cobra.Command, node settings.Node, api *config.Settings, window usage.Window, args []string) error {
	nameOf, sums := newNamer(node), usageSums{}
	wanted := func(audit.Identity) bool { return true }
	read := func(visit func(usage.Record)) error {
		return usage.Read(cmd.Context(), node, window, func(r usage.Record) {
			if r.Name = nameOf(r.Identity); wanted(r.Identity) && (f.token == "" || f.token == api.TokenOf(r)) {
				visit(r)
			}
		})
	}
	// What can be read is printed beside the error for the rest, unless the reading was interrupted.
	var unread error
	if !f.records || len(args) == 1 {
		if unread = read(func(r usage.Record) { sums.add(sumOf(window.Clip(r), api.TokenOf(r))) }); cmd.Context().Err() != nil {
			return context.Cause(cmd.Context())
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
		if unread = read(func(r usage.Record) { records = append(records, r) }); cmd.Context().Err() != nil {
			return context.Cause(cmd.Context())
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

// pastTime reads one of timeExamples. No text is the zero time.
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
