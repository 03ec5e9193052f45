package relay

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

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
	err := r.db.View(ctx, func(tx *sqldb.Tx) error {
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
		_, err = r.db.Exec(ctx, `INSERT INTO postrider.routes (name, selection, cursor, position, settled)
			VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING`, r.Name, r.selectionJSON(), encode(start), start.Position(), start.Settled())
	}
	r.registered = err == nil
	return err
}

func (r *runner) selectionJSON() string {
	text, _ := json.Marshal(r.Streams) // strings always encode
	return string(text)
}

func encode(cursor outbox.Cursor) []byte {
	data, _ := cursor.MarshalBinary() // never fails
	return data
}

func (r *runner) acquire(ctx context.Context) (l lease, err error) {
	var free, paused bool
	var cursor []byte
	err = r.db.View(ctx, func(tx *sqldb.Tx) error {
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
	return t.db.Update(ctx, func(tx *sqldb.Tx) error {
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
}

// keepLease renews the lease, and abandons the term if it cannot for a whole lease.
func (t *term) keepLease() {
	lapse := time.AfterFunc(t.config.Lease, func() { t.abandon(errLapsed) })
	defer lapse.Stop()
	for retry.Sleep(t.working, t.config.Lease/3) {
		err := t.fenced(t.working, func(*sqldb.Tx) error { return nil })
		if err == nil {
			lapse.Reset(t.config.Lease)
		}
		if t.working.Err() == nil {
			t.health.report(partLease, err)
		}
	}
}

// resign saves the cursor and frees the lease, so that a standby takes over at once.
func (t *term) resign(ctx context.Context, problem error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), t.config.Lease)
	defer cancel()
	err := t.fenced(ctx, func(tx *sqldb.Tx) error {
		if err := t.saveCursor(tx); err != nil && !errors.Is(err, outbox.ErrLogRewound) {
			return err
		}
		_, err := tx.Exec(`UPDATE postrider.routes SET leader = '', lease_until = 0, error = $2 WHERE name = $1`, t.Name, held.ErrorText(problem))
		return err
	})
	if err != nil && !errors.Is(err, errDeposed) {
		t.log.Warn("could not free the lease, which will lapse", "error", err)
	}
}

func eventAt(tx *sqldb.Tx, position int64) (id string, err error) {
	err = tx.Row(`SELECT coalesce((SELECT id FROM postrider.messages WHERE position = $1), '')`, position).Scan(&id)
	return id, err
}

// checkLog reports commits that were read in an earlier term and are now gone.
// It fails if the saved cursor rests on a lost one too.
func (t *term) checkLog() error {
	var atSaved, atFurthest string
	err := t.fenced(t.working, func(tx *sqldb.Tx) (err error) {
		if t.holding, err = t.owner.Any(tx); err != nil {
			return err
		}
		if atSaved, err = eventAt(tx, t.cursor.Position()); err != nil {
			return err
		}
		if atFurthest, err = eventAt(tx, t.furthest.Position()); err != nil {
			return err
		}
		if atFurthest == "" && t.furthest.Position() < t.cursor.Position() {
			atFurthest = t.furthest.EventID() // pruned since another leader passed it
		}
		if atSaved != t.cursor.EventID() || atFurthest != t.furthest.EventID() {
			_, err = tx.Exec(`UPDATE postrider.routes SET rewound_at = {now} WHERE name = $1`, t.Name)
		}
		return err
	})
	switch {
	case err != nil:
		return err
	case atSaved != t.cursor.EventID():
		return fmt.Errorf("%w; the saved cursor rests on event %q at position %d, so rewind the route to a position that the log still has",
			outbox.ErrLogRewound, t.cursor.EventID(), t.cursor.Position())
	case atFurthest != t.furthest.EventID():
		t.log.Error("the log has gone backwards: the database lost commits that may already have been sent; going on from the saved cursor",
			"lost_event", t.furthest.EventID(), "lost_position", t.furthest.Position(), "saved_position", t.cursor.Position())
	}
	t.furthest = t.cursor
	return nil
}
