package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
)

// report prints what a command did: value with --json, and a sentence without.
func (a *app) report(cmd *cobra.Command, value any, format string, args ...any) error {
	if a.json {
		return cli.PrintJSON(cmd.OutOrStdout(), value)
	}
	_, err := fmt.Fprintln(cmd.OutOrStdout(), cli.Text(fmt.Sprintf(format, args...)))
	return err
}

// printList prints value with --json, and otherwise a table, or a sentence if that would be empty.
func printList[T any](a *app, cmd *cobra.Command, value any, items []T, none, headings string, row func(T) []any) error {
	if a.json || len(items) == 0 {
		return a.report(cmd, value, "%s", none)
	}
	table := a.table(cmd, headings)
	for _, item := range items {
		table.row(row(item)...)
	}
	return table.Flush()
}

// A table's first column is the database, which it shows only if there are several.
type table struct {
	cli.Table
	skip int
}

func (a *app) table(cmd *cobra.Command, headings string) table {
	t := table{Table: cli.NewTable(cmd.OutOrStdout())}
	if len(a.also) == 0 {
		t.skip = 1
	}
	cells := []any{"DATABASE"}
	for heading := range strings.SplitSeq(headings, ",") {
		cells = append(cells, heading)
	}
	t.row(cells...)
	return t
}

func (t table) row(cells ...any) { t.Row(cells[t.skip:]...) }

func notePage(a *app, cmd *cobra.Command, page admin.Page, shown, total int) {
	if !a.json && page.Offset+shown < total {
		cmd.PrintErrf("Showing %d of %d. For the next page, add --offset %d.\n", shown, total, page.Offset+shown)
	}
}

// seconds rounds an age to what a person wants to read.
func seconds(s float64) string {
	switch d := time.Duration(s * float64(time.Second)); {
	case d < time.Second:
		return d.Round(time.Millisecond).String()
	case d < 48*time.Hour:
		return d.Round(time.Second).String()
	default:
		return fmt.Sprintf("%.0fd", d.Hours()/24)
	}
}

func timestamp(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.UTC().Format("2006-01-02T15:04:05.000Z")
}

// brief fits an error or a payload into a table's last column.
func brief(text string) string {
	const width = 120
	if short := fmt.Sprintf("%.*s", width, text); short != text {
		return short + "…"
	}
	return text
}

func count(n int64, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
