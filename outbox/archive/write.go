package archive

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/snapshot"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// sameStream joins a row s of a streamSet to the rows t of its stream.
const sameStream = `t.tenant = s.tenant AND t.stream_type = s.stream_type AND t.stream_id = s.stream_id`

// ofStream finds the messages m of a row t of the streams table.
const ofStream = `FROM postrider.messages m WHERE m.tenant = t.tenant AND m.stream_type = t.stream_type AND m.stream_id = t.stream_id`

// oldestHeld is [outbox.Head.Oldest] for a row t of the streams table.
const oldestHeld = `coalesce((SELECT m.version ` + ofStream + ` AND m.version > 0 ORDER BY m.version LIMIT 1), t.version + 1)`

func newStreamSet(columns ...string) *sqldb.Set {
	return sqldb.NewSet(append([]string{"tenant text", "stream_type text", "stream_id text"}, columns...)...)
}

func streamSet(streams []outbox.Stream) *sqldb.Set {
	set := newStreamSet()
	for _, s := range streams {
		set.Add(s.Tenant, s.Type, s.ID)
	}
	return set
}

func distinct(streams []outbox.Stream) []outbox.Stream {
	return slices.Compact(slices.SortedFunc(slices.Values(streams), outbox.Stream.Compare))
}

// A writer appends to many streams in a few statements, where Append would take
// a round trip for each.
type writer struct {
	tx        *sqldb.Tx
	heads     map[outbox.Stream]*head
	messages  []outbox.Message
	snapshots []snapshot.Snapshot
	// drawers are the messages and snapshots, in the order that their positions must have.
	drawers []drawer
}

type head struct {
	version, oldest, erased int64
	stored                  int64 // the version in the database
}

type drawer struct {
	isSnapshot bool
	index      int
}

// newWriter reads the heads of the streams that will be written.
func newWriter(tx *sqldb.Tx, streams []outbox.Stream) (*writer, error) {
	w := &writer{tx: tx, heads: map[outbox.Stream]*head{}}
	for _, stream := range streams {
		w.heads[stream] = &head{oldest: 1}
	}
	return w, tx.Query(func(rows *sql.Rows) error {
		var s outbox.Stream
		var h head
		err := rows.Scan(&s.Tenant, &s.Type, &s.ID, &h.stored, &h.erased, &h.oldest)
		h.version, w.heads[s] = h.stored, &h
		return err
	}, `SELECT t.tenant, t.stream_type, t.stream_id, t.version, t.erased, `+oldestHeld+` FROM `+tx.Probe("postrider.streams", sameStream),
		streamSet(streams))
}

// add queues a message at its stream's next version, and returns that.
func (w *writer) add(m outbox.Message) int64 {
	if m.Stream.ID != "" {
		h := w.heads[m.Stream]
		h.version++
		if m.Version = h.version; m.Erased {
			h.erased = m.Version
		}
	}
	w.drawers, w.messages = append(w.drawers, drawer{false, len(w.messages)}), append(w.messages, m)
	return m.Version
}

func (w *writer) addSnapshot(s snapshot.Snapshot) {
	w.drawers, w.snapshots = append(w.drawers, drawer{true, len(w.snapshots)}), append(w.snapshots, s)
}

var errOvertaken = errors.New("another transaction appended to one of the streams meanwhile")

// flush writes the streams' rows and only then draws positions, as an append does.
func (w *writer) flush(ctx context.Context) error {
	if err := w.advanceStreams(); err != nil || len(w.drawers) == 0 {
		return err
	}
	positions, err := snapshot.DrawPositions(ctx, w.tx.DB, w.tx.SQL, len(w.drawers))
	if err != nil {
		return err
	}
	for i, d := range w.drawers {
		if d.isSnapshot {
			w.snapshots[d.index].Position = positions[i]
		} else {
			w.messages[d.index].Position = positions[i]
		}
	}
	set := newStreamSet("position bigint", "version bigint", "occurred_at bigint", "flags smallint", "id text", "type text",
		"topic text", "key text", "content_type text", "headers text", "payload bytea")
	for _, m := range w.messages {
		var headers []byte
		if len(m.Headers) > 0 {
			headers, _ = json.Marshal(m.Headers) // strings always encode
		}
		flags := bit(m.Baseline, sqldb.FlagBaseline) | bit(m.Erased, sqldb.FlagErased) | bit(m.Imported, sqldb.FlagImported)
		set.Add(m.Stream.Tenant, m.Stream.Type, m.Stream.ID, m.Position, m.Version, m.OccurredAt.UnixMicro(), flags,
			m.ID, m.Type, m.Topic, m.Key, m.ContentType, string(headers), m.Payload)
	}
	if _, err := w.tx.Exec(`INSERT INTO postrider.messages (tenant, stream_type, stream_id, position, version, occurred_at, flags,
		id, type, topic, key, content_type, headers, payload, stored_at) SELECT *, {now} FROM {set}`, set); err != nil {
		return err
	}
	return snapshot.Insert(ctx, w.tx.DB, w.tx.SQL, w.snapshots...)
}

func bit(set bool, value int64) int64 {
	if set {
		return value
	}
	return 0
}

func (w *writer) advanceStreams() error {
	set := newStreamSet("added bigint", "erased bigint")
	for _, s := range slices.SortedFunc(maps.Keys(w.heads), outbox.Stream.Compare) {
		if h := w.heads[s]; h.version > h.stored {
			set.Add(s.Tenant, s.Type, s.ID, h.version-h.stored, h.erased)
		}
	}
	return w.tx.Query(func(rows *sql.Rows) error {
		var s outbox.Stream
		var version int64
		if err := rows.Scan(&s.Tenant, &s.Type, &s.ID, &version); err != nil || version == w.heads[s].version {
			return err
		}
		return errOvertaken
	}, `INSERT INTO postrider.streams AS t (tenant, stream_type, stream_id, version, erased, updated_at)
		SELECT *, {now} FROM {set} WHERE true
		ON CONFLICT (tenant, stream_type, stream_id) DO UPDATE
		SET version = t.version + excluded.version, erased = excluded.erased, updated_at = excluded.updated_at
		RETURNING tenant, stream_type, stream_id, version`, set)
}

// yielding runs work in a transaction that gives way to live writers: it waits
// for a lock for less than the time after which PostgreSQL would pick the victim
// of a deadlock, and then starts again. work is told how often it has had to.
// prelude is SQL that PostgreSQL runs before the transaction takes a snapshot.
func yielding(ctx context.Context, db sqldb.DB, prelude string, work func(tx *sqldb.Tx, retries int) error) error {
	backoff := retry.Backoff{Min: 2 * time.Millisecond, Max: time.Second}
	for retries := 0; ; retries++ {
		err := db.Update(ctx, func(tx *sqldb.Tx) error {
			if tx.IsPostgres() {
				if _, err := tx.Exec(`SET LOCAL lock_timeout = '250ms';` + prelude); err != nil {
					return err
				}
			}
			if err := tx.Guard(time.Minute); err != nil {
				return err
			}
			return work(tx, retries)
		})
		if !sqldb.IsContention(err) && !errors.Is(err, errOvertaken) {
			return err
		}
		if !retry.Sleep(ctx, backoff.Delay(retries+1, nil)) {
			return errors.Join(ctx.Err(), err)
		}
	}
}

// erasedTenants returns when each tenant of the streams was erased, if it was.
func erasedTenants(tx *sqldb.Tx, streams []outbox.Stream) (map[string]time.Time, error) {
	tenants := map[string]bool{}
	for _, stream := range streams {
		tenants[stream.Tenant] = true
	}
	erased := map[string]time.Time{}
	return erased, tx.Query(func(rows *sql.Rows) error {
		var tenant string
		var at sql.NullInt64
		err := rows.Scan(&tenant, &at)
		erased[tenant] = sqldb.Time(at)
		return err
	}, `SELECT tenant, erased_at FROM postrider.erased_tenants WHERE tenant = ANY($1)`, slices.Collect(maps.Keys(tenants)))
}
