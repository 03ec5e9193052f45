package main

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/reporting"
)

// serve is demo --serve. Its consumer has no archive, which would repair the
// planted gap before anyone saw it.
func (d *demo) serve(ctx context.Context) error {
	planted, err := d.plantFaults(ctx)
	if err != nil {
		return err
	}
	config := reporting.Config()
	config.Handlers = append(config.Handlers, planted.handler())
	reports, err := reporting.New(d.reportingStore, config)
	if err != nil {
		return err
	}
	if err := reports.Migrate(ctx); err != nil {
		return err
	}
	routes, err := d.relay(demoRoute(reports), planted.route(reports))
	if err != nil {
		return err
	}
	if err := d.printFaults(planted); err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return reports.Run(ctx) })
	group.Go(func() error { return routes.Run(ctx) })
	group.Go(func() error {
		for retry.Sleep(ctx, time.Duration(d.random.IntN(400))*time.Millisecond) {
			if _, err := d.lifecycle(ctx, time.Now); err != nil && ctx.Err() == nil {
				slog.Warn("a command failed", "error", err)
			}
		}
		return nil
	})
	return group.Wait()
}

func (d *demo) printFaults(planted *faults) error {
	fmt.Fprint(d.out, "Traffic flows until you press Ctrl-C. Three tickets are stuck at version 2:\n\n")
	table := cli.NewTable(d.out, "STREAM", "FAILURE", "REMEDY")
	table.Row(planted.flaky, "a handler gave up", "retry the dead letter")
	table.Row(planted.malformed, "a malformed payload", "discard the dead letter")
	table.Row(planted.lost, "a gap: the broker lost it", "skip the gap, or rewind the route "+faultTenant)
	if err := table.Flush(); err != nil {
		return err
	}
	database := "URL" // which may hold a password
	if d.dir != "" {
		database = "sqlite:" + filepath.Join(d.dir, "reporting.db")
		fmt.Fprintf(d.out, "\nThe outbox and the routes are in sqlite:%s", filepath.Join(d.dir, "tickets.db"))
	}
	_, err := fmt.Fprintf(d.out, "\nIn a terminal, start with: postrider status --db %s\n", database)
	return err
}
