package relay

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// standbyPoll is how often a process that does not lead asks for the lease.
const standbyPoll = 250 * time.Millisecond

// forever is the goal of a route that is not draining.
const forever = math.MaxInt64

// A runner is one process's part in a route: it stands by, and leads when it can.
type runner struct {
	Route
	config  Config
	store   *outbox.Store
	db      sqldb.DB
	owner   held.Owner
	self    string
	log     *slog.Logger
	backoff retry.Backoff
	health  health

	registered bool
	// goal is the position up to which Drain forwards.
	goal int64
	// furthest outlives a term, so that lost commits are noticed even when the
	// saved cursor was lost with them.
	furthest outbox.Cursor
}

func newRunner(store *outbox.Store, config Config, route Route) *runner {
	host, _ := os.Hostname()
	r := &runner{Route: route, config: config, store: store, db: sqldb.Of(store).WithTimeout(config.DatabaseTimeout),
		owner: held.Route(route.Name), self: fmt.Sprintf("%s/%d/%.6s", host, os.Getpid(), rand.Text()),
		log:     config.Logger.With("route", route.Name),
		backoff: retry.Backoff{Min: min(retry.Outage.Min, config.MaxBackoff), Max: config.MaxBackoff}}
	r.health.log = r.log
	r.health.reset(errNotRunning)
	return r
}

func (r *runner) run(ctx context.Context, drain bool) (err error) {
	defer func() { r.health.reset(cmp.Or(err, errNotRunning)) }()
	r.registered = false
	for failures := 0; ctx.Err() == nil; {
		err := r.turn(ctx, drain)
		switch {
		case errors.Is(err, errDrained):
			return r.checkNothingHeld(ctx)
		case needsOperator(err), drain && (errors.Is(err, errPaused) || errors.Is(err, sqldb.ErrNotMigrated)):
			r.log.Error("stopped", "error", err)
			return err
		case ctx.Err() != nil, errors.Is(err, errDeposed):
		case err == nil || errors.Is(err, errPaused):
			failures = 0
			retry.Sleep(ctx, standbyPoll)
		default:
			failures++
			r.health.report(partLease, err)
			retry.Sleep(ctx, r.backoff.Delay(failures, nil))
		}
	}
	if drain {
		return errors.Join(ctx.Err(), r.health.problem())
	}
	return nil
}

func needsOperator(err error) bool {
	return errors.Is(err, ErrNoRoute) || outbox.IsPermanent(err)
}

// turn asks for the lease once, and leads for as long as it is kept.
func (r *runner) turn(ctx context.Context, drain bool) error {
	if !r.registered {
		if err := r.register(ctx, drain); err != nil {
			return err
		}
	}
	lease, err := r.acquire(ctx)
	if err == nil && lease.epoch == 0 {
		err = r.checkFurthest(ctx)
	}
	if err == nil || errors.Is(err, errPaused) {
		r.health.report(partRoute, nil)
		r.health.report(partLease, nil)
	}
	r.health.forgetTerm()
	switch {
	case err != nil:
		return err
	case lease.epoch != 0:
		return r.lead(ctx, lease)
	case drain:
		return r.checkDrainedByLeader(ctx, lease.cursor)
	}
	return nil
}

func (r *runner) newReader(from outbox.Cursor, batchSize int) *outbox.Reader {
	return r.store.NewReader(from, outbox.ReaderConfig{BatchSize: batchSize, BatchBytes: r.config.BatchBytes,
		PollInterval: r.config.PollInterval, Timeout: r.config.DatabaseTimeout, CrossPruned: r.CrossPruned})
}

func (r *runner) selects(m *outbox.Message) bool { return !m.Imported && r.Streams.Contains(m.Stream) }

func (r *runner) checkDrainedByLeader(ctx context.Context, saved outbox.Cursor) error {
	reader := r.newReader(saved, 1)
	defer reader.Close()
	next, err := reader.Next(ctx)
	if err == nil && (len(next.Messages) == 0 || next.Messages[0].Position > r.goal) {
		return errDrained
	}
	return err
}

func (r *runner) checkNothingHeld(ctx context.Context) error {
	return r.onPrimary(ctx, func(tx *sqldb.Tx) error {
		holds, err := r.owner.Any(tx)
		if holds {
			return ErrHeld
		}
		return err
	})
}
