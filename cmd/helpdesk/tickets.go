package main

import (
	"log/slog"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/tickets"
)

func ticketsCommand(db *cli.Database) *cobra.Command {
	var web server
	cmd := cli.Service(&cobra.Command{
		Use:     "tickets",
		Short:   "Serve the commands, which append events to the outbox",
		Example: `  POSTRIDER_TOKENS=acme=$TOKEN helpdesk tickets --db sqlite:tickets.db`,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := web.readTokens(); err != nil {
				return err
			}
			store, err := db.Open()
			if err != nil {
				return err
			}
			defer store.Close()
			repository := tickets.NewRepository(store)
			if err := repository.Migrate(cmd.Context()); err != nil {
				return err
			}
			routes := web.routes(store, func(tenant string) http.Handler { return tickets.NewHandler(repository, tenant, slog.Default()) })
			return web.serve(cmd.Context(), routes)
		},
	})
	web.addFlags(cmd.Flags(), "127.0.0.1:8080")
	return cmd
}
