package consumer

import (
	"context"
	"database/sql"
	"maps"
	"slices"

	"github.com/postrider/postrider/internal/rows"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// A target is the version up to which the shadow must fold a stream. That is the
// live version, so that the two can be compared, except in a fill.
type target struct {
	lane    string
	version int64
}

// liveVersion is the target for a row of postrider.applied. A stream that has only
// passed over versions has not opened, and so has nothing to fold.
const liveVersion = `CASE WHEN version > passed THEN version ELSE 0 END`

func (b *rebuilder) oneStream() bool { return b.job.Options.Stream != outbox.Stream{} }

// nextTargets returns the next page of all the streams to fold.
func (b *rebuilder) nextTargets(ctx context.Context, afterLane string) (targets []target, err error) {
	if b.job.Fill {
		after, _ := outbox.ParseStream(afterLane) // the zero stream, at first
		heads, err := b.archive.Heads(ctx, b.fillSelection(), after)
		for _, head := range heads {
			targets = append(targets, target{head.String(), head.Version})
		}
		return targets, err
	}
	only, args := "", []any{b.config.Name, afterLane, maxRound}
	if b.oneStream() {
		only, args = ` AND lane = $4`, append(args, b.job.Options.Stream.String())
	}
	err = b.db.View(ctx, func(tx *sqldb.Tx) error {
		return tx.Query(func(rows *sql.Rows) error {
			targets = append(targets, target{})
			return rows.Scan(&targets[len(targets)-1].lane, &targets[len(targets)-1].version)
		}, `SELECT lane, `+liveVersion+` FROM postrider.applied WHERE consumer = $1 AND lane > $2`+only+` ORDER BY lane LIMIT $3`, args...)
	})
	return targets, err
}

// fillSelection is the configured streams or, failing that, all that could reach a table.
func (b *rebuilder) fillSelection() outbox.Selection {
	selection := b.config.Streams
	if len(selection.StreamTypes) == 0 && !b.hasTableFor("") { // any stream may feed a shared row
		selection.StreamTypes = nil
		for _, t := range b.tables {
			selection.StreamTypes = append(selection.StreamTypes, t.StreamType)
		}
	}
	return selection
}

func (r *routing) hasTableFor(streamType string) bool {
	return slices.ContainsFunc(r.tables, func(t *rows.Table) bool { return t.StreamType == streamType })
}

func (b *rebuilder) eachPage(ctx context.Context, afterLane string, each func([]target) error) error {
	for {
		targets, err := b.nextTargets(ctx, afterLane)
		if err != nil || len(targets) == 0 {
			return err
		}
		if err := each(targets); err != nil {
			return err
		}
		afterLane = targets[len(targets)-1].lane
	}
}

// foldHistory is the first pass, over every stream.
func (b *rebuilder) foldHistory(ctx context.Context) error {
	err := b.eachPage(ctx, b.job.afterLane, func(targets []target) error {
		if err := b.foldUpTo(ctx, targets); err != nil {
			return err
		}
		return b.fenced(ctx, func(tx *sqldb.Tx) error { return b.set(tx, `after_lane = $2`, targets[len(targets)-1].lane) })
	})
	if err != nil {
		return err
	}
	return b.fenced(ctx, func(tx *sqldb.Tx) error {
		for _, shadow := range b.shadows {
			if !tx.IsPostgres() {
				break
			}
			// The comparison would otherwise be planned for an empty table.
			if _, err := tx.Exec(`ANALYZE ` + rows.Quote(shadow.Name)); err != nil {
				return err
			}
		}
		return b.set(tx, `state = 'comparing'`)
	})
}

// catchUp folds what the live consumer has applied meanwhile, up to the end of
// the backlog as it is now. It counts the entries that it worked off.
func (b *rebuilder) catchUp(ctx context.Context) (count int, err error) {
	var end int64
	err = b.db.View(ctx, func(tx *sqldb.Tx) error {
		return tx.Row(`SELECT coalesce(max(seq), 0) FROM postrider.shadow_backlog WHERE consumer = $1`, b.config.Name).Scan(&end)
	})
	for after := int64(0); err == nil && after < end; {
		var seqs []int64
		lanes := map[string]int64{}
		err = b.db.View(ctx, func(tx *sqldb.Tx) error {
			return tx.Query(func(rows *sql.Rows) error {
				var t target
				err := rows.Scan(&after, &t.lane, &t.version)
				if seqs = append(seqs, after); !b.oneStream() || t.lane == b.job.Options.Stream.String() {
					lanes[t.lane] = t.version
				}
				return err
			}, `SELECT seq, lane, (SELECT `+liveVersion+` FROM postrider.applied a WHERE a.consumer = $1 AND a.lane = k.lane)
				FROM postrider.shadow_backlog k WHERE consumer = $1 AND seq > $2 ORDER BY seq LIMIT $3`, b.config.Name, after, maxRound)
		})
		if err != nil || len(seqs) == 0 {
			break
		}
		var targets []target
		for _, lane := range slices.Sorted(maps.Keys(lanes)) {
			targets = append(targets, target{lane, lanes[lane]})
		}
		if err = b.foldUpTo(ctx, targets); err == nil {
			count += len(seqs)
			err = b.exec(ctx, `DELETE FROM postrider.shadow_backlog WHERE consumer = $1 AND seq = ANY($2)`, seqs)
		}
	}
	return count, err
}
