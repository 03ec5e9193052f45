package main

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/outbox/connect"
	"github.com/postrider/postrider/relay"
	"github.com/postrider/postrider/reporting"
	"github.com/postrider/postrider/transport"
)

type reportingService struct {
	web                      server
	from, outboxURL          string
	archiveURL, archiveToken string
}

func reportingCommand(db *cli.Database) *cobra.Command {
	var s reportingService
	cmd := cli.Service(&cobra.Command{
		Use:   "reporting",
		Short: "Consume the ticket events, and serve the reports",
		Example: `  export POSTRIDER_TOKENS=acme=$TOKEN
  helpdesk reporting --db sqlite:reporting.db --outbox sqlite:tickets.db
  helpdesk reporting --db postgres://localhost/reporting --from nats://localhost:4222`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return s.run(cmd.Context(), db) },
	})
	flags := cmd.Flags()
	s.web.addFlags(flags, "127.0.0.1:8081")
	flags.StringVar(&s.from, "from", "", "`URL` of the broker that a relay sends the events to")
	flags.StringVar(&s.outboxURL, "outbox", "", "`URL` of the tickets database, for repairing gaps and, with no --from, for the events")
	flags.StringVar(&s.archiveURL, "archive", "", "`URL` of the tickets service's /archive, for repairing gaps")
	flags.StringVar(&s.archiveToken, "archive-token", "", "bearer `token` for --archive")
	return cmd
}

func (s *reportingService) run(ctx context.Context, db *cli.Database) error {
	if err := s.web.readTokens(); err != nil {
		return err
	}
	store, err := db.Open()
	if err != nil {
		return err
	}
	defer store.Close()

	config := reporting.Config()
	var source outbox.Source
	if s.outboxURL != "" {
		origin, err := connect.Open(s.outboxURL, outbox.Config{Schema: db.Schema})
		if err != nil {
			return cli.Usagef("outbox: %w", err)
		}
		defer origin.Close()
		config.Archive = origin
		source = relay.Source(origin, relay.Config{}, relay.Route{Name: config.Name, Streams: config.Streams})
	}
	if s.archiveURL != "" {
		if config.Archive, err = archive.NewClient(s.archiveURL, archive.ClientConfig{Token: s.archiveToken}); err != nil {
			return cli.Usagef("--archive or --archive-token: %w", err)
		}
	}
	if s.from != "" {
		if source, err = transport.OpenSource(s.from, config.Name, []string{reporting.StreamType}, nil); err != nil {
			return cli.Usagef("from: %w", err)
		}
	}
	if source == nil {
		return cli.Usagef("no source of events: give a broker as --from, or the tickets database as --outbox")
	}
	if config.Archive == nil {
		slog.Warn("with neither --archive nor --outbox, an event that the broker loses cannot be fetched again")
	}

	reports, err := reporting.New(store, config)
	if err == nil {
		err = migrateWhenUp(ctx, reports.Migrate)
	}
	if err != nil {
		return fmt.Errorf("the reporting database: %w", err)
	}
	routes := s.web.routes(store, func(tenant string) http.Handler { return reporting.NewHandler(reports, tenant, slog.Default()) })
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return reports.Run(ctx, source) })
	group.Go(func() error { return s.web.serve(ctx, config.Name, routes) })
	return group.Wait()
}
