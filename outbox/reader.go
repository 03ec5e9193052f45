package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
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
	// rowsThatFit is the next read's limit: BatchSize, or fewer while messages are large.
	rowsThatFit int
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
		rowsThatFit: config.BatchSize, cursor: from, tracker: holes.New(from.position, slices.Concat(from.holes[:]...))}
}

// Resize replaces BatchSize and BatchBytes for the batches that follow.
func (r *Reader) Resize(batchSize, batchBytes int) {
	bytesBefore := r.config.BatchBytes
	r.config.BatchSize, r.config.BatchBytes = max(batchSize, 1), max(batchBytes, 1)
	r.fitRows(r.rowsThatFit, bytesBefore)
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
