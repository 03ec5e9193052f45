package main

import (
	"context"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
)

func routeCommand(a *app) *cobra.Command {
	var reason string
	cmd := &cobra.Command{Use: "route", Short: "Pause, resume, rewind or remove a route"}
	cmd.AddCommand(pauseCommands(a, admin.RouteOwner)...)
	rewind := moveCommand(a, "rewind NAME POSITION", "Send again everything after a position; 0 is the beginning", "rewound", (*admin.Admin).Rewind)
	skip := moveCommand(a, "skip NAME POSITION --reason TEXT", "Pass over, for good, every message up to a position", "moved forwards",
		func(ops *admin.Admin, ctx context.Context, route string, position int64) error {
			return ops.SkipTo(ctx, route, position, reason)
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

func moveCommand(a *app, use, short, done string, move func(*admin.Admin, context.Context, string, int64) error) *cobra.Command {
	return controlCommand(a, admin.RouteOwner, use, short, done, 2, func(ctx context.Context, ops *admin.Admin, args []string) error {
		position, err := strconv.ParseInt(args[1], 10, 64)
		if err != nil {
			return cli.Usagef("the position %q is not a whole number", args[1])
		}
		return move(ops, ctx, args[0], position)
	})
}
