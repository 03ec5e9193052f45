package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/outbox"
)

func traceCommand(a *app) *cobra.Command {
	var before int64
	cmd := &cobra.Command{
		Use:   "trace ID | TENANT/TYPE/ID",
		Short: "Show where an event, or each event of a stream, has got to",
		Example: `  postrider trace 0199b5c2-7d1e-7c3a-9f40-52a1c0de4b11
  postrider trace acme/ticket/42 --db postgres://localhost/tickets --also-db postgres://localhost/reporting`,
		Args: cobra.ExactArgs(1),
		RunE: a.withAdmin(func(cmd *cobra.Command, args []string, ops *admin.Admin) error {
			trace, err := ops.TraceMessage(cmd.Context(), args[0])
			if stream, notStream := outbox.ParseStream(args[0]); errors.Is(err, admin.ErrNotFound) && notStream == nil {
				trace, err = ops.TraceStream(cmd.Context(), stream, before, 0)
			} else if errors.Is(err, admin.ErrNotFound) && strings.Count(args[0], "/") == 1 {
				err = fmt.Errorf("%w; a stream with no tenant is /%s", err, args[0])
			}
			if err != nil {
				return err
			}
			if a.json {
				return cli.PrintJSON(cmd.OutOrStdout(), trace)
			}
			return printTrace(a, cmd, trace)
		}),
	}
	cmd.Flags().Int64Var(&before, "before", 0, "show a stream's 100 versions below this `version` (default: its last 100)")
	return cmd
}

func printTrace(a *app, cmd *cobra.Command, trace admin.Trace) error {
	out := cmd.OutOrStdout()
	if trace.Earlier {
		cmd.PrintErrf("For earlier versions, add --before %d.\n", trace.Messages[0].Version)
	}
	for i, m := range trace.Messages {
		if i > 0 {
			fmt.Fprintln(out)
		}
		heading := m.ID + "  " + m.Type
		if m.Version > 0 {
			heading += fmt.Sprintf("  %s version %d", m.Stream, m.Version)
		}
		fmt.Fprintln(out, cli.Text(heading))
		table := cli.NewTable(out)
		switch place := fmt.Sprintf("position %d in %s", m.Position, m.Database); {
		case m.Database == "":
			table.Row("  log", "absent", "", "it is in none of the logs given")
		case m.Erased:
			table.Row("  log", "erased", timestamp(m.StoredAt), place)
		default:
			table.Row("  log", "stored", timestamp(m.StoredAt), place)
		}
		for _, d := range m.Deliveries {
			detail := d.Detail
			if d.Outcome == admin.Waiting {
				detail = strings.TrimSuffix(string(d.Reason)+": "+detail, ": ")
			}
			table.Row("  "+d.Owner, d.Outcome, timestamp(d.At), brief(detail))
		}
		if err := table.Flush(); err != nil {
			return err
		}
	}
	if len(trace.Gaps) == 0 {
		return nil
	}
	fmt.Fprintln(out, "\nGaps:")
	return printGaps(a, cmd, nil, trace.Gaps)
}
