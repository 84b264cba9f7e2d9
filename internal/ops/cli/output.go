package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/tail"
)

// sandboxID is shortened in a table.
type sandboxID string

// cost has more decimals in a table than other numbers.
type cost float64

// listCommand declares an ls command. It prints the rows that list could read, and then fails if some were unreadable.
func listCommand[T, Row any](load loader[T], list func(T) ([]Row, error), short string, e example, headings string, cells func(Row) []any) *cobra.Command {
	cmd := newCommand("ls", short, e)
	cmd.Aliases = []string{"list"}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = load.then(func(loaded T, _ []string) error {
		rows, err := list(loaded)
		if *asJSON {
			return errors.Join(printJSON(cmd.OutOrStdout(), rows), err)
		}
		return errors.Join(printTable(cmd.OutOrStdout(), headings, rows, cells), err)
	})
	return cmd
}

// printJSON prints rows as an array, even when there are none.
func printJSON[Row any](w io.Writer, rows []Row) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(append([]Row{}, rows...))
}

// printTable prints rows in aligned columns, under headings that are separated by tabs.
func printTable[Row any](w io.Writer, headings string, rows []Row, cells func(Row) []any) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, headings) // Flush reports write errors.
	for _, row := range rows {
		_, _ = fmt.Fprintln(table, strings.Join(mapSlice(cells(row), tableCell), "\t"))
	}
	return table.Flush()
}

func mapSlice[From, To any](values []From, convert func(From) To) (converted []To) {
	for _, value := range values {
		converted = append(converted, convert(value))
	}
	return converted
}

func csvCell(value any) string {
	switch v := value.(type) {
	case float64:
		return strconv.FormatFloat(v, 'f', -1, 64)
	case cost:
		return csvCell(float64(v))
	case time.Time:
		return v.Format(time.RFC3339Nano)
	}
	text := tail.Printable(fmt.Sprint(value))
	if strings.IndexAny(strings.TrimLeft(text, " "), "=+-@") == 0 {
		return "'" + text // A spreadsheet would otherwise evaluate the text as a formula.
	}
	return text
}

func tableCell(value any) string {
	switch v := value.(type) {
	case float64:
		return strconv.FormatFloat(v, 'f', 1, 64)
	case cost:
		return strconv.FormatFloat(float64(v), 'f', 4, 64)
	case uint64:
		return settings.Size(v).String()
	case time.Time:
		return v.Local().Format(time.DateTime)
	case sandboxID:
		value = shortID(string(v))
	}
	return cmp.Or(tail.Printable(fmt.Sprint(value)), "-")
}
