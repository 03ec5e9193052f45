package archive

import (
	"context"
	"database/sql"
	"encoding/json"
	"maps"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/snapshot"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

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
