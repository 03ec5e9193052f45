package archive

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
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

// EraseStreams removes the payloads and headers of streams from the log and from
// held messages, and deletes their snapshots. Each message keeps its id, type
// and version. A tombstone at the stream's next version tells consumers.
//
// It commits in batches. After an error, call it again: that repeats nothing.
func EraseStreams(ctx context.Context, store *outbox.Store, streams []outbox.Stream, config EraseConfig) (Erasure, error) {
	e := eraser{store: store, db: sqldb.Of(store).WithTimeout(0), config: config}
	return e.finish(ctx, e.eraseStreams(ctx, distinct(streams)))
}

// EraseTenant is [EraseStreams] for all of a tenant's streams, and also erases its
// messages that have no stream. Stop the tenant's writers first. From then on, no
// import or backfill takes in what the tenant had before.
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
	if err == nil {
		e.Unreachable, err = unreachableCopies(ctx, e.db, e.config)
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
	err := yielding(ctx, e.db, `LOCK TABLE postrider.erased_tenants`, func(tx *sqldb.Tx, _ int) error {
		_, err := tx.Exec(`INSERT INTO postrider.erased_tenants VALUES ($1, {now})
			ON CONFLICT (tenant) DO UPDATE SET erased_at = excluded.erased_at`, tenant)
		return err
	})
	for after := (outbox.Stream{Tenant: tenant}); err == nil; {
		var heads []outbox.Head
		if heads, err = e.store.Heads(ctx, outbox.Selection{Tenants: []string{tenant}}, after); len(heads) == 0 {
			break
		}
		streams := make([]outbox.Stream, len(heads))
		for i, head := range heads {
			streams[i], after = head.Stream, head.Stream
		}
		err = e.eraseStreams(ctx, streams)
	}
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
	begun, err := sqldb.Column[int64](tx, `SELECT t.version FROM `+tx.Probe("postrider.streams", sameStream), streamSet(unknown))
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
			tombstone.Type = outbox.TombstoneType
			m, err := e.store.NewMessage(stream, tombstone)
			if err != nil {
				return nil, err
			}
			m.Erased = true
			last[stream] = w.add(m)
		}
	}
	return last, w.flush(ctx)
}

func versionSet(versions map[outbox.Stream]int64) *sqldb.Set {
	set := newStreamSet("high bigint")
	for _, s := range slices.SortedFunc(maps.Keys(versions), outbox.Stream.Compare) {
		set.Add(s.Tenant, s.Type, s.ID, versions[s])
	}
	return set
}

// blankMessages takes an empty payload as $1.
const blankMessages = `UPDATE postrider.messages SET payload = $1, headers = '', flags = flags | 2 WHERE flags & 2 = 0 AND `

// among is a condition on position that PostgreSQL cannot turn into a scan of the table.
func among(tx *sqldb.Tx, query string) string {
	return tx.Pick(`position = ANY(ARRAY(`+query+`))`, `position IN (`+query+`)`)
}

// blank removes each stream's content up to a version from every table that has any.
func blank(tx *sqldb.Tx, last map[outbox.Stream]int64) (messages int64, err error) {
	upTo := func(table string) string {
		return among(tx, `SELECT t.position FROM `+tx.Probe(table, sameStream+` AND t.version > 0 AND t.version <= s.high`))
	}
	if messages, err = tx.Exec(blankMessages+upTo("postrider.messages"), []byte{}, versionSet(last)); err != nil {
		return 0, err
	}
	if _, err := tx.Exec(`DELETE FROM postrider.snapshots WHERE `+upTo("postrider.snapshots"), versionSet(last)); err != nil {
		return 0, err
	}
	var tombstones []*outbox.Message
	for stream, version := range last {
		tombstones = append(tombstones, &outbox.Message{Stream: stream, Version: version, Topic: stream.Type, OccurredAt: time.Now()})
	}
	return messages, blankHeld(tx, tombstones)
}

// blankQuotes clears the texts that may quote any message. A route that is still
// stuck says why again.
func blankQuotes(tx *sqldb.Tx) error {
	const note = "its text was removed by an erasure"
	if _, err := tx.Exec(`UPDATE postrider.routes SET error = $1 WHERE error NOT IN ('', $1)`, note); err != nil {
		return err
	}
	_, err := tx.Exec(`UPDATE postrider.rebuilds SET examples = '', error = CASE error WHEN '' THEN '' ELSE $1 END
		WHERE examples <> '' OR error NOT IN ('', $1)`, note)
	return err
}

func blankHeld(tx *sqldb.Tx, tombstones []*outbox.Message) error {
	// The recursion steps through the index from one owner to the next.
	owners, err := sqldb.Column[held.Owner](tx, `WITH RECURSIVE owners(name) AS (
			SELECT min(owner) FROM postrider.held
			UNION ALL SELECT (SELECT min(owner) FROM postrider.held WHERE owner > name) FROM owners WHERE name IS NOT NULL
		) SELECT name FROM owners WHERE name IS NOT NULL`)
	if err != nil {
		return err
	}
	var lanes []string
	for _, m := range tombstones {
		lanes = append(lanes, held.Lane(m))
	}
	for _, owner := range owners {
		if err := owner.Erase(tx, tombstones); err != nil {
			return err
		}
		if _, err := owner.Wake(tx, lanes); err != nil {
			return err
		}
	}
	return blankQuotes(tx)
}

// eraseUnordered has no index to use, so it takes the log a stretch at a time.
func (e *eraser) eraseUnordered(ctx context.Context, tenant string) error {
	const stretch = 20_000
	for from := (sql.NullInt64{Valid: true}); from.Valid; {
		var blanked int64
		var next sql.NullInt64
		err := yielding(ctx, e.db, "", func(tx *sqldb.Tx, _ int) (err error) {
			if blanked, err = tx.Exec(blankMessages+`position BETWEEN $2 AND $3 AND version = 0 AND tenant = $4`,
				[]byte{}, from.Int64, from.Int64+stretch, tenant); err != nil {
				return err
			}
			return tx.Row(`SELECT min(position) FROM postrider.messages WHERE position > $1`, from.Int64+stretch).Scan(&next)
		})
		if err != nil {
			return err
		}
		from, e.Messages = next, e.Messages+blanked
	}
	return yielding(ctx, e.db, "", func(tx *sqldb.Tx, _ int) error {
		var tombstones []*outbox.Message
		if err := tx.Query(func(rows *sql.Rows) error {
			var m outbox.Message
			var id string
			var envelope []byte
			if err := errors.Join(rows.Scan(&id, &envelope), json.Unmarshal(envelope, &m)); err != nil {
				return err
			}
			if m.ID = id; m.Stream.Tenant == tenant {
				tombstones = append(tombstones, &m)
			}
			return nil
		}, `SELECT id, envelope FROM postrider.held WHERE version = 0`); err != nil {
			return err
		}
		return blankHeld(tx, tombstones)
	})
}
