package main

import (
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/time/rate"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/tickets"
)

func backfillCommand(db *cli.Database) *cobra.Command {
	sometimes := rate.Sometimes{Interval: 5 * time.Second}
	config := archive.BackfillConfig{Progress: func(p archive.BackfillProgress) {
		sometimes.Do(func() { slog.Info("backfilling", "last_id", p.LastKey, "rows", p.Rows, "baselines", p.Appended) })
	}}
	cmd := &cobra.Command{
		Use:   "backfill",
		Short: "Append a baseline event for each ticket that has no events",
		Long: `Append a baseline event for each ticket that has no events: a row with version 0.

It is safe beside the running service. If it is stopped, it goes on from there the next time.`,
		Example: "  helpdesk backfill --db postgres://localhost/tickets --rate 20000",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if config.RowsPerSecond < 1 {
				return cli.Usagef("rate must be at least 1")
			}
			store, err := db.Open()
			if err != nil {
				return err
			}
			defer store.Close()
			done, err := tickets.NewRepository(store).Backfill(cmd.Context(), config)
			if err != nil {
				return err
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "Backfill %q is complete: over all its runs it read %d tickets and appended %d baselines.\n", config.Name, done.Rows, done.Appended)
			return err
		},
	}
	cmd.Flags().IntVar(&config.RowsPerSecond, "rate", 5000, "most rows a second")
	cmd.Flags().StringVar(&config.Name, "name", "tickets", "`name` under which progress is saved; a new one starts from the first row")
	return cmd
}
