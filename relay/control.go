package relay

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// ErrNoRoute reports a route that has never run on this store, or was removed.
var ErrNoRoute = errors.New("there is no such route")

// Pause stops a route in every process. Its leader notices within a second,
// and finishes the batch in flight.
func Pause(ctx context.Context, store *outbox.Store, name string) error {
	return change(ctx, store, name, `paused = true`)
}

// Resume undoes [Pause].
func Resume(ctx context.Context, store *outbox.Store, name string) error {
	return change(ctx, store, name, `paused = false`)
}

// Rewind moves a route, even a running one, to just after a position; 0 is the
// beginning. Moving it forwards passes over messages for good. What it holds stays held.
//
// Moving it back loses nothing: it goes further if a message below the position
// has committed late and is yet to be sent.
func Rewind(ctx context.Context, store *outbox.Store, name string, position int64) error {
	if position < 0 {
		return fmt.Errorf("route %s: the position %d is negative", name, position)
	}
	cursor, err := store.CursorAt(ctx, position)
	if err != nil {
		return err
	}
	switch late, err := firstLateCommit(ctx, store, name, position); {
	case err != nil:
		return fmt.Errorf("route %q: %w", name, err)
	case late > 0:
		return Rewind(ctx, store, name, late-1)
	}
	return change(ctx, store, name, `cursor = $2, position = $3, settled = $4, epoch = epoch + 1,
		leader = '', lease_until = 0, error = '', rewound_at = NULL,
		skipped_from = CASE WHEN $3 > position THEN position ELSE skipped_from END,
		skipped_to = CASE WHEN $3 > position THEN $3 ELSE least(skipped_to, $3) END`, encode(cursor), cursor.Position(), cursor.Settled())
}

// firstLateCommit returns the lowest message in a route's holes, up to a position
// that the route has reached, or 0. A cursor made before this call still awaits
// whatever commits after it.
func firstLateCommit(ctx context.Context, store *outbox.Store, name string, position int64) (late int64, err error) {
	err = sqldb.Of(store).WithTimeout(0).View(ctx, func(tx *sqldb.Tx) error {
		saved, err := tx.Column[[]byte](`SELECT cursor FROM postrider.routes WHERE name = $1 AND position >= $2`, name, position)
		var cursor outbox.Cursor
		if len(saved) == 0 || cursor.UnmarshalBinary(saved[0]) != nil { // a rewind is the remedy for a damaged cursor
			return err
		}
		holes := sqldb.NewSet("low bigint", "high bigint")
		for low, high := range cursor.Holes() {
			holes.Add(low, min(high, position))
		}
		return tx.Row(`SELECT coalesce(min(t.position), 0) FROM `+
			tx.Probe("postrider.messages", "t.position BETWEEN s.low AND s.high"), holes).Scan(&late)
	})
	return late, err
}

func change(ctx context.Context, store *outbox.Store, name, assignments string, args ...any) error {
	changed, err := sqldb.Of(store).Exec(ctx, `UPDATE postrider.routes SET `+assignments+` WHERE name = $1`, append([]any{name}, args...)...)
	if err == nil && changed == 0 {
		err = ErrNoRoute
	}
	if err != nil {
		return fmt.Errorf("route %q: %w", name, err)
	}
	return nil
}

// Remove forgets a route's cursor and what it holds, so that it no longer holds
// back retention. It refuses while a process leads the route.
func Remove(ctx context.Context, store *outbox.Store, name string) error {
	err := sqldb.Of(store).Update(ctx, func(tx *sqldb.Tx) error {
		var led bool
		switch err := tx.Row(`DELETE FROM postrider.routes WHERE name = $1 RETURNING lease_until > {now}`, name).Scan(&led); {
		case errors.Is(err, sql.ErrNoRows):
			return ErrNoRoute
		case err != nil:
			return err
		case led:
			return errors.New("a relay is running it; stop that or pause the route first")
		}
		_, err := tx.Exec(`DELETE FROM postrider.held WHERE owner = $1`, string(held.Route(name)))
		return err
	})
	if err != nil {
		return fmt.Errorf("route %q: %w", name, err)
	}
	return nil
}
