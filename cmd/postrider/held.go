package main

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
)

func heldCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "held",
		Short: "List, inspect, retry and discard held messages and dead letters",
		Example: `  postrider held causes
  postrider held list --dead --consumer reporting
  postrider held show 0199b5c2-7d1e-7c3a-9f40-52a1c0de4b11
  postrider held retry --cause 3fa94c01be-dead --rate 50`,
	}
	cmd.AddCommand(heldListCommand(a), heldCausesCommand(a), heldShowCommand(a), heldRetryCommand(a), heldDiscardCommand(a))
	return cmd
}

// heldFlags choose held messages.
type heldFlags struct {
	admin.Filter
	route, consumer string
	all             bool
}

func (f *heldFlags) addOwner(a *app, cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.route, "route", "", "only this route's")
	cmd.Flags().StringVar(&f.consumer, "consumer", "", "only this consumer's")
	cmd.MarkFlagsMutuallyExclusive("route", "consumer")
	_ = cmd.RegisterFlagCompletionFunc("route", a.completeOwners(true))
	_ = cmd.RegisterFlagCompletionFunc("consumer", a.completeOwners(false))
}

func (f *heldFlags) add(a *app, cmd *cobra.Command) {
	f.addOwner(a, cmd)
	flags := cmd.Flags()
	flags.StringVar(&f.Stream, "stream", "", "only those of this `TENANT/TYPE/ID`")
	flags.StringVar(&f.Type, "type", "", "only those of this event type")
	flags.BoolVar(&f.Dead, "dead", false, "only dead letters")
	flags.StringVar((*string)(&f.Reason), "state", "", fmt.Sprint("only those in one of the states ", admin.Reasons()))
	flags.StringVar(&f.Error, "error", "", "only those whose error contains this `text`")
	flags.StringVar(&f.Cause, "cause", "", "only those of a cause, by its `id` in 'held causes'")
}

func (f *heldFlags) filter(ids ...string) admin.Filter {
	if f.route != "" {
		f.Owner = admin.RouteOwner(f.route)
	} else if f.consumer != "" {
		f.Owner = admin.ConsumerOwner(f.consumer)
	}
	f.IDs = ids
	return f.Filter
}

// act makes a RunE that changes the chosen messages. It never takes an empty filter to mean all.
func (f *heldFlags) act(a *app, done string, do func(*cobra.Command, *admin.Admin, admin.Filter) (int64, error)) func(*cobra.Command, []string) error {
	return a.withAdmin(func(cmd *cobra.Command, ids []string, ops *admin.Admin) error {
		filter := f.filter(ids...)
		if err := refuseEmpty(cmd, ids); err != nil {
			return err
		}
		if filter.String() == (admin.Filter{}).String() && !f.all {
			return cli.Usagef("choose messages by id or with a filter, or give --all")
		}
		n, err := do(cmd, ops, filter)
		if err != nil {
			return err
		}
		if n == 0 {
			return cli.WithStatus(cli.ExitNotFound, fmt.Errorf("no message that can be %s matches; see 'postrider held list'", done))
		}
		return a.report(cmd, map[string]int64{"count": n}, "%s will be %s by the running route or consumer.", count(n, "message"), done)
	})
}

func heldListCommand(a *app) *cobra.Command {
	var f heldFlags
	var page admin.Page
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List held messages, oldest first",
		Args:  cobra.NoArgs,
		RunE: a.withAdmin(func(cmd *cobra.Command, _ []string, ops *admin.Admin) error {
			list, total, err := ops.Held(cmd.Context(), f.filter(), page)
			if err != nil {
				return err
			}
			defer notePage(a, cmd, page, len(list), total)
			return printList(a, cmd, map[string]any{"held": list, "total": total}, list, "No held message matches.",
				"OWNER,ID,STREAM,VERSION,TYPE,STATE,TRIES,SINCE,ERROR", func(h admin.Held) []any {
					return []any{h.Database, h.Owner, h.ID, h.Stream, h.Version, h.Type, heldState(h), h.Attempts, timestamp(h.HeldAt), brief(h.Error)}
				})
		}),
	}
	f.add(a, cmd)
	addPageFlags(cmd.Flags(), &page)
	return cmd
}

func heldState(h admin.Held) string {
	if h.Discard != "" {
		return string(h.Reason) + ", to be discarded"
	}
	return string(h.Reason)
}

func heldCausesCommand(a *app) *cobra.Command {
	var f heldFlags
	var limit int
	cmd := &cobra.Command{
		Use:   "causes",
		Short: "Group held messages by cause, dead letters first",
		Args:  cobra.NoArgs,
		RunE: a.withAdmin(func(cmd *cobra.Command, _ []string, ops *admin.Admin) error {
			causes, err := ops.Causes(cmd.Context(), f.filter(), limit)
			if err != nil {
				return err
			}
			if !a.json && len(causes) > 0 && len(causes) == limit {
				defer cmd.PrintErrf("Showing the first %d. For any others, raise --limit.\n", limit)
			}
			return printList(a, cmd, map[string]any{"causes": causes}, causes, "No held message matches.",
				"CAUSE,OWNER,STATE,TYPE,COUNT,SINCE,ERROR", func(c admin.Cause) []any {
					return []any{c.Database, c.ID, c.Owner, c.Reason, c.Type, c.Count, timestamp(c.Oldest), brief(c.Error)}
				})
		}),
	}
	f.add(a, cmd)
	cmd.Flags().IntVar(&limit, "limit", 100, "most rows to print")
	return cmd
}

func heldShowCommand(a *app) *cobra.Command {
	var f heldFlags
	var payloadOnly bool
	cmd := &cobra.Command{
		Use:     "show ID",
		Short:   "Show a held message's error, envelope and bytes",
		Example: "  postrider held show 0199b5c2-7d1e-7c3a-9f40-52a1c0de4b11 --payload > message.bin",
		Args:    cobra.ExactArgs(1),
		RunE: a.withAdmin(func(cmd *cobra.Command, args []string, ops *admin.Admin) error {
			copies, err := ops.Show(cmd.Context(), f.filter().Owner, args[0])
			out := cmd.OutOrStdout()
			switch file, _ := out.(*os.File); {
			case err != nil:
				return err
			case payloadOnly && file != nil && term.IsTerminal(int(file.Fd())):
				return cli.Usagef("--payload writes raw bytes, which a terminal would obey; send them to a file or a pipe")
			case payloadOnly:
				_, err = out.Write(copies[0].Message.Payload)
				return err
			case a.json:
				return cli.PrintJSON(out, map[string]any{"held": copies})
			}
			for i, h := range copies {
				if i > 0 {
					fmt.Fprintln(out)
				}
				err = errors.Join(err, printHeld(cmd, h))
			}
			return err
		}),
	}
	f.addOwner(a, cmd)
	cmd.Flags().BoolVar(&payloadOnly, "payload", false, "write only the payload's exact bytes")
	return cmd
}

func printHeld(cmd *cobra.Command, h admin.Held) error {
	m, table := h.Message, cli.NewTable(cmd.OutOrStdout())
	for _, field := range [][2]any{
		{"ID", h.ID}, {"Held by", fmt.Sprintf("%s in %s", h.Owner, h.Database)}, {"State", heldState(h)}, {"Since", timestamp(h.HeldAt)},
		{"Attempts", h.Attempts}, {"Next try", timestamp(h.NextTry)}, {"Discard", h.Discard}, {"Stream", h.Stream}, {"Version", h.Version},
		{"Type", h.Type}, {"Topic", m.Topic}, {"Key", m.Key}, {"Occurred", timestamp(m.OccurredAt)}, {"Content type", m.ContentType}, {"Defect", m.Defect},
	} {
		if field[1] != "" {
			table.Row(field[:]...)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(m.Headers)) {
		table.Row("Header", name+": "+m.Headers[name])
	}
	if err := table.Flush(); err != nil {
		return err
	}
	if h.Error != "" {
		fmt.Fprintf(cmd.OutOrStdout(), "\nError:\n  %s\n", cli.Lines(h.Error))
	}
	_, err := fmt.Fprintf(cmd.OutOrStdout(), "\nPayload, %s:\n  %s\n", count(int64(len(m.Payload)), "byte"), cli.Lines(string(m.Payload)))
	return err
}

func heldRetryCommand(a *app) *cobra.Command {
	var f heldFlags
	var rate float64
	cmd := &cobra.Command{
		Use:   "retry [ID...]",
		Short: "Try dead letters and failing messages again, with fresh attempts",
		RunE: f.act(a, "retried", func(cmd *cobra.Command, ops *admin.Admin, filter admin.Filter) (int64, error) {
			return ops.Retry(cmd.Context(), filter, rate)
		}),
	}
	f.add(a, cmd)
	cmd.Flags().BoolVar(&f.all, "all", false, "every message that has failed")
	cmd.Flags().Float64Var(&rate, "rate", 0, "most retries a second (default: all at once)")
	return cmd
}

func heldDiscardCommand(a *app) *cobra.Command {
	var f heldFlags
	var reason string
	cmd := &cobra.Command{
		Use:   "discard [ID...] --reason TEXT",
		Short: "Drop dead letters for good, so that their streams move on",
		Long: `Drop dead letters for good, so that their streams move on.

It leaves the messages that wait behind them, unless an id, --state or --cause chooses those.`,
		RunE: f.act(a, "discarded", func(cmd *cobra.Command, ops *admin.Admin, filter admin.Filter) (int64, error) {
			return ops.Discard(cmd.Context(), filter, reason)
		}),
	}
	f.add(a, cmd)
	cmd.Flags().BoolVar(&f.all, "all", false, "every dead letter")
	addReasonFlag(cmd, &reason)
	return cmd
}
