package consumer

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/rows"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

const (
	// nearlyCaughtUp is a backlog that is short enough to finish while live rounds wait.
	nearlyCaughtUp = 200
	// maxCatchUps ends the chase of a live consumer that is as fast as the rebuild.
	maxCatchUps = 10
	// maxFreeze is how long live rounds wait for a rebuild that has gone silent.
	maxFreeze = 5 * time.Second
	// maxChanged is the most streams that a cutover looks up one by one.
	maxChanged = 100_000
)

var errBehind = errors.New("the shadow is behind the live tables")

func (b *rebuilder) checkCaughtUp(tx *sqldb.Tx) error {
	var behind, unordered bool
	err := tx.Row(`SELECT EXISTS (SELECT 1 FROM postrider.shadow_backlog WHERE consumer = $1), unordered
		FROM postrider.revisions WHERE consumer = $1`, b.config.Name).Scan(&behind, &unordered)
	switch {
	case unordered:
		return outbox.Permanent(errUnordered)
	case behind:
		return errBehind
	}
	return err
}

func (b *rebuilder) freezeFor(ctx context.Context, d time.Duration) error {
	return b.fenced(ctx, func(tx *sqldb.Tx) error { return b.set(tx, `frozen_until = {now} + $2`, d.Microseconds()) })
}

// atEqualVersions catches up, asks live rounds to wait, catches up with the rest
// and calls do, again as long as that returns errBehind. The freeze only helps
// do to succeed: what makes it right is its own call of checkCaughtUp.
func (b *rebuilder) atEqualVersions(ctx context.Context, do func(frozenAt time.Time) error) error {
	for range maxCatchUps {
		if count, err := b.catchUp(ctx); err != nil {
			return err
		} else if count < nearlyCaughtUp {
			break
		}
	}
	for frozenAt := time.Now(); ; {
		err := b.freezeFor(ctx, maxFreeze)
		if err == nil {
			_, err = b.catchUp(ctx)
		}
		if err == nil {
			err = do(frozenAt)
		}
		if !errors.Is(err, errBehind) {
			return err
		}
	}
}

func (b *rebuilder) noteChanged(stream outbox.Stream) {
	if len(b.changed) >= maxChanged {
		b.changed = nil
	} else if b.changed != nil {
		b.changed[stream] = true
	}
}

// pairs sets each table that the rebuild is about against its shadow, for the
// rows of some streams, or all if that is nil.
func (b *rebuilder) pairs(tx *sqldb.Tx, streams map[outbox.Stream]bool) (pairs []rows.Pair, err error) {
	if b.oneStream() {
		streams = map[outbox.Stream]bool{b.job.Options.Stream: true}
	}
	for _, t := range b.tables {
		if !b.oneStream() || t.StreamType == b.job.Options.Stream.Type {
			p, err := rows.NewPair(tx, t, b.shadows[t], streams)
			if err != nil {
				return nil, err
			}
			pairs = append(pairs, p)
		}
	}
	return pairs, nil
}

// cutOver makes the live tables equal to the shadow in one transaction, by
// writing only the rows that differ. So their views, grants, indexes and foreign
// keys stay as they are. It returns ErrDifferences, having changed nothing, if it
// meets differences that nobody has accepted.
func (b *rebuilder) cutOver(ctx context.Context) error {
	return b.atEqualVersions(ctx, func(frozenAt time.Time) error {
		return b.slow.Update(ctx, func(tx *sqldb.Tx) error {
			return inTurn(
				func() error { return tx.Guard(frozenAfter) },
				func() error { return tx.Lock(string(b.owner)) }, // which waits for the rounds in flight
				func() error { return b.renew(tx) },
				func() error { return b.checkCaughtUp(tx) },
				func() error { return b.writeDifferences(tx) },
				func() error { return b.writeRevision(tx) },
				func() error {
					return b.set(tx, `state = 'done', frozen_until = 0, error = '', paused_for = $2`, time.Since(frozenAt).Microseconds())
				})
		})
	})
}

func (b *rebuilder) writeDifferences(tx *sqldb.Tx) error {
	pairs, err := b.pairs(tx, b.changed)
	var writes []func() (int64, error)
	// Parents come before their children in the order of tables, and go after them.
	for _, p := range pairs {
		writes = append(writes, p.Upsert)
	}
	for _, p := range slices.Backward(pairs) {
		writes = append(writes, p.DeleteExtra)
	}
	var written int64
	for _, write := range writes {
		n, err := write()
		if written += n; err != nil {
			return err
		}
	}
	if err == nil && written > 0 && !b.job.Options.Accept && !b.job.Fill {
		return ErrDifferences
	}
	return err
}

// writeRevision records whose rows these now are. The versions change only in a
// fill: otherwise the shadow was folded to the live ones.
func (b *rebuilder) writeRevision(tx *sqldb.Tx) error {
	exec := func(wanted bool, query string, args ...any) func() error {
		return func() (err error) {
			if wanted {
				_, err = tx.Exec(query, args...)
			}
			return err
		}
	}
	name := b.config.Name
	return inTurn(
		exec(!b.oneStream(), `DELETE FROM postrider.skipped_types WHERE consumer = $1 AND type = ANY($2)`, name, b.projectedTypes()),
		exec(b.job.Fill, `INSERT INTO postrider.applied (consumer, lane, version) SELECT consumer, lane, version FROM postrider.shadow_versions
			WHERE consumer = $1 ON CONFLICT (consumer, lane) DO UPDATE SET version = excluded.version`, name),
		exec(b.job.Fill, `UPDATE postrider.held AS h SET next_try = {now} WHERE owner = $1 AND (reason IN ('gap', 'no_baseline')
			OR version <= (SELECT version FROM postrider.applied a WHERE a.consumer = $2 AND a.lane = h.lane))`, string(b.owner), name),
		// These come last, since each process's pulse waits for their rows.
		exec(!b.oneStream(), `UPDATE postrider.revisions SET revision = $2, rebuilt_types = $3 WHERE consumer = $1`, name, b.job.Revision, b.job.types),
		// Comparing heads at once finds the streams at which the fill had to stop.
		exec(b.job.Fill, `UPDATE postrider.consumers SET compared_at = 0 WHERE name = $1`, name))
}
