package consumer

import (
	"cmp"
	"context"
	"crypto/rand"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// ErrNoRebuild reports that a consumer has no rebuild that the call could apply to.
var ErrNoRebuild = errors.New("there is no such rebuild")

// underWay is the condition for a rebuild that has not ended.
const underWay = `state NOT IN ('done', 'cancelled', 'failed')`

// RequestRebuild asks a running consumer to do what [Consumer.Rebuild] does, and
// returns at once. It needs none of the consumer's code. It fails if no process
// of the consumer is alive, or if the newest is not of the revision asked for.
func RequestRebuild(ctx context.Context, store *outbox.Store, name string, options RebuildOptions) (Rebuild, error) {
	db := sqldb.Of(store)
	var running build
	err := db.View(ctx, func(tx *sqldb.Tx) error {
		var alive bool
		err := tx.Row(`SELECT build_revision, build_types, build_seen_at > {now} - $2 FROM postrider.revisions WHERE consumer = $1`,
			name, buildSilence.Microseconds()).Scan(&running.revision, &running.types, &alive)
		if errors.Is(err, sql.ErrNoRows) {
			return ErrNoConsumer
		} else if err == nil && !alive {
			return fmt.Errorf("%w: none of its processes is running to do the work", ErrCannotRebuild)
		}
		return err
	})
	var rebuild Rebuild
	if err == nil {
		rebuild, err = requestRebuild(ctx, db, name, options, running)
	}
	return rebuild, ofConsumer(name, err)
}

// requestRebuild starts a rebuild for a build, or joins the same one if it is under way.
func requestRebuild(ctx context.Context, db sqldb.DB, name string, options RebuildOptions, by build) (rebuild Rebuild, err error) {
	switch {
	case options.Accept && options.CompareOnly:
		return rebuild, errors.New("a rebuild cannot both Accept differences and be CompareOnly")
	case options.Revision != 0 && options.Revision != by.revision:
		return rebuild, fmt.Errorf("%w: the running build is of revision %d, not %d", ErrCannotRebuild, by.revision, options.Revision)
	}
	err = db.WithTimeout(0).Update(ctx, func(tx *sqldb.Tx) error {
		// From here on, every round knows that it must note the streams that it moves.
		if err := tx.Lock(string(held.Consumer(name))); err != nil {
			return err
		}
		current, err := scanRebuild(tx, name)
		switch {
		case errors.Is(err, ErrNoRebuild) || err == nil && current.State.Ended():
			err = insertRebuild(tx, name, options, by)
		case err != nil:
		case current.Revision != by.revision || current.types != by.types ||
			current.Options.Stream != options.Stream || current.Options.CompareOnly != options.CompareOnly:
			err = fmt.Errorf("%w: another rebuild, of revision %d, is %s; let it end or cancel it", ErrCannotRebuild, current.Revision, current.State)
		case options.Accept:
			_, err = tx.Exec(`UPDATE postrider.rebuilds SET accepted = true WHERE consumer = $1`, name)
		}
		if err == nil {
			rebuild, err = scanRebuild(tx, name)
		}
		return err
	})
	return rebuild, err
}

func insertRebuild(tx *sqldb.Tx, name string, options RebuildOptions, by build) error {
	var built build
	var unordered, empty bool
	err := tx.Row(`SELECT revision, rebuilt_types, unordered, NOT EXISTS (SELECT 1 FROM postrider.applied WHERE consumer = $1 AND version > 0)
		FROM postrider.revisions WHERE consumer = $1`, name).Scan(&built.revision, &built.types, &unordered, &empty)
	if err != nil {
		return err
	}
	if err := by.checkAgainst(built); err != nil {
		return fmt.Errorf("%w: %w", ErrCannotRebuild, err)
	}
	if unordered {
		return errUnordered
	}
	text, _ := json.Marshal(options) // plain fields always encode
	// The count of shadows stays, so that the next worker drops any that are left.
	_, err = tx.Exec(`INSERT INTO postrider.rebuilds (consumer, id, state, options, revision, types, fill, accepted, started_at, updated_at)
		VALUES ($1, $2, 'requested', $3, $4, $5, $6, $7, {now}, {now})
		ON CONFLICT (consumer) DO UPDATE SET id = $2, state = 'requested', options = $3, revision = $4, types = $5, fill = $6,
			accepted = $7, started_at = {now}, updated_at = {now}, worker = '', lease_until = 0, frozen_until = 0, after_lane = '',
			done = 0, total = 0, rate = 0, paused_for = 0, error = '', comparison = '', quoted_comparison = ''`,
		name, rand.Text(), string(text), by.revision, by.types, empty && !options.CompareOnly && options.Stream == outbox.Stream{}, options.Accept)
	return err
}

// AcceptRebuild lets a rebuild cut over in spite of its differences.
func AcceptRebuild(ctx context.Context, store *outbox.Store, name string) error {
	return changeRebuild(ctx, store, name, `accepted = true WHERE state = 'waiting'`)
}

// CancelRebuild ends a rebuild that is under way, and leaves the live tables as they are.
func CancelRebuild(ctx context.Context, store *outbox.Store, name string) error {
	// A count of shadows makes a process tidy up after it.
	return changeRebuild(ctx, store, name, `state = 'cancelled', frozen_until = 0, updated_at = {now},
		shadows = greatest(shadows, 1) WHERE `+underWay)
}

func changeRebuild(ctx context.Context, store *outbox.Store, name, change string) error {
	changed, err := sqldb.Of(store).WithTimeout(0).Exec(ctx, `UPDATE postrider.rebuilds SET `+change+` AND consumer = $1`, name)
	if err == nil && changed == 0 {
		err = ErrNoRebuild
	}
	return ofConsumer(name, err)
}

// LatestRebuild returns a consumer's latest rebuild, or [ErrNoRebuild].
func LatestRebuild(ctx context.Context, store *outbox.Store, name string) (Rebuild, error) {
	rebuild, err := readRebuild(ctx, sqldb.Of(store), name)
	return rebuild, ofConsumer(name, err)
}

func readRebuild(ctx context.Context, db sqldb.DB, name string) (rebuild Rebuild, err error) {
	err = db.View(ctx, func(tx *sqldb.Tx) error {
		rebuild, err = scanRebuild(tx, name)
		return err
	})
	return rebuild, err
}

func scanRebuild(tx *sqldb.Tx, name string) (r Rebuild, err error) {
	var options, comparison []byte
	var accepted bool
	var pausedFor int64
	var startedAt, updatedAt sql.NullInt64
	err = tx.Row(`SELECT id, state, options, revision, types, fill, accepted, lease_until > {now} AND `+underWay+`, after_lane, shadows,
		done, total, rate, paused_for, started_at, updated_at, error,
		CASE WHEN quoted_comparison IN ('', '[]') THEN comparison ELSE quoted_comparison END FROM postrider.rebuilds WHERE consumer = $1`, name).
		Scan(&r.id, &r.State, &options, &r.Revision, &r.types, &r.Fill, &accepted, &r.Working, &r.afterLane, &r.shadows,
			&r.Done, &r.Total, &r.Rate, &pausedFor, &startedAt, &updatedAt, &r.Error, &comparison)
	if errors.Is(err, sql.ErrNoRows) {
		return r, ErrNoRebuild
	} else if err != nil {
		return r, err
	}
	r.PausedFor, r.StartedAt, r.UpdatedAt = time.Duration(pausedFor)*time.Microsecond, sqldb.Time(startedAt), sqldb.Time(updatedAt)
	err = json.Unmarshal(options, &r.Options)
	r.Options.Accept = accepted
	if len(comparison) > 0 {
		err = cmp.Or(err, json.Unmarshal(comparison, &r.Tables))
	}
	return r, err
}
