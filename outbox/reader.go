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

// readSQLite has the result of the function postrider.read on PostgreSQL.
const readSQLite = `
	SELECT 0, (SELECT position FROM postrider.pruned), 0, 0,
		coalesce((SELECT id FROM postrider.messages WHERE position = $1), ''), '', '', '', '', '', '', '', '', x''
	UNION ALL
	SELECT ` + messageColumns + ` FROM postrider.messages WHERE position IN (
		SELECT position FROM (
			SELECT position, sum(size) OVER (ORDER BY position) - size AS bytes_before FROM (
				SELECT position, length(payload) + octet_length(headers) AS size FROM postrider.messages
				WHERE position > $1 ORDER BY position LIMIT $4)
		) WHERE bytes_before < $5)
	ORDER BY 1`

func (r *Reader) read(ctx context.Context) (batch Batch, snapshot holes.Snapshot, err error) {
	var lows, highs []int64
	for _, wanted := range r.tracker.Wanted() {
		lows, highs = append(lows, wanted.Low), append(highs, wanted.High)
	}
	scanner := newRowScanner()
	messages := make([]Message, 0, r.idle.lastCount+1)
	err = r.db.View(ctx, func(tx *sqldb.Tx) error {
		return tx.Query(func(rows *sql.Rows) error {
			m, err := scanner.scan(rows)
			if err == nil && len(messages) > 0 && m.Position <= messages[len(messages)-1].Position {
				return errors.New("the database returned the log out of order")
			}
			messages = append(messages, m)
			return err
		}, tx.Pick(`SELECT * FROM postrider.read($1, $2, $3, $4, $5)`, readSQLite),
			r.cursor.position, lows, highs, r.config.BatchSize, r.config.BatchBytes)
	})
	if err != nil {
		return batch, snapshot, err
	}
	// The first row is no message: it describes the snapshot that was read.
	if err := r.checkCursor(messages[0].ID, messages[0].Version); err != nil {
		return batch, snapshot, err
	}
	batch.Messages = messages[1:]
	batch.Full = len(batch.Messages) == r.config.BatchSize || scanner.bytes >= r.config.BatchBytes
	if !r.db.IsPostgres() {
		return batch, holes.Quiet, nil
	}
	snapshot, err = parseSnapshot(messages[0].Type)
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
