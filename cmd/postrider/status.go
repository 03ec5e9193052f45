package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/outbox/archive"
)

func statusCommand(a *app) *cobra.Command {
	var check bool
	var maxAge time.Duration
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show each route's and consumer's lag, rate, held messages and gaps",
		Long: `Show each route's and consumer's lag, rate, held messages and gaps.

A lag marked ~ is an estimate. A consumer's lag is unknown unless the log that it
follows is in --db or an --also-db.`,
		Args: cobra.NoArgs,
		RunE: a.withAdmin(func(cmd *cobra.Command, _ []string, ops *admin.Admin) error {
			status, unread := ops.Status(cmd.Context())
			if unread != nil && len(status.Logs) == 1 {
				return unread
			}
			var usage map[string]archive.Usage
			if unread == nil {
				usage, unread = ops.Usage(cmd.Context())
			}
			problems := status.Problems(maxAge)
			err := errors.Join(unread, printStatus(a, cmd, status, usage, problems))
			if err == nil && check && len(problems) > 0 {
				return cli.WithStatus(cli.ExitUnhealthy, errors.New(count(int64(len(problems)), "problem")))
			}
			return err
		}),
	}
	cmd.Flags().BoolVar(&check, "check", false, "exit with status 3 if anything needs attention")
	cmd.Flags().DurationVar(&maxAge, "max-age", time.Minute, "age at which lag, a gap or a held message needs attention")
	return cmd
}

func printStatus(a *app, cmd *cobra.Command, status admin.Status, usage map[string]archive.Usage, problems []admin.Problem) error {
	out := cmd.OutOrStdout()
	if a.json {
		return cli.PrintJSON(out, struct {
			admin.Status
			Usage    map[string]archive.Usage `json:"usage"`
			Problems []admin.Problem          `json:"problems"`
		}{status, usage, problems})
	}
	logs := cli.NewTable(out, "LOG", "HEAD", "LAST APPEND", "SIZE", "LARGEST", "PRUNED TO", "RETENTION WAITS FOR")
	for _, log := range status.Logs {
		cells := []any{log.Database, log.Head, timestamp(log.StoredAt), "", "", "", ""}
		if log.Error != "" {
			cells[1] = "unknown"
		} else if u := usage[log.Database]; len(u.Tables) > 0 {
			var total uint64
			for _, table := range u.Tables {
				total += uint64(table.Bytes)
			}
			largest := u.Tables[0].Name + " " + humanize.IBytes(uint64(u.Tables[0].Bytes))
			cells = append(cells[:3], humanize.IBytes(total), largest, u.PrunedTo, u.HeldBackBy)
		}
		logs.Row(cells...)
	}
	errs := []error{logs.Flush()}
	const progress = "STATE,LAG,BEHIND,RATE,HELD,DEAD"
	if len(status.Routes) > 0 {
		fmt.Fprintln(out)
		routes := a.table(cmd, "ROUTE,"+progress+",POSITION,LEADER")
		for _, r := range status.Routes {
			routes.row(append(progressCells(r.Progress), r.Position, r.Leader)...)
		}
		errs = append(errs, routes.Flush())
	}
	if len(status.Consumers) > 0 {
		fmt.Fprintln(out)
		consumers := a.table(cmd, "CONSUMER,"+progress+",GAPS,OLDEST GAP")
		for _, c := range status.Consumers {
			oldest := ""
			if c.Gaps > 0 {
				oldest = seconds(c.GapSeconds)
			}
			consumers.row(append(progressCells(c.Progress), c.Gaps, oldest)...)
		}
		errs = append(errs, consumers.Flush())
	}
	if len(problems) > 0 {
		fmt.Fprintln(out, "\nNeeds attention:")
	}
	for _, problem := range problems {
		fmt.Fprintln(out, "  "+cli.Text(cli.Redact(problem.Text)))
	}
	return errors.Join(errs...)
}

func progressCells(p admin.Progress) []any {
	lag, behind := "unknown", "unknown"
	if p.Lag != nil {
		if lag, behind = fmt.Sprint(p.Lag.Messages), seconds(p.Lag.Seconds); p.Lag.Estimated {
			lag = "~" + lag
		}
	}
	return []any{p.Database, p.Name, p.State, lag, behind, fmt.Sprintf("%.1f/s", p.Rate), p.Held, p.Dead}
}
