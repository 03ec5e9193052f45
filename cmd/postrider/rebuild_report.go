package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/cli"
)

func printProjections(a *app, cmd *cobra.Command, projections []admin.Projection) error {
	return printList(a, cmd, map[string]any{"projections": projections}, projections, "No consumer with a projection has run.",
		"CONSUMER,REVISION,LATEST REBUILD,STARTED,DIFFERENCES,NEEDS A REBUILD", func(p admin.Projection) []any {
			if p.Rebuild == nil {
				return []any{p.Database, p.Consumer, p.Revision, "", "", "", p.NeedsRebuild}
			}
			return []any{p.Database, p.Consumer, p.Revision, rebuildStage(*p.Rebuild), timestamp(p.Rebuild.StartedAt), p.Rebuild.Differences(), p.NeedsRebuild}
		})
}

func printRebuild(a *app, cmd *cobra.Command, name string, r consumer.Rebuild) error {
	out := cmd.OutOrStdout()
	if a.json {
		return cli.PrintJSON(out, r)
	}
	var counts, values, examples [][]any
	for _, t := range r.Tables {
		counts = append(counts, []any{t.Table, t.LiveRows, t.RebuiltRows, t.Missing, t.Extra, t.Different})
		for _, v := range t.Values {
			values = append(values, []any{t.Table, v.Column, brief(v.Value), v.Live, v.Rebuilt})
		}
		for _, row := range t.Examples {
			key := strings.Join(row.Key, "/")
			if len(row.Columns) == 0 {
				examples = append(examples, []any{t.Table, key, row.Kind, "", "", ""})
			}
			for _, c := range row.Columns {
				examples = append(examples, []any{t.Table, key, row.Kind, c.Column, brief(c.Live), brief(c.Rebuilt)})
			}
		}
	}
	section := func(rows [][]any, headings ...any) error {
		if len(rows) == 0 {
			return nil
		}
		defer fmt.Fprintln(out)
		table := cli.NewTable(out, headings...)
		for _, row := range rows {
			table.Row(row...)
		}
		return table.Flush()
	}
	err := errors.Join(
		section(counts, "TABLE", "LIVE ROWS", "REBUILT ROWS", "MISSING", "EXTRA", "DIFFERENT"),
		section(values, "TABLE", "COLUMN", "VALUE", "LIVE", "REBUILT"),
		section(examples, "TABLE", "ROW", "IS", "COLUMN", "LIVE", "REBUILT"))

	summary := fmt.Sprintf("Folded %s and found %s.", count(r.Done, "event"), count(r.Differences(), "differing row"))
	switch {
	case r.State == consumer.RebuildWaiting:
		summary += fmt.Sprintf(" Nothing has changed yet. Run 'postrider rebuild accept %s' or 'postrider rebuild cancel %[1]s'.", name)
	case r.State != consumer.RebuildDone:
		return err
	case !r.Options.CompareOnly:
		summary += fmt.Sprintf(" Cut over to revision %d; the consumer waited %s.", r.Revision, seconds(r.PausedFor.Seconds()))
	case r.Differences() > 0:
		summary += " Add --fix to correct the live rows."
	}
	return errors.Join(err, a.report(cmd, r, "%s", summary))
}
