package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/admin/console"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/reporting"
)

// serve is demo --serve.
func (d *demo) serve(ctx context.Context) error {
	listener, err := listen(d.listen)
	if err != nil {
		return err
	}
	defer listener.Close()
	databases := []admin.Database{{Store: d.ticketsStore}}
	if d.reportingStore != d.ticketsStore {
		databases = []admin.Database{{Name: "tickets.db", Store: d.ticketsStore}, {Name: "reporting.db", Store: d.reportingStore}}
	}
	ops, err := admin.New(databases...)
	if err != nil {
		return err
	}
	token := rand.Text()
	web, err := console.New(ops, console.Config{Token: token})
	if err != nil {
		return err
	}
	planted, err := d.plantFaults(ctx)
	if err != nil {
		return err
	}
	config := reporting.Config()
	config.Handlers = append(config.Handlers, planted.handler())
	config.Archive = &stubbornArchive{d.ticketsStore, ops, planted.lost, time.Now()}
	reports, err := d.newReports(ctx, config)
	if err != nil {
		return err
	}
	routes, err := d.relay(demoRoute(reports), planted.route(reports))
	if err != nil {
		return err
	}
	if err := d.printFaults(planted, fmt.Sprintf("http://%s/?token=%s", listener.Addr(), token)); err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return serveOn(ctx, listener, web) })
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

func (d *demo) printFaults(planted *faults, link string) error {
	fmt.Fprint(d.out, "Traffic flows until you press Ctrl-C. Three tickets are stuck at version 2:\n\n")
	table := cli.NewTable(d.out, "STREAM", "FAILURE", "REMEDY")
	table.Row(planted.flaky, "a handler gave up", "retry the dead letter")
	table.Row(planted.malformed, "a malformed payload", "discard the dead letter")
	table.Row(planted.lost, "a gap: the broker lost it", "retry the gap, or skip it")
	if err := table.Flush(); err != nil {
		return err
	}
	setUp := "POSTRIDER_DB=URL" // which may hold a password
	if d.dir != "" {
		setUp = fmt.Sprintf("POSTRIDER_DB='sqlite:%s' POSTRIDER_ALSO_DB='sqlite:%s'", filepath.Join(d.dir, "tickets.db"), filepath.Join(d.dir, "reporting.db"))
	}
	_, err := fmt.Fprintf(d.out, "\nOpen the console:\n  %s\n\nOr, in another terminal:\n  export %s\n  postrider status\n\n", link, setUp)
	return err
}
