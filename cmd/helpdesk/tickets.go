package main

import (
	"crypto/sha256"
	"log/slog"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/tickets"
)

func ticketsCommand(db *cli.Database) *cobra.Command {
	var web server
	var archiveToken string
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
			routes := web.routes(store, func(tenant string) http.Handler { return tickets.NewHandler(repository, tenant, slog.Default()) })
			if archiveToken != "" {
				grant := archive.Grant{Token: archiveToken, Tenants: []string{archive.All}, StreamTypes: []string{tickets.StreamType}}
				history, err := archive.NewHandler(store, archive.HandlerConfig{Grants: []archive.Grant{grant}})
				if err != nil {
					return cli.Usagef("archive-token: %w", err)
				}
				if web.tenants[sha256.Sum256([]byte(archiveToken))] != "" {
					return cli.Usagef("archive-token is also a tenant's token, which would show that tenant the others' tickets")
				}
				routes.Handle("/archive/", history)
			}
			if err := migrateWhenUp(cmd.Context(), repository.Migrate); err != nil {
				return err
			}
			return web.serve(cmd.Context(), cmd.Name(), routes)
		},
	})
	web.addFlags(cmd.Flags(), "127.0.0.1:8080")
	cmd.Flags().StringVar(&archiveToken, "archive-token", "", "serve every ticket's events at /archive to the bearer of this `token`")
	return cmd
}
