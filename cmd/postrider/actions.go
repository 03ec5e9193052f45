package main

import (
	"github.com/spf13/cobra"

	"github.com/postrider/postrider/admin"
)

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
