package relay

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"math"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// resignTimeout bounds the last write of a term, and so the end of a shutdown.
const resignTimeout = 2 * time.Second

// The ordinary ends of a term.
var (
	errDeposed = errors.New("another process has taken the lease, or the route was rewound")
	errLapsed  = errors.New("the lease could not be renewed in time")
	errPaused  = errors.New("the route is paused")
	errDrained = errors.New("the route is drained")
)

// A lease is the right to lead a route. Its epoch fences every write, so a
// leader that froze and woke can repeat a publish but change nothing.
type lease struct {
	epoch  int64 // 0 if another process leads
	cursor outbox.Cursor
}

// register creates the route if it is new. It runs once, so that a route which an
// operator removes is not made again and sent from the beginning.
func (r *runner) register(ctx context.Context, drain bool) error {
	var known bool
	err := r.onPrimary(ctx, func(tx *sqldb.Tx) error {
		return tx.Row(`SELECT EXISTS (SELECT 1 FROM postrider.routes WHERE name = $1),
			coalesce((SELECT max(position) FROM postrider.messages), 0)`, r.Name).Scan(&known, &r.goal)
	})
	if !drain {
		r.goal = forever
	}
	var start outbox.Cursor
	if err == nil && !known && r.StartAtEnd {
		start, err = r.store.CursorAt(ctx, math.MaxInt64)
	}
	if err == nil && !known {
		_, err = r.db.Exec(ctx, `INSERT INTO postrider.routes (name, selection, cursor, position, settled, skipped_to)
			VALUES ($1, $2, $3, $4, $5, $4) ON CONFLICT DO NOTHING`, r.Name, r.selectionJSON(), encode(start), start.Position(), start.Settled())
	}
	r.registered = err == nil
	return err
}

// onPrimary runs a read that a replica must not answer, as it could be stale. A
// replica refuses a transaction that may write, and its connection is dropped.
func (r *runner) onPrimary(ctx context.Context, fn func(*sqldb.Tx) error) error {
	if r.db.IsPostgres() {
		return r.db.Update(ctx, fn)
	}
	return r.db.View(ctx, fn)
}

func (r *runner) selectionJSON() string {
	text, _ := json.Marshal(r.Streams) // strings always encode
	return string(text)
}

func (r *runner) acquire(ctx context.Context) (l lease, err error) {
	var free, paused bool
	var cursor []byte
	err = r.onPrimary(ctx, func(tx *sqldb.Tx) error {
		// Only a drain needs the cursor while it stands by, and it can be large.
		return tx.Row(`SELECT lease_until <= {now} OR leader = $2, paused, CASE WHEN $3 THEN cursor END
			FROM postrider.routes WHERE name = $1`, r.Name, r.self, r.goal != forever).Scan(&free, &paused, &cursor)
	})
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return l, ErrNoRoute
	case err != nil:
		return l, err
	case paused:
		return l, errPaused
	case free:
		// A stop must not cut the commit short, or nobody would know to free the lease.
		ctx, cancel := outlive(ctx, resignTimeout)
		defer cancel()
		err = r.db.Update(ctx, func(tx *sqldb.Tx) error {
			if err := tx.Guard(r.config.Lease); err != nil {
				return err
			}
			err := tx.Row(`UPDATE postrider.routes SET epoch = epoch + 1, leader = $2, lease_until = {now} + $3, selection = $4
				WHERE name = $1 AND NOT paused AND (lease_until <= {now} OR leader = $2) RETURNING epoch, cursor`,
				r.Name, r.self, r.config.Lease.Microseconds(), r.selectionJSON()).Scan(&l.epoch, &cursor)
			if errors.Is(err, sql.ErrNoRows) {
				return nil // another process was quicker
			}
			return err
		})
	}
	if err == nil && cursor != nil {
		err = outbox.Permanent(l.cursor.UnmarshalBinary(cursor))
	}
	return l, err
}

// fenced runs fn in a transaction that commits only while this term's epoch
// stands, and renews the lease with it.
func (t *term) fenced(ctx context.Context, fn func(*sqldb.Tx) error) error {
	err := t.db.Update(ctx, func(tx *sqldb.Tx) error {
		if err := tx.Guard(t.config.Lease); err != nil {
			return err
		}
		var paused bool
		err := tx.Row(`UPDATE postrider.routes SET lease_until = {now} + $4, error = $5
			WHERE name = $1 AND epoch = $2 AND leader = $3 RETURNING paused`,
			t.Name, t.epoch, t.self, t.config.Lease.Microseconds(), held.ErrorText(t.health.problem())).Scan(&paused)
		switch {
		case errors.Is(err, sql.ErrNoRows):
			t.abandon(errDeposed)
			return errDeposed
		case err != nil:
			return err
		case paused:
			t.stop(errPaused)
		}
		return fn(tx)
	})
	if err == nil {
		t.lapse.Reset(t.config.Lease)
	}
	return err
}

// lapsed ends a term that has had no write commit for a whole lease.
func (t *term) lapsed() {
	t.health.report(partLease, errLapsed)
	t.abandon(errLapsed)
}

func (t *term) keepLease() {
	for retry.Sleep(t.working, min(t.config.Lease/3, time.Second)) {
		err := t.fenced(t.working, func(*sqldb.Tx) error { return nil })
		if t.working.Err() == nil {
			t.health.report(partLease, err)
		}
	}
}

// resign saves the cursor and frees the lease, so that a standby takes over at once.
func (t *term) resign(ctx context.Context, cause error) {
	if errors.Is(cause, errDeposed) {
		return
	}
	problem := ""
	if needsOperator(cause) {
		problem = held.ErrorText(cause)
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), resignTimeout)
	defer cancel()
	err := t.fenced(ctx, func(tx *sqldb.Tx) error {
		if err := t.saveCursor(tx); err != nil && !errors.Is(err, outbox.ErrLogRewound) {
			return err
		}
		_, err := tx.Exec(`UPDATE postrider.routes SET leader = '', lease_until = 0, error = $2 WHERE name = $1`, t.Name, problem)
		return err
	})
	if err != nil && !errors.Is(err, errDeposed) {
		t.log.Warn("could not free the lease, which will lapse", "error", err)
	}
}
