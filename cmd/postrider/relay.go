package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/telemetry/export"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/relay"
)

type relaySettings struct {
	routeSettings
	config       relay.Config
	listen       string
	archive      []archive.Grant
	retention    *archive.Retention
	drain        bool
	drainTimeout time.Duration
}

func relayCommand(a *app) *cobra.Command {
	s := &a.relay
	cmd := cli.Service(&cobra.Command{
		Use:   "relay",
		Short: "Forward committed messages to a broker, a webhook or standard output",
		Long: `Forward committed messages to a broker, a webhook or standard output.

Run two or more for availability: one leads each route, and another takes over if it stops.`,
		Example: `  postrider relay --db postgres://localhost/app --to nats://localhost:4222 --listen :9464
  postrider relay --db sqlite:outbox.db --to stdout --drain
  postrider relay --config postrider.yaml`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return s.run(cmd.Context(), a) },
	})
	flags := cmd.Flags()
	flags.SortFlags = false
	s.addFlags(flags)
	flags.BoolVar(&s.drain, "drain", false, "forward what is committed and exit, with status 3 if anything is left held")
	flags.DurationVar(&s.drainTimeout, "drain-timeout", 0, "with --drain, fail after this long (default: outlast any outage)")
	flags.StringVar(&s.listen, "listen", "", "`address` on which to serve /healthz, /readyz and /metrics")
	cli.List(flags, &s.archive, "archive-grants", "serve history for gap repair at /archive, to these grants, each with the keys token, tenants and stream-types")
	flags.StringVar(&a.store.ListenURL, "notify-db", "", "direct PostgreSQL `URL` on which to hear of new messages, where --db is a pooler")
	flags.IntVar(&s.config.BatchSize, "batch-size", 0, "most messages in a batch (default 2000, tripled for a quick sink)")
	flags.IntVar(&s.config.BatchBytes, "batch-bytes", 0, "bytes at which a batch ends (default 4 MiB, tripled for a quick sink)")
	flags.DurationVar(&s.config.PollInterval, "poll-interval", 0, "longest wait between reads of an idle log (default 1s, and 300ms on SQLite)")
	flags.DurationVar(&s.config.Lease, "lease", 3*time.Second, "how long a route stays with a process that has gone silent")
	flags.DurationVar(&s.config.MaxBackoff, "max-backoff", 5*time.Second, "longest wait between retries")
	flags.DurationVar(&s.config.PublishTimeout, "publish-timeout", 30*time.Second, "how long the destination may take over one batch")
	flags.DurationVar(&s.config.DatabaseTimeout, "database-timeout", 10*time.Second, "how long the database may leave a statement unanswered")
	flags.DurationVar(&s.config.ShutdownTimeout, "shutdown-timeout", 5*time.Second, "how long to wait for the batch in flight when stopping")
	s.retention = retentionFlags(flags, "retention-")
	return cmd
}

func (s *relaySettings) check() error {
	var problems []error
	require := func(ok bool, text string) {
		if !ok {
			problems = append(problems, errors.New(text))
		}
	}
	require(s.listen != "" || len(s.archive) == 0, "archive-grants needs listen")
	require(s.retention.OlderThan > 0 || len(s.retention.DeliveryOnly) == 0 && !s.retention.Unordered, "retention needs retention-older-than")
	require(s.config.BatchSize >= 0, "batch-size is negative")
	require(s.config.BatchBytes >= 0, "batch-bytes is negative")
	require(s.config.Lease >= 100*time.Millisecond, "lease must be at least 100ms")
	require(s.config.MaxBackoff > 0, "max-backoff must be more than 0")
	require(s.config.PublishTimeout > 0, "publish-timeout must be more than 0")
	require(s.config.DatabaseTimeout > 0, "database-timeout must be more than 0")
	require(s.config.ShutdownTimeout > 0, "shutdown-timeout must be more than 0")
	return errors.Join(problems...)
}

func (s *relaySettings) run(ctx context.Context, a *app) error {
	if err := s.check(); err != nil {
		return cli.WithStatus(cli.ExitUsage, err)
	}
	routes, err := s.open()
	if err != nil {
		return cli.WithStatus(cli.ExitUsage, err)
	}
	defer closeSinks(routes)
	store, err := openExisting(a.db, a.store)
	if err != nil {
		return err
	}
	defer store.Close()
	r, err := relay.New(store, s.config, routes...)
	if err != nil {
		return cli.WithStatus(cli.ExitUsage, err)
	}
	mux := http.NewServeMux()
	if err := s.mountArchive(mux, store); err != nil {
		return cli.Usagef("archive-grants: %w", err)
	}
	stopServing, err := a.monitor(s.listen, mux, r.Ready)
	if err != nil {
		return err
	}
	defer stopServing()
	flushTraces, err := export.Traces(ctx, "postrider")
	if err != nil {
		return cli.WithStatus(cli.ExitUsage, err)
	}
	defer flushTraces()
	if !s.drain {
		return s.serve(ctx, store, r)
	}

	// A service waits for its database, but a script wants to hear of a wrong URL.
	if err := requireMigrated(ctx, store); err != nil {
		return err
	}
	if err := s.drainRoutes(ctx, r); err != nil || s.retention.OlderThan == 0 {
		return err
	}
	pruned, err := archive.Prune(ctx, store, *s.retention)
	slog.Info("pruned", "messages", pruned.Messages, "bytes", pruned.Bytes, "held_back_by", pruned.HeldBackBy)
	return err
}

func (s *relaySettings) drainRoutes(ctx context.Context, r *relay.Relay) error {
	if s.drainTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, s.drainTimeout)
		defer cancel()
	}
	switch err := s.boundShutdown(ctx, r.Drain); {
	case errors.Is(ctx.Err(), context.DeadlineExceeded) && err != nil:
		return fmt.Errorf("not drained within %s: %w", s.drainTimeout, err)
	case errors.Is(err, relay.ErrHeld):
		return cli.WithStatus(cli.ExitUnhealthy, fmt.Errorf("%w; see 'postrider held causes'", err))
	default:
		return err
	}
}

// serve runs the routes, and retention beside them, until ctx ends.
func (s *relaySettings) serve(ctx context.Context, store *outbox.Store, r *relay.Relay) error {
	if s.retention.OlderThan > 0 {
		pruning, stop := context.WithCancel(ctx)
		defer stop()
		go func() {
			// A new route holds retention back only once it has stored its cursor.
			for r.Ready() != nil {
				if !retry.Sleep(pruning, 100*time.Millisecond) {
					return
				}
			}
			_ = archive.KeepPruning(pruning, store, *s.retention, nil) // fails only for what check refuses
		}()
	}
	err := s.boundShutdown(ctx, r.Run)
	if errors.Is(err, errAbandoned) {
		slog.Warn(err.Error())
		return nil
	}
	return err
}

func (s *relaySettings) mountArchive(mux *http.ServeMux, store *outbox.Store) (err error) {
	if len(s.archive) == 0 {
		return nil
	}
	for i, grant := range s.archive {
		if s.archive[i].Token, err = expandVariables(grant.Token); err != nil {
			return err
		}
	}
	handler, err := archive.NewHandler(store, archive.HandlerConfig{Grants: s.archive})
	if err == nil {
		mux.Handle("/archive/", handler)
	}
	return err
}

var errAbandoned = errors.New("stopped without waiting for an unanswered call; any batch in flight will be sent again")

// boundShutdown gives up on a relay that is stuck in a call which cannot be
// cancelled, such as a write to a full pipe. Its cursor is not past that batch.
func (s *relaySettings) boundShutdown(ctx context.Context, run func(context.Context) error) error {
	done := make(chan error, 1)
	go func() { done <- run(ctx) }()
	select {
	case err := <-done:
		if errors.Is(err, outbox.ErrPruned) {
			return fmt.Errorf("%w; see --cross-pruned and 'postrider route skip'", err)
		}
		return err
	case <-ctx.Done():
		slog.Info("stopping")
	}
	select {
	case err := <-done:
		return err
	case <-time.After(s.config.ShutdownTimeout + s.config.Lease + 3*time.Second):
		return errAbandoned
	}
}
