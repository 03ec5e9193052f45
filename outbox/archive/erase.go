package archive

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// EraseConfig holds an erasure's settings. The zero value is the defaults.
type EraseConfig struct {
	// Also, if set, runs in the transaction that erases each batch of streams, so
	// that the caller's own rows go with them. It may run again after a rollback.
	Also func(ctx context.Context, tx *sql.Tx, streams []outbox.Stream) error
	// SkipVacuum leaves a SQLite file as it is. By default it is rewritten, which
	// makes writers wait, because its free space may hold erased bytes.
	SkipVacuum bool
}

// Erasure tells what was erased.
type Erasure struct {
	// Streams counts those found, including any that were erased before.
	Streams int64 `json:"streams"`
	// Messages counts the messages of the log that lost their content now.
	Messages int64 `json:"messages"`
	// Unknown lists the streams asked for that the store does not have.
	Unknown []outbox.Stream `json:"unknown,omitempty"`
	// Unreachable describes the places that may still have a copy.
	Unreachable []string `json:"unreachable"`
}

const eraseBatch = 200

// EraseStreams removes the payloads and headers of streams from the log, from held
// messages and from the SQL topics in the same database, and deletes their
// snapshots. Each message keeps its id, type and version. A tombstone at the
// stream's next version tells consumers.
//
// It commits in batches. After an error, call it again: that repeats nothing.
func EraseStreams(ctx context.Context, store *outbox.Store, streams []outbox.Stream, config EraseConfig) (Erasure, error) {
	e := eraser{store: store, db: sqldb.Of(store).WithTimeout(0), config: config}
	return e.finish(ctx, e.eraseStreams(ctx, distinct(streams)))
}

// EraseTenant is [EraseStreams] for all of a tenant's streams, and also erases its
// messages that have no stream, for which a tombstone with no stream stands. Stop the
// tenant's writers first. From then on, no import or backfill takes in what it had before.
func EraseTenant(ctx context.Context, store *outbox.Store, tenant string, config EraseConfig) (Erasure, error) {
	e := eraser{store: store, db: sqldb.Of(store).WithTimeout(0), config: config}
	return e.finish(ctx, e.eraseTenant(ctx, tenant))
}

type eraser struct {
	Erasure
	store  *outbox.Store
	db     sqldb.DB
	config EraseConfig
}

func (e *eraser) finish(ctx context.Context, err error) (Erasure, error) {
	var late []string
	var owners []held.Owner
	if err == nil {
		late, err = awaitRoutes(ctx, e.db)
	}
	if err == nil {
		err = yielding(ctx, e.db, "", func(tx *sqldb.Tx, _ int) (err error) {
			if owners, err = held.Owners(tx); err != nil {
				return err
			}
			return blankStrays(ctx, tx)
		})
	}
	if err == nil {
		err = held.AwaitErasedClaims(ctx, e.db, owners...)
	}
	if err == nil {
		e.Unreachable, err = unreachableCopies(ctx, e.db, e.config)
		e.Unreachable = append(late, e.Unreachable...)
	}
	if err != nil {
		return e.Erasure, fmt.Errorf("archive: erase: %w", err)
	}
	return e.Erasure, nil
}

func (e *eraser) eraseTenant(ctx context.Context, tenant string) error {
	if tenant == "" {
		return errors.New("the tenant is empty")
	}
	// The lock waits for the imports and backfills that have looked at the table.
	// The time is rounded up, because SQLite's clock counts whole milliseconds.
	err := yielding(ctx, e.db, `LOCK TABLE postrider.erased_tenants`, func(tx *sqldb.Tx, _ int) error {
		_, err := tx.Exec(`INSERT INTO postrider.erased_tenants VALUES ($1, {now} + 1000)
			ON CONFLICT (tenant) DO UPDATE SET erased_at = excluded.erased_at`, tenant)
		return err
	})
	if err != nil {
		return err
	}
	err = eachPage(ctx, e.store, outbox.Selection{Tenants: []string{tenant}}, outbox.Stream{Tenant: tenant}, func(heads []outbox.Head) error {
		streams := make([]outbox.Stream, len(heads))
		for i, head := range heads {
			streams[i] = head.Stream
		}
		return e.eraseStreams(ctx, streams)
	})
	if err != nil {
		return err
	}
	return e.eraseUnordered(ctx, tenant)
}

func (e *eraser) eraseStreams(ctx context.Context, streams []outbox.Stream) error {
	for batch := range slices.Chunk(streams, eraseBatch) {
		var lastErased map[outbox.Stream]int64
		var blanked int64
		started := time.Now()
		err := yielding(ctx, e.db, "", func(tx *sqldb.Tx, _ int) (err error) {
			if lastErased, err = e.appendTombstones(ctx, tx, batch); err != nil {
				return err
			}
			if blanked, err = blank(tx, lastErased); err != nil || e.config.Also == nil {
				return err
			}
			if err := e.config.Also(ctx, tx.SQL, batch); err != nil {
				return err
			}
			return checkNoneBegan(tx, batch, lastErased)
		})
		if err != nil {
			return err
		}
		e.Streams, e.Messages = e.Streams+int64(len(lastErased)), e.Messages+blanked
		for _, stream := range batch {
			if lastErased[stream] == 0 {
				e.Unknown = append(e.Unknown, stream)
			}
		}
		retry.Sleep(ctx, breather(e.store, started))
	}
	return nil
}

// checkNoneBegan looks again at the streams that had no row to lock. The caller's
// delete may have waited for a backfill or a command that gave one its first event.
func checkNoneBegan(tx *sqldb.Tx, streams []outbox.Stream, erased map[outbox.Stream]int64) error {
	unknown := slices.DeleteFunc(slices.Clone(streams), func(s outbox.Stream) bool { return erased[s] > 0 })
	begun, err := tx.Column[int64](`SELECT t.version FROM `+tx.Probe("postrider.streams", sameStream), streamSet(unknown))
	if len(begun) > 0 {
		return errOvertaken
	}
	return err
}

// appendTombstones locks the streams that exist, and returns their last versions.
// A stream gets a tombstone on each topic that it used, since a consumer with no
// version gate may follow only one of them.
func (e *eraser) appendTombstones(ctx context.Context, tx *sqldb.Tx, streams []outbox.Stream) (map[outbox.Stream]int64, error) {
	if err := tx.LockShared(importLock); err != nil {
		return nil, err
	}
	if tx.IsPostgres() {
		if _, err := tx.Exec(`SELECT FROM {set} CROSS JOIN LATERAL (SELECT FROM postrider.streams t WHERE `+sameStream+` FOR UPDATE) t`,
			streamSet(streams)); err != nil {
			return nil, err
		}
	}
	w, err := newWriter(tx, streams)
	if err != nil {
		return nil, err
	}
	tombstones := map[outbox.Stream][]outbox.Raw{}
	if err := tx.Query(func(rows *sql.Rows) error {
		var s outbox.Stream
		var tombstone outbox.Raw
		err := rows.Scan(&s.Tenant, &s.Type, &s.ID, &tombstone.Topic, &tombstone.Key)
		tombstones[s] = append(tombstones[s], tombstone)
		return err
	}, `SELECT t.tenant, t.stream_type, t.stream_id, coalesce(nullif(t.topic, ''), t.stream_type), max(t.key) FROM `+
		tx.Probe("postrider.messages", sameStream+` AND t.version > 0`)+` GROUP BY 1, 2, 3, 4 ORDER BY 4`, streamSet(streams)); err != nil {
		return nil, err
	}
	last := map[outbox.Stream]int64{}
	for _, stream := range streams {
		h := w.heads[stream]
		if h.version == 0 {
			continue
		}
		if last[stream] = h.version; h.erased == h.version {
			continue
		}
		if tombstones[stream] == nil { // all of it was pruned
			tombstones[stream] = []outbox.Raw{{}}
		}
		for _, tombstone := range tombstones[stream] {
			if last[stream], err = e.addTombstone(w, stream, tombstone); err != nil {
				return nil, err
			}
		}
	}
	return last, w.flush(ctx)
}

// eraseUnordered has no index to use, so it takes the log a stretch at a time. The
// tenant gets one tombstone on each topic of these messages, with the first of them.
func (e *eraser) eraseUnordered(ctx context.Context, tenant string) error {
	const stretch = 20_000
	const within = `position BETWEEN $2 AND $3 AND version = 0 AND tenant = $4`
	var told []string
	for from := (sql.NullInt64{Valid: true}); from.Valid; {
		var blanked int64
		var topics []string
		var next sql.NullInt64
		err := yielding(ctx, e.db, "", func(tx *sqldb.Tx, _ int) (err error) {
			if topics, err = tx.Column[string](`SELECT DISTINCT coalesce(nullif(topic, ''), type) FROM postrider.messages
				WHERE flags & 2 = 0 AND NOT (coalesce(nullif(topic, ''), type) = ANY($1)) AND `+within+` ORDER BY 1`,
				told, from.Int64, from.Int64+stretch, tenant); err != nil {
				return err
			}
			w := &writer{tx: tx}
			for _, topic := range topics {
				if _, err := e.addTombstone(w, outbox.Stream{Tenant: tenant}, outbox.Raw{Topic: topic}); err != nil {
					return err
				}
			}
			if err := w.flush(ctx); err != nil {
				return err
			}
			if blanked, err = tx.Exec(blankMessages+within, []byte{}, from.Int64, from.Int64+stretch, tenant); err != nil {
				return err
			}
			return tx.Row(`SELECT min(position) FROM postrider.messages WHERE position > $1`, from.Int64+stretch).Scan(&next)
		})
		if err != nil {
			return err
		}
		from, told, e.Messages = next, append(told, topics...), e.Messages+blanked
	}
	forAllTime := &outbox.Message{Stream: outbox.Stream{Tenant: tenant}, Position: math.MaxInt64, OccurredAt: time.UnixMicro(math.MaxInt64)}
	return yielding(ctx, e.db, "", func(tx *sqldb.Tx, _ int) error {
		return blankByOwner(tx, func(owner held.Owner) ([]string, error) { return owner.EraseLoose(tx, forAllTime) })
	})
}

func (e *eraser) addTombstone(w *writer, stream outbox.Stream, tombstone outbox.Raw) (version int64, err error) {
	tombstone.Type = outbox.TombstoneType
	m, err := e.store.NewMessage(stream, tombstone)
	if err != nil {
		return 0, err
	}
	m.Erased = true
	return w.add(m), nil
}
