package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
)

func exportCommand(a *app) *cobra.Command {
	var config archive.ExportConfig
	cmd := &cobra.Command{
		Use:   "export [TENANT/TYPE/ID...]",
		Short: "Write history to standard output, as JSON Lines",
		Long:  "Write the events and snapshots of whole streams to standard output, as JSON Lines. With no selection, it writes everything.",
		Example: `  postrider export > history.jsonl
  postrider export --tenant acme --stream-type ticket | gzip > acme.jsonl.gz
  postrider export acme/ticket/42`,
		RunE: a.withStore(func(cmd *cobra.Command, args []string, store *outbox.Store) (err error) {
			if config.Streams, err = parseStreams(args); err != nil {
				return err
			}
			if err := refuseEmpty(cmd, args); err != nil {
				return err
			}
			done, err := archive.Export(cmd.Context(), store, cmd.OutOrStdout(), config)
			if err != nil {
				return err
			}
			cmd.PrintErrf("Exported %s and %s.\n", count(done.Events, "event"), count(done.Snapshots, "snapshot"))
			if done.PrunedStreams > 0 {
				cmd.PrintErrf("Retention had deleted the first versions of %s.\n", count(done.PrunedStreams, "stream"))
			}
			if len(config.Tenants)+len(config.StreamTypes) > 0 && done == (archive.Exported{}) {
				return cli.WithStatus(cli.ExitNotFound, errors.New("the log has nothing that matches"))
			}
			return requireStreams(cmd.Context(), store, config.Streams)
		}),
	}
	cmd.Flags().StringSliceVar(&config.Tenants, "tenant", nil, "only these `tenants`")
	cmd.Flags().StringSliceVar(&config.StreamTypes, "stream-type", nil, "only these stream `types`")
	return cmd
}

// requireStreams keeps an export that lacks a mistyped stream from looking complete.
func requireStreams(ctx context.Context, store *outbox.Store, streams []outbox.Stream) error {
	for _, stream := range streams {
		found := false
		err := store.Fetch(ctx, []outbox.Span{{Stream: stream, From: 1, To: 1}}, func([]outbox.Message) error {
			found = true
			return nil
		})
		if err == nil && !found {
			return cli.WithStatus(cli.ExitNotFound, fmt.Errorf("the log has no stream %q", stream))
		} else if err != nil && !errors.Is(err, outbox.ErrPruned) {
			return err
		}
	}
	return nil
}
