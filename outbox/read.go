package outbox

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"slices"

	"github.com/postrider/postrider/internal/holes"
	"github.com/postrider/postrider/internal/sqldb"
)

// beginReadSQLite has the result of the function postrider.begin_read on PostgreSQL.
const beginReadSQLite = `
	WITH next AS (SELECT position, length(payload) + octet_length(headers) AS size FROM postrider.messages
		WHERE position > $1 ORDER BY position LIMIT $4)
	SELECT coalesce(min(position), 0), CASE WHEN total(size) <= $5 THEN coalesce(max(position), 0) ELSE
			(SELECT position FROM (SELECT position, sum(size) OVER (ORDER BY position) AS total FROM next) WHERE total >= $5 LIMIT 1) END,
		coalesce((SELECT id FROM postrider.messages WHERE position = $1), ''), (SELECT position FROM postrider.pruned), ''
	FROM next`

// read covers the holes and the tail in one snapshot, under one limit.
func (r *Reader) read(ctx context.Context) (batch Batch, snapshot holes.Snapshot, err error) {
	wanted := r.tracker.Wanted()
	lows, highs := make([]int64, len(wanted)), make([]int64, len(wanted))
	for i := range wanted {
		lows[i], highs[i] = wanted[i].Low, wanted[i].High
	}
	scanner := newRowScanner()
	var snapshotText string
	err = r.db.Snapshot(ctx, func(tx *sqldb.Tx) error {
		var first, last, pruned int64
		var anchor string
		err := tx.Row(tx.Pick(sqldb.Hot+`SELECT * FROM postrider.begin_read($1, $2, $3, $4, $5)`, beginReadSQLite),
			r.cursor.position, lows, highs, r.config.BatchSize, r.config.BatchBytes).Scan(&first, &last, &anchor, &pruned, &snapshotText)
		if err == nil {
			err = r.checkCursor(anchor, pruned)
		}
		if err != nil || last == 0 {
			return err
		}
		ranges := sqldb.NewSet("low bigint", "high bigint")
		for _, w := range wanted {
			if w.High >= first && w.Low <= last {
				ranges.Add(w.Low, min(w.High, last))
			}
		}
		batch.Messages = make([]Message, 0, min(last-first+1, int64(r.config.BatchSize)))
		return tx.Query(func(rows *sql.Rows) error {
			m, err := scanner.scan(rows)
			batch.Messages = append(batch.Messages, m)
			return err
		}, sqldb.Hot+`SELECT `+messageColumns+` FROM `+tx.Probe("postrider.messages", "t.position BETWEEN s.low AND s.high"), ranges)
	})
	if err != nil {
		return Batch{}, snapshot, err
	}
	// They are nearly always in order already, and an ORDER BY would keep them from streaming.
	slices.SortFunc(batch.Messages, func(a, b Message) int { return cmp.Compare(a.Position, b.Position) })
	batch.Full = len(batch.Messages) == r.config.BatchSize || scanner.bytes >= r.config.BatchBytes
	if !r.db.IsPostgres() {
		return batch, holes.Quiet, nil
	}
	snapshot, err = holes.ParseSnapshot(snapshotText)
	return batch, snapshot, err
}

// checkCursor takes the id now at the cursor's position, and the highest position pruned.
func (r *Reader) checkCursor(anchor string, pruned int64) error {
	c := &r.cursor
	if anchorPruned := anchor == "" && c.position <= pruned; anchor != c.eventID && !anchorPruned {
		return fmt.Errorf("%w (position %d held event %q, and now holds %q)", ErrLogRewound, c.position, c.eventID, anchor)
	}
	if pruned > max(c.Settled(), c.crossed) {
		if !r.config.CrossPruned {
			return fmt.Errorf("%w up to position %d, and this reader has only read to %d", ErrPruned, pruned, c.Settled())
		}
		c.crossed = pruned
	}
	return nil
}
