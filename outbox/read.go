package outbox

import (
	"context"
	"database/sql"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/postrider/postrider/internal/holes"
	"github.com/postrider/postrider/internal/sqldb"
)

// beginReadSQLite has the result of the function postrider.begin_read on PostgreSQL.
const beginReadSQLite = `SELECT coalesce((SELECT id FROM postrider.messages WHERE position = $1), ''),
	coalesce((SELECT max(position) FROM postrider.messages), 0), position, '' FROM postrider.pruned`

// read covers the holes and the tail in one snapshot, under one limit.
func (r *Reader) read(ctx context.Context) (batch Batch, snapshot holes.Snapshot, err error) {
	var snapshotText string
	err = r.db.Snapshot(ctx, func(tx *sqldb.Tx) error {
		var anchor string
		var last, pruned int64
		err := tx.Row(tx.Pick(sqldb.Hot+`SELECT * FROM postrider.begin_read($1)`, beginReadSQLite), r.cursor.position).
			Scan(&anchor, &last, &pruned, &snapshotText)
		if err == nil {
			err = r.checkCursor(anchor, pruned)
		}
		if err == nil {
			batch, err = r.readRows(tx, last)
		}
		return err
	})
	if err != nil || !r.db.IsPostgres() {
		return batch, holes.Quiet, err
	}
	snapshot, err = holes.ParseSnapshot(snapshotText)
	return batch, snapshot, err
}

// readRows reads what is wanted up to the log's last position. To bound the bytes
// without a pass to total them, it asks for as many rows as fitted last time, and
// leaves out each payload over twice its share until it is known to be in the batch.
func (r *Reader) readRows(tx *sqldb.Tx, last int64) (batch Batch, err error) {
	ranges, width := sqldb.NewSet("low bigint", "high bigint"), int64(0)
	for _, wanted := range r.tracker.Wanted() {
		if high := min(wanted.High, last); wanted.Low <= high {
			ranges.Add(wanted.Low, high)
			width += high - wanted.Low + 1
		}
	}
	if width == 0 {
		return batch, nil
	}
	var bytesLeftOut int
	scanner, leftOut := newRowScanner(&bytesLeftOut), map[int64]int{}
	batch.Messages = make([]Message, 0, min(width, int64(r.rowsThatFit)))
	// Both joins yield the rows in order. An ORDER BY around them would read past the limit.
	const inRange = "t.position BETWEEN s.low AND s.high"
	err = tx.Query(func(rows *sql.Rows) error {
		if batch.Full {
			return nil
		}
		m, err := scanner.scan(rows)
		if scanner.bytes += bytesLeftOut; bytesLeftOut > 0 {
			leftOut[m.Position] = len(batch.Messages)
		}
		batch.Messages = append(batch.Messages, m)
		batch.Full = len(batch.Messages) == r.rowsThatFit || scanner.bytes >= r.config.BatchBytes
		return err
	}, sqldb.Hot+`SELECT `+envelopeColumns+`, CASE WHEN octet_length(payload) / 2 <= $2::bigint THEN payload END,
			CASE WHEN octet_length(payload) / 2 > $2::bigint THEN octet_length(payload) ELSE 0 END
		FROM `+tx.Pick(tx.ProbeFirst("postrider.messages", inRange, "t.position", "$1"), tx.Probe("postrider.messages", inRange))+` LIMIT $1`,
		r.rowsThatFit, r.config.BatchBytes/r.rowsThatFit, ranges)
	if batch.Full {
		r.fitRows(len(batch.Messages), scanner.bytes)
	}
	if err != nil || len(leftOut) == 0 {
		return batch, err
	}
	return batch, tx.Query(func(rows *sql.Rows) error {
		var position int64
		var payload []byte
		err := rows.Scan(&position, &payload)
		batch.Messages[leftOut[position]].Payload = payload
		return err
	}, `SELECT position, payload FROM postrider.messages WHERE position = ANY($1)`, slices.Collect(maps.Keys(leftOut)))
}

// fitRows sets the next read's limit, given that so many rows take so many bytes.
func (r *Reader) fitRows(rows, bytes int) {
	fit := float64(rows) * float64(r.config.BatchBytes) / float64(bytes)
	r.rowsThatFit = int(min(math.Ceil(fit), float64(r.config.BatchSize), math.MaxInt32))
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
