package outbox

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/postrider/postrider/internal/holes"
	"github.com/postrider/postrider/internal/sqldb"
)

// The default bounds of a batch.
const (
	DefaultBatchSize  = 2000
	DefaultBatchBytes = 4 << 20
)

// ErrLogRewound reports that the log no longer has the event at which a cursor
// stands, as after a restore or a failover that lost commits.
var ErrLogRewound = errors.New("the log has gone backwards: the database has lost commits that were already read")

// ReaderConfig holds a reader's settings. The zero value is the defaults.
type ReaderConfig struct {
	// BatchSize is the most messages in a batch, 2,000 by default.
	BatchSize int
	// BatchBytes ends a batch once its payloads and headers reach it, 4 MiB by default.
	BatchBytes int
	// PollInterval is the longest that Wait sleeps: by default 1 s where the
	// store listens for appends, and 300 ms otherwise.
	PollInterval time.Duration
	// Timeout is how long the database may leave a read unanswered, 30 s by default.
	Timeout time.Duration
	// CrossPruned lets the reader go on where retention has deleted messages that
	// it had yet to read. By default Next fails there with [ErrPruned].
	CrossPruned bool
}

// A Batch is one read of the log.
type Batch struct {
	// Messages are in position order, and so in version order within a stream.
	Messages []Message
	// Cursor is past these messages. Save it once they, and those of all
	// earlier batches, are dealt with.
	Cursor Cursor
	// Full is set if the read stopped at a bound, so that more may be waiting.
	Full bool
}

// A Reader follows the log. It yields every committed message once, however
// late it commits, and no open transaction holds it up. It is for one goroutine.
type Reader struct {
	store   *Store
	db      sqldb.DB
	config  ReaderConfig
	tracker *holes.Tracker
	cursor  Cursor
	idle    idleState
}

// NewReader returns a reader that starts after a cursor. Close it when done.
func (s *Store) NewReader(from Cursor, config ReaderConfig) *Reader {
	config.BatchSize = cmp.Or(max(config.BatchSize, 0), DefaultBatchSize)
	config.BatchBytes = cmp.Or(max(config.BatchBytes, 0), DefaultBatchBytes)
	if config.PollInterval <= 0 {
		config.PollInterval = 300 * time.Millisecond
		if s.config.Listen != nil {
			config.PollInterval = time.Second
		}
	}
	return &Reader{store: s, db: s.db.WithTimeout(cmp.Or(config.Timeout, s.db.Timeout)), config: config,
		cursor: from, tracker: holes.New(from.position, slices.Concat(from.holes[:]...))}
}

// Next returns the next batch at once, even if it is empty. After an error the
// reader is where it was, and Next may be called again.
func (r *Reader) Next(ctx context.Context) (Batch, error) {
	for {
		if err := r.stampHoles(ctx); err != nil {
			return Batch{}, fmt.Errorf("outbox: read: %w", err)
		}
		batch, snapshot, err := r.read(ctx)
		if err != nil {
			return Batch{}, fmt.Errorf("outbox: read: %w", err)
		}
		positions := make([]int64, len(batch.Messages))
		for i := range batch.Messages {
			positions[i] = batch.Messages[i].Position
		}
		if !r.tracker.Advance(snapshot, positions, batch.Full) {
			continue
		}
		if last := len(positions) - 1; last >= 0 && positions[last] > r.cursor.position {
			r.cursor.position, r.cursor.eventID = positions[last], batch.Messages[last].ID
		}
		r.cursor.holes = r.tracker.Holes()
		batch.Cursor = r.cursor
		r.idle.observe(batch)
		return batch, nil
	}
}

// stampHoles takes a new transaction id, in a transaction of its own. A
// snapshot's xmax would not do: transactions may be running above it.
func (r *Reader) stampHoles(ctx context.Context) error {
	if !r.tracker.NeedsStamp() || !r.db.IsPostgres() {
		return nil
	}
	var stamp uint64
	err := r.db.Update(ctx, func(tx *sqldb.Tx) error { return tx.Row(`SELECT pg_current_xact_id()::text`).Scan(&stamp) })
	if err == nil {
		r.tracker.Stamp(stamp)
	}
	return err
}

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
	snapshot, err = parseSnapshot(snapshotText)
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

// parseSnapshot reads PostgreSQL's "xmin:xmax:running,running".
func parseSnapshot(text string) (holes.Snapshot, error) {
	var ids []uint64
	for field := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ':' || r == ',' }) {
		id, err := strconv.ParseUint(field, 10, 64)
		if err != nil {
			return holes.Snapshot{}, fmt.Errorf("snapshot %q: %w", text, err)
		}
		ids = append(ids, id)
	}
	if len(ids) < 2 {
		return holes.Snapshot{}, fmt.Errorf("snapshot %q lacks its bounds", text)
	}
	return holes.Snapshot{Max: ids[1], Running: ids[2:]}, nil
}
