package archive

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/setting"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// A Baseline is one row of the caller's table, on its way into the log.
type Baseline struct {
	// Key is the row's place in the order read. It must not be empty.
	Key    string
	Stream outbox.Stream
	// Event carries the row's whole state. Leave it nil to pass over the row.
	Event outbox.Event
	// Version is set by the backfill, to the version that the event took.
	Version int64
}

// BackfillConfig describes a backfill. Its functions may run again for rows
// whose transaction was rolled back.
type BackfillConfig struct {
	// Name keys the saved progress. A new name starts from the first row.
	Name string
	// Read returns, from tx, up to limit rows that follow the key after, in order.
	// after is empty at first, and no rows is the end. It needs to lock nothing.
	Read func(ctx context.Context, tx *sql.Tx, after string, limit int) ([]Baseline, error)
	// Appended, if set, runs in the same transaction with the rows that got a
	// baseline. Use it where a row keeps its stream's version.
	Appended func(ctx context.Context, tx *sql.Tx, rows []Baseline) error
	// OpeningTypes, if set, passes over streams whose version 1 has one of these
	// types, since the log has their whole history.
	OpeningTypes []string
	// BatchSize is the most rows in a transaction, 500 by default.
	BatchSize int
	// RowsPerSecond is the highest rate, 5,000 by default.
	RowsPerSecond int
	// Progress, if set, is called after each commit.
	Progress func(BackfillProgress)
}

// BackfillProgress counts over every run of one name.
type BackfillProgress struct {
	LastKey  string `json:"last_key"`
	Rows     int64  `json:"rows"`
	Appended int64  `json:"appended"`
}

// oneSnapshot begins a batch. The lock makes an erasure of a tenant wait for
// batches that cannot see it.
const oneSnapshot = `SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; LOCK TABLE postrider.erased_tenants IN ACCESS SHARE MODE`

// Backfill appends a baseline event for each row of a table, and returns at the
// table's end. Progress commits with the events, so it can be stopped, run again
// or run twice at once, and each row gets one baseline. Erased streams and
// tenants get none.
//
// It is safe beside commands that append whenever they change a row: a batch
// reads in one snapshot, and starts again if one of its streams has moved since.
func Backfill(ctx context.Context, store *outbox.Store, config BackfillConfig) (BackfillProgress, error) {
	var done BackfillProgress
	err := errors.Join(held.CheckName(config.Name), setting.Default("BatchSize", &config.BatchSize, 500),
		setting.Default("RowsPerSecond", &config.RowsPerSecond, 5000))
	if config.Read == nil {
		err = errors.Join(err, errors.New("the function Read is missing"))
	}
	for limit := min(config.BatchSize, config.RowsPerSecond); err == nil; limit = min(2*limit, config.BatchSize, config.RowsPerSecond) {
		var next BackfillProgress
		var read int
		started := time.Now()
		err = yielding(ctx, sqldb.Of(store), oneSnapshot, func(tx *sqldb.Tx, retries int) (err error) {
			if retries > 0 {
				limit = max(limit/2, 1) // fewer rows meet fewer commands
			}
			next, read, err = backfillBatch(ctx, store, tx, config, limit)
			return err
		})
		if err != nil {
			break
		}
		if done = next; read == 0 {
			return done, nil
		}
		if config.Progress != nil {
			config.Progress(done)
		}
		pause := time.Duration(read)*time.Second/time.Duration(config.RowsPerSecond) - time.Since(started)
		if !retry.Sleep(ctx, max(pause, breather(store, started))) {
			err = ctx.Err()
		}
	}
	return done, fmt.Errorf("archive: backfill %q: %w", config.Name, err)
}

func backfillBatch(ctx context.Context, store *outbox.Store, tx *sqldb.Tx, config BackfillConfig, limit int) (p BackfillProgress, read int, err error) {
	if err := tx.Row(`INSERT INTO postrider.backfills (name) VALUES ($1) ON CONFLICT (name) DO UPDATE SET name = excluded.name
		RETURNING last_key, rows_read, appended`, config.Name).Scan(&p.LastKey, &p.Rows, &p.Appended); err != nil {
		return p, 0, err
	}
	rows, err := config.Read(ctx, tx.SQL, p.LastKey, limit)
	if err != nil || len(rows) == 0 {
		return p, 0, err
	}
	lastKey := rows[len(rows)-1].Key
	if lastKey == "" || lastKey == p.LastKey {
		return p, 0, fmt.Errorf("the rows after key %q end at key %q, so it would never finish", p.LastKey, lastKey)
	}
	appended, err := appendBaselines(ctx, store, tx, rows, config.OpeningTypes)
	if err == nil && config.Appended != nil && len(appended) > 0 {
		err = config.Appended(ctx, tx.SQL, appended)
	}
	if err != nil {
		return p, 0, err
	}
	p = BackfillProgress{lastKey, p.Rows + int64(len(rows)), p.Appended + int64(len(appended))}
	_, err = tx.Exec(`UPDATE postrider.backfills SET last_key = $2, rows_read = $3, appended = $4 WHERE name = $1`,
		config.Name, p.LastKey, p.Rows, p.Appended)
	return p, len(rows), err
}

func appendBaselines(ctx context.Context, store *outbox.Store, tx *sqldb.Tx, rows []Baseline, openingTypes []string) ([]Baseline, error) {
	var streams []outbox.Stream
	messages := make([]outbox.Message, len(rows))
	for i, row := range rows {
		if row.Event == nil {
			continue
		}
		m, err := store.NewMessage(row.Stream, row.Event)
		if err == nil && !m.HasStream() {
			err = outbox.ErrPlaceholderID
		}
		if err != nil {
			return nil, fmt.Errorf("the row with key %q: %w", row.Key, err)
		}
		m.Baseline = true
		messages[i], streams = m, append(streams, row.Stream)
	}
	w, err := newWriter(tx, streams)
	if err != nil {
		return nil, err
	}
	erased, err := erasedTenants(tx, streams)
	if err != nil {
		return nil, err
	}
	opened := map[outbox.Stream]bool{}
	if err := tx.Query(func(found *sql.Rows) error {
		var s outbox.Stream
		err := found.Scan(&s.Tenant, &s.Type, &s.ID)
		opened[s] = true
		return err
	}, `SELECT t.tenant, t.stream_type, t.stream_id FROM `+
		tx.Probe("postrider.messages", sameStream+` AND t.version > 0 AND t.version = 1`)+` WHERE t.type = ANY($1)`,
		openingTypes, streamSet(streams)); err != nil {
		return nil, err
	}
	var appended []Baseline
	for i, row := range rows {
		if _, gone := erased[row.Stream.Tenant]; row.Event != nil && !gone && !opened[row.Stream] && w.heads[row.Stream].erased == 0 {
			row.Version = w.add(messages[i])
			appended = append(appended, row)
		}
	}
	return appended, w.flush(ctx)
}
