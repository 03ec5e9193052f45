package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
	"github.com/postrider/postrider/reporting"
	"github.com/postrider/postrider/tickets"
)

type demo struct {
	count   uint
	seed    uint64
	serving bool
	listen  string

	out io.Writer
	// The stores are the same one if --db is given.
	ticketsStore, reportingStore *outbox.Store
	dir                          string // of the temporary files, if any
	traffic
}

func demoCommand(db *cli.Database) *cobra.Command {
	var d demo
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Run tickets through the outbox, the relay and the consumer, and check the report",
		Long: `Run tickets through the outbox, the relay and the consumer, and check the report.

It uses temporary SQLite files unless --db is given, and there adds tickets for tenants
whose names start with "demo-". It exits with 0 only if the report matches the tickets.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if d.count < 2 {
				return cli.Usagef("tickets must be at least 2")
			}
			d.out = cmd.OutOrStdout()
			defer d.closeStores()
			if err := d.openStores(*db); err != nil {
				return err
			}
			d.traffic = traffic{tickets.NewRepository(d.ticketsStore), rand.New(rand.NewPCG(d.seed, 0))}
			if err := d.tickets.Migrate(cmd.Context()); err != nil {
				return err
			}
			if d.serving {
				return d.serve(cmd.Context())
			}
			return d.run(cmd.Context())
		},
	}
	cmd.Flags().UintVar(&d.count, "tickets", 400, "how many tickets to open")
	cmd.Flags().Uint64Var(&d.seed, "seed", 1, "seed of the tickets' lives and of the disorder")
	cmd.Flags().BoolVar(&d.serving, "serve", false, "keep traffic flowing, with planted failures to find, and serve the console")
	cmd.Flags().StringVar(&d.listen, "listen", "127.0.0.1:0", "`address` of the console, with --serve; port 0 is any free one")
	return cmd
}

func (d *demo) openStores(db cli.Database) (err error) {
	if db.URL != "" {
		d.ticketsStore, err = db.Open()
		d.reportingStore = d.ticketsStore
		return err
	}
	if d.dir, err = os.MkdirTemp("", "helpdesk-"); err != nil {
		return err
	}
	db.URL = "sqlite:" + filepath.Join(d.dir, "tickets.db")
	if d.ticketsStore, err = db.Open(); err != nil {
		return err
	}
	db.URL = "sqlite:" + filepath.Join(d.dir, "reporting.db")
	d.reportingStore, err = db.Open()
	return err
}

func (d *demo) closeStores() {
	for _, store := range []*outbox.Store{d.ticketsStore, d.reportingStore} {
		if store != nil {
			_ = store.Close()
		}
	}
	_ = os.RemoveAll(d.dir)
}

func (d *demo) newReports(ctx context.Context, config consumer.Config) (*reporting.Reports, error) {
	reports, err := reporting.New(d.reportingStore, config)
	if err != nil {
		return nil, err
	}
	return reports, reports.Migrate(ctx)
}

func (d *demo) run(ctx context.Context) error {
	reports, err := d.newReports(ctx, reporting.Config())
	if err != nil {
		return err
	}
	fmt.Fprintf(d.out, "Running %d tickets for %d tenants on %s: command -> outbox -> relay -> consumer -> report\n\n",
		d.count, len(demoTenants), d.ticketsStore.Dialect())

	var last tickets.State
	deliveries := cli.NewTable(d.out, "DELIVERY", "APPLIED", "DUPLICATE", "HELD", "EVENTS/S")
	for _, stretch := range []struct {
		name  string
		count uint
		sink  outbox.Sink
	}{
		{"in order", d.count / 2, reports},
		{"duplicated and shuffled", d.count - d.count/2, disorder{reports, d.random}},
	} {
		for range stretch.count {
			if last, err = d.lifecycle(ctx, d.pastClock()); err != nil {
				return err
			}
		}
		before, began := reports.Stats(), time.Now()
		if err := cmp.Or(d.drain(ctx, stretch.sink), reports.Drain(ctx)); err != nil {
			return err
		}
		after := reports.Stats()
		applied := after.Applied - before.Applied
		deliveries.Row(stretch.name, applied, after.Duplicates-before.Duplicates, after.Held-before.Held, int(float64(applied)/time.Since(began).Seconds()))
	}
	if err := errors.Join(d.printEvent(ctx, last.Stream()), deliveries.Flush(), d.printReport(ctx, reports)); err != nil {
		return err
	}

	total := 0
	for _, tenant := range demoTenants {
		n, failure := check(ctx, d.tickets, reports, tenant)
		total, err = total+n, errors.Join(err, failure)
	}
	if err != nil {
		return fmt.Errorf("the report does not match the tickets:\n%w", err)
	}
	_, err = fmt.Fprintf(d.out, "\nOK: the report matches all %d tickets.\n", total)
	return err
}

func (d *demo) drain(ctx context.Context, sink outbox.Sink) error {
	r, err := d.relay(demoRoute(sink))
	if err != nil {
		return err
	}
	return r.Drain(ctx)
}

func (d *demo) relay(routes ...relay.Route) (*relay.Relay, error) {
	return relay.New(d.ticketsStore, relay.Config{Logger: slog.New(warningsOnly{slog.Default().Handler()})}, routes...)
}

func demoRoute(sink outbox.Sink) relay.Route {
	return relay.Route{Name: "demo", Streams: outbox.Selection{Tenants: demoTenants, StreamTypes: []string{tickets.StreamType}}, Sink: sink}
}

// warningsOnly keeps the relay's routine news out of the demo's output.
type warningsOnly struct{ slog.Handler }

func (h warningsOnly) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= slog.LevelWarn && h.Handler.Enabled(ctx, level)
}

func (h warningsOnly) WithAttrs(attrs []slog.Attr) slog.Handler {
	return warningsOnly{h.Handler.WithAttrs(attrs)}
}

// disorder is a bad broker: it repeats a quarter of each batch, shuffles it all,
// and delivers it in pieces.
type disorder struct {
	next   outbox.Sink
	random *rand.Rand
}

// KeepsOrder has the relay hand over whole streams, so that there is an order to spoil.
func (disorder) KeepsOrder() bool { return true }

func (d disorder) Publish(ctx context.Context, batch []outbox.Message) []error {
	messages := slices.Clone(batch)
	for range len(batch)/4 + 1 {
		messages = append(messages, pick(d.random, batch))
	}
	d.random.Shuffle(len(messages), func(i, j int) { messages[i], messages[j] = messages[j], messages[i] })
	for piece := range slices.Chunk(messages, len(messages)/8+1) {
		if err := cmp.Or(d.next.Publish(ctx, piece)...); err != nil {
			return outbox.FailAll(len(batch), err)
		}
	}
	return nil
}

func (d *demo) printEvent(ctx context.Context, stream outbox.Stream) error {
	return d.ticketsStore.Fetch(ctx, []outbox.Span{{Stream: stream, From: 1, To: 1}}, func(messages []outbox.Message) error {
		m := messages[0]
		_, err := fmt.Fprintf(d.out, "One event, as the outbox holds it (%s, version %d of %s, id %s):\n%s\n\n", m.Type, m.Version, m.Stream, m.ID, m.Payload)
		return err
	})
}

func (d *demo) printReport(ctx context.Context, reports *reporting.Reports) error {
	fmt.Fprintln(d.out)
	table := cli.NewTable(d.out, "TENANT", "OPEN", "IN PROGRESS", "RESOLVED", "CLOSED", "UNASSIGNED")
	for _, tenant := range demoTenants {
		statuses, err := reports.CountByStatus(ctx, tenant)
		if err != nil {
			return err
		}
		assignees, err := reports.CountByAssignee(ctx, tenant)
		if err != nil {
			return err
		}
		table.Row(tenant, statuses["open"], statuses["in_progress"], statuses["resolved"], statuses["closed"], assignees[""])
	}
	days, err := reports.Days(ctx, demoTenants[0], time.Now().AddDate(0, 0, -7).Format(time.DateOnly), "")
	if err := cmp.Or(err, table.Flush()); err != nil {
		return err
	}
	fmt.Fprintln(d.out)
	table = cli.NewTable(d.out, "TENANT", "DAY", "OPENED", "CLOSED")
	for _, day := range days {
		table.Row(day.Tenant, day.Date, day.Opened, day.Closed)
	}
	return table.Flush()
}
