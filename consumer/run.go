package consumer

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// pulseEvery is how often Run says that it is alive, and looks for work that
// other processes and operators have made due.
const pulseEvery = time.Second

// A signal tells a loop that there may be work. Signals do not queue.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Run consumes from the sources, if any, and does the work that no message
// prompts, until ctx ends; then it returns nil. It outlasts any outage. A
// consumer that is fed in another way, by a relay or a Watermill router, still
// needs Run for its retries, effects and repairs.
func (c *Consumer) Run(ctx context.Context, sources ...outbox.Source) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, source := range sources {
		group.Go(func() error { return source.Deliver(ctx, c) })
	}
	loop := func(work string, due signal, do func(context.Context) error, nextTry string, args ...any) signal {
		group.Go(func() error { return c.loop(ctx, work, due, do, nextTry, args) })
		return due
	}
	loop("retry", c.heldDue, c.workOffHeld, `SELECT min(next_try) - {now} FROM postrider.held WHERE owner = $1 AND next_try IS NOT NULL`, string(c.owner))
	loop("repair", c.gapsDue, c.workOffGaps, `SELECT min(next_try) - {now} FROM postrider.gaps WHERE consumer = $1 AND $2
		AND NOT (SELECT paused FROM postrider.consumers WHERE name = $1)`, c.config.Name, c.config.Archive != nil)
	compareDue := loop("compare heads", newSignal(), c.whenDue("compared_at", c.config.CompareInterval, c.compareHeads), "")
	expiryDue := loop("expire the inbox", newSignal(), c.whenDue("expired_at", c.expiryInterval(), c.expireInbox), "")
	rebuildDue := loop("rebuild", newSignal(), c.takeRebuild, "")
	group.Go(func() error { return c.pulse(ctx, compareDue, expiryDue, rebuildDue) })
	return c.named(group.Wait())
}

// Drain does the retries, effects, repairs and discards that are due now, and returns.
func (c *Consumer) Drain(ctx context.Context) error {
	for {
		before := c.Stats()
		err := c.register(ctx)
		if err == nil {
			err = cmp.Or(c.workOffGaps(ctx), c.workOffHeld(ctx)) // both, even if the archive is away
		}
		if err != nil || c.Stats() == before {
			return c.named(err)
		}
	}
}

// loop does work when signalled, and again after the microseconds that the query
// nextTry gives, if any.
func (c *Consumer) loop(ctx context.Context, work string, due signal, do func(context.Context) error, nextTry string, args []any) error {
	var timer <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-due:
		case <-timer:
		}
		var wait sql.NullInt64
		err := do(ctx)
		if err == nil && nextTry != "" {
			err = c.db.View(ctx, func(tx *sqldb.Tx) error { return tx.Row(nextTry, args...).Scan(&wait) })
		}
		c.report(ctx, work, err)
		if timer = nil; wait.Valid {
			timer = time.After(max(time.Duration(wait.Int64)*time.Microsecond, 5*time.Millisecond))
		}
	}
}

func (c *Consumer) expiryInterval() time.Duration { return c.config.InboxRetention / 8 }

// whenDue makes work run in only one process each interval.
func (c *Consumer) whenDue(column string, interval time.Duration, work func(context.Context) error) func(context.Context) error {
	return func(ctx context.Context) error {
		claimed, err := c.db.Exec(ctx, `UPDATE postrider.consumers SET `+column+` = {now} WHERE name = $1 AND `+column+` <= {now} - $2`,
			c.config.Name, interval.Microseconds())
		if err != nil || claimed == 0 {
			return err
		}
		return work(ctx)
	}
}

// pulse is all that an idle consumer does: two short transactions a second.
func (c *Consumer) pulse(ctx context.Context, compareDue, expiryDue, rebuildDue signal) error {
	counted := c.Stats().Applied
	for alive := true; alive; alive = retry.Sleep(ctx, pulseEvery) {
		applied := c.Stats().Applied
		var paused bool
		due := [4]bool{}
		err := c.register(ctx)
		if err == nil {
			err = c.advertise(ctx, rebuildDue)
		}
		if err == nil {
			err = c.db.Update(ctx, func(tx *sqldb.Tx) error {
				return tx.Row(`
					UPDATE postrider.consumers SET seen_at = {now}, rate = `+sqldb.Rate("seen_at", "$2")+`
					WHERE name = $1 RETURNING paused OR EXISTS (SELECT 1 FROM postrider.rebuilds WHERE consumer = $1 AND fill AND `+underWay+`),
						EXISTS (SELECT 1 FROM postrider.held WHERE owner = $3 AND next_try <= {now} + $5)
							OR EXISTS (SELECT 1 FROM postrider.held WHERE owner = $3 AND reason = 'unhandled' AND type = ANY($4)),
						EXISTS (SELECT 1 FROM postrider.gaps WHERE consumer = $1 AND next_try <= {now} + $5 AND ($6 OR skip <> '')),
						$6 AND compared_at <= {now} - $7, expired_at <= {now} - $8`,
					c.config.Name, applied-counted, string(c.owner), c.known, pulseEvery.Microseconds(), c.config.Archive != nil,
					c.config.CompareInterval.Microseconds(), c.expiryInterval().Microseconds()).Scan(&paused, &due[0], &due[1], &due[2], &due[3])
			})
		}
		switch {
		case errors.Is(err, errGateChanged), errors.Is(err, ErrOutdated):
			return err
		case errors.Is(err, sql.ErrNoRows):
			c.startedAt.Store(nil) // lost in a restore: register again
		case err == nil:
			counted = applied
		}
		c.report(ctx, "pulse", err)
		for i, work := range []signal{c.heldDue, c.gapsDue, compareDue, expiryDue} {
			if due[i] && !paused {
				work.send()
			}
		}
	}
	return nil
}
