package main

import (
	"context"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
)

func init() { commands = append(commands, routeCommand, consumerCommand, actionsCommand) }

func routeCommand(a *app) *cobra.Command {
	var reason string
	cmd := &cobra.Command{Use: "route", Short: "Pause, resume, rewind or remove a route"}
	cmd.AddCommand(pauseCommands(a, admin.RouteOwner)...)
	rewind := controlCommand(a, admin.RouteOwner, "rewind NAME POSITION", "Send again everything after a position; 0 is the beginning", "rewound", 2,
		func(ctx context.Context, ops *admin.Admin, args []string) error {
			position, err := parsePosition(args[1])
			if err != nil {
				return err
			}
			return ops.Rewind(ctx, args[0], position)
		})
	skip := controlCommand(a, admin.RouteOwner, "skip NAME POSITION --reason TEXT", "Pass over, for good, every message up to a position", "moved forwards", 2,
		func(ctx context.Context, ops *admin.Admin, args []string) error {
			position, err := parsePosition(args[1])
			if err != nil {
				return err
			}
			return ops.SkipTo(ctx, args[0], position, reason)
		})
	remove := controlCommand(a, admin.RouteOwner, "remove NAME --reason TEXT", "Forget a stopped route's cursor and the messages that it holds", "removed", 1,
		func(ctx context.Context, ops *admin.Admin, args []string) error {
			return ops.RemoveRoute(ctx, args[0], reason)
		})
	addReasonFlag(skip, &reason)
	addReasonFlag(remove, &reason)
	cmd.AddCommand(rewind, skip, remove)
	return cmd
}

func consumerCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{Use: "consumer", Short: "Pause or resume a consumer"}
	cmd.AddCommand(pauseCommands(a, admin.ConsumerOwner)...)
	return cmd
}

func pauseCommands(a *app, owner func(string) admin.Owner) []*cobra.Command {
	return []*cobra.Command{
		controlCommand(a, owner, "pause NAME", "Stop it in every process, after the batch in hand", "paused", 1,
			func(ctx context.Context, ops *admin.Admin, args []string) error {
				return ops.Pause(ctx, owner(args[0]))
			}),
		controlCommand(a, owner, "resume NAME", "Undo a pause", "resumed", 1,
			func(ctx context.Context, ops *admin.Admin, args []string) error {
				return ops.Resume(ctx, owner(args[0]))
			}),
	}
}

// controlCommand acts on the route or consumer that its first argument names.
func controlCommand(a *app, owner func(string) admin.Owner, use, short, done string, args int, do func(context.Context, *admin.Admin, []string) error) *cobra.Command {
	return &cobra.Command{
		Use: use, Short: short, Args: cobra.ExactArgs(args), ValidArgsFunction: a.completeOwners(owner("").IsRoute()),
		RunE: a.withAdmin(func(cmd *cobra.Command, args []string, ops *admin.Admin) error {
			if err := do(cmd.Context(), ops, args); err != nil {
				return err
			}
			return a.report(cmd, map[string]any{"owner": owner(args[0]), "done": done}, "%s is %s.", owner(args[0]), done)
		}),
	}
}

func parsePosition(text string) (int64, error) {
	position, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return 0, cli.Usagef("the position %q is not a whole number", text)
	}
	return position, nil
}

func actionsCommand(a *app) *cobra.Command {
	var limit int
	cmd := &cobra.Command{
		Use:   "actions",
		Short: "List what operators have done, newest first",
		Args:  cobra.NoArgs,
		RunE: a.withAdmin(func(cmd *cobra.Command, _ []string, ops *admin.Admin) error {
			actions, err := ops.Actions(cmd.Context(), limit)
			if err != nil {
				return err
			}
			return printList(a, cmd, map[string]any{"actions": actions}, actions, "No operator has acted yet.",
				"AT,OPERATOR,ACTION,TARGET,COUNT,REASON", func(x admin.Action) []any {
					return []any{x.Database, timestamp(x.At), x.Actor, x.Verb, brief(x.Target), x.Count, x.Reason}
				})
		}),
	}
	cmd.Flags().IntVar(&limit, "limit", 100, "most rows to print")
	return cmd
}
