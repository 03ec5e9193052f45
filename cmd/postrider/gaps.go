package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
)

func gapsCommand(a *app) *cobra.Command {
	var filter admin.GapFilter
	var page admin.Page
	var reason string
	list := &cobra.Command{
		Use:   "list",
		Short: "List gaps, oldest first",
		Args:  cobra.NoArgs,
		RunE: a.withAdmin(func(cmd *cobra.Command, _ []string, ops *admin.Admin) error {
			gaps, total, err := ops.Gaps(cmd.Context(), filter, page)
			if err != nil {
				return err
			}
			defer notePage(a, cmd, page, len(gaps), total)
			return printGaps(a, cmd, map[string]any{"gaps": gaps, "total": total}, gaps)
		}),
	}
	retry := &cobra.Command{
		Use:   "retry",
		Short: "Try to repair gaps from the archive now",
		Args:  cobra.NoArgs,
		RunE: a.withAdmin(func(cmd *cobra.Command, _ []string, ops *admin.Admin) error {
			n, err := ops.RetryGaps(cmd.Context(), filter)
			if err != nil {
				return err
			}
			if n == 0 {
				return cli.WithStatus(cli.ExitNotFound, errors.New("no gap matches"))
			}
			return a.report(cmd, map[string]int64{"count": n}, "The running consumer will try to repair %s.", count(n, "gap"))
		}),
	}
	skip := &cobra.Command{
		Use:   "skip --consumer NAME --stream TENANT/TYPE/ID --reason TEXT",
		Short: "Go on without a stream's missing versions, which are then never applied",
		Args:  cobra.NoArgs,
		RunE: a.withAdmin(func(cmd *cobra.Command, _ []string, ops *admin.Admin) error {
			if err := ops.SkipGap(cmd.Context(), filter.Consumer, filter.Stream, reason); err != nil {
				return err
			}
			return a.report(cmd, map[string]int64{"count": 1}, "The running consumer will skip the gap in %s.", filter.Stream)
		}),
	}
	addPageFlags(list.Flags(), &page)
	addReasonFlag(skip, &reason)

	cmd := &cobra.Command{Use: "gaps", Short: "List, repair and skip the versions that consumers are missing"}
	cmd.PersistentFlags().StringVar(&filter.Consumer, "consumer", "", "only this consumer's")
	cmd.PersistentFlags().StringVar(&filter.Stream, "stream", "", "only that of this `TENANT/TYPE/ID`")
	_ = cmd.RegisterFlagCompletionFunc("consumer", a.completeOwners(false))
	cmd.AddCommand(list, retry, skip)
	return cmd
}

func printGaps(a *app, cmd *cobra.Command, value any, gaps []admin.Gap) error {
	return printList(a, cmd, value, gaps, "No gap matches.", "CONSUMER,STREAM,MISSING,SINCE,TRIES,NOTE", func(g admin.Gap) []any {
		missing, note := fmt.Sprint(g.From), g.Error
		if g.To > g.From {
			missing = fmt.Sprintf("%d-%d", g.From, g.To)
		}
		if g.Skip != "" {
			note = "to be skipped: " + g.Skip
		}
		return []any{g.Database, g.Consumer, g.Stream, missing, timestamp(g.NoticedAt), g.Attempts, brief(note)}
	})
}
