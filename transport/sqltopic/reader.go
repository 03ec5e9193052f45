package sqltopic

import (
	"context"
	"database/sql"
	"encoding/json"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/internal/holes"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/watermill"
)

// A reader follows one topic for one group. Offsets commit out of order, so, as
// in the log, its place is the highest offset read and the holes below it.
type reader struct {
	SourceConfig
	db    sqldb.DB
	topic string
	woken chan struct{}

	// payloadSize is an SQL expression, and empty until the tables are prepared.
	payloadSize string
	// Only the transactions in writers can still fill a hole below watchedUpTo.
	watchedUpTo int64
	writers     []string
}

var createOffsets = createOnce("postrider_topic_offsets", `CREATE TABLE IF NOT EXISTS postrider_topic_offsets (
	topic text, consumer_group text, highest bigint NOT NULL DEFAULT 0, holes jsonb NOT NULL DEFAULT '[]',
	PRIMARY KEY (topic, consumer_group))`)

func (r *reader) prepare(ctx context.Context) error {
	if err := create(ctx, r.db, append(Schema().SchemaInitializingQueries(r.topic), createOffsets)...); err != nil {
		return err
	}
	var indexed bool
	err := r.db.Update(ctx, func(tx *sqldb.Tx) error {
		_, err := tx.Exec(`INSERT INTO postrider_topic_offsets (topic, consumer_group) VALUES ($1, $2) ON CONFLICT DO NOTHING`,
			r.topic, r.Group)
		if err != nil {
			return err
		}
		// A table that Watermill made has no index by offset, and may have JSON payloads.
		return tx.Row(`SELECT CASE atttypid WHEN 'bytea'::regtype THEN 'octet_length(payload)' ELSE 'octet_length(payload::text)' END,
				EXISTS (SELECT FROM pg_index JOIN pg_attribute a ON a.attrelid = indrelid AND a.attnum = indkey[0]
					WHERE indrelid = $1::regclass AND a.attname = 'offset' AND indisvalid)
			FROM pg_attribute WHERE attrelid = $1::regclass AND attname = 'payload'`, tableName(r.topic)).Scan(&r.payloadSize, &indexed)
	})
	if err != nil || indexed {
		return err
	}
	// Building the index stops the topic's publishers, so it has to be quick.
	_, err = r.db.Exec(ctx, `SET LOCAL statement_timeout = '1s'; CREATE INDEX IF NOT EXISTS "`+
		hashOf(r.topic)+`_offset" ON `+table(r.topic)+` ("offset")`)
	if err != nil {
		r.Logger.Warn("the topic has no index by offset, so reading it is slow", "topic", r.topic, "error", err,
			"remedy", "CREATE INDEX CONCURRENTLY ON "+tableName(r.topic)+` ("offset")`)
	}
	return nil
}

// deliverBatch reports whether there was a batch to deliver.
func (r *reader) deliverBatch(ctx context.Context, sink outbox.Sink) (delivered bool, err error) {
	if r.payloadSize == "" {
		err = r.prepare(ctx)
	}
	if err == nil {
		err = r.db.Update(ctx, func(tx *sqldb.Tx) error {
			ours, err := r.takeTurn(tx)
			if ours {
				delivered, err = r.advance(ctx, tx, sink)
			}
			return err
		})
	}
	if err != nil {
		r.payloadSize, r.watchedUpTo = "", 0 // it may be another database that answers next
	}
	return delivered, err
}

// takeTurn locks the group's place, if there may be something to read. It is an
// advisory lock because a row lock takes a transaction id, and that would hold up
// Watermill's subscribers for as long as the sink takes.
func (r *reader) takeTurn(tx *sqldb.Tx) (ours bool, err error) {
	err = tx.Row(`SELECT CASE WHEN holes <> '[]' OR highest < (SELECT max("offset") FROM `+table(r.topic)+`)
			THEN pg_try_advisory_xact_lock($3) ELSE false END
		FROM postrider_topic_offsets WHERE topic = $1 AND consumer_group = $2`,
		r.topic, r.Group, tx.LockKey(tableName(r.topic)+r.Group)).Scan(&ours)
	return ours && err == nil, err
}

func (r *reader) advance(ctx context.Context, tx *sqldb.Tx, sink outbox.Sink) (delivered bool, err error) {
	if err := tx.Guard(r.db.Timeout); err != nil {
		return false, err
	}
	highest, before, err := r.load(tx)
	if err != nil {
		return false, err
	}
	var settled int64
	if len(before) > 0 {
		if settled, err = r.settledUpTo(tx, highest); err != nil {
			return false, err
		}
	}
	tracker := holes.New(highest, before)
	batch, found, err := r.read(tx, tracker.Wanted())
	if err != nil {
		return false, err
	}
	if len(found) > 0 {
		last := found[len(found)-1]
		// The read may have stopped at a limit, and so says nothing of what lies above it.
		highest, settled = max(highest, last), min(settled, last)
		// A process that freezes loses its transaction, and so its turn.
		err := broker.Offer(ctx, sink, batch, r.db.Timeout/4, func() error {
			_, err := tx.Exec("SELECT")
			return err
		})
		if err != nil {
			return false, err
		}
	}
	tracker.Advance(holes.Snapshot{}, found, false)
	after := slices.DeleteFunc(tracker.Holes()[1], func(hole holes.Range) bool { return hole.High <= settled })
	if len(found) == 0 && len(after) == len(before) {
		return false, nil
	}
	text, _ := json.Marshal(after) // integers always encode
	_, err = tx.Exec(`UPDATE postrider_topic_offsets SET highest = $3, holes = $4 WHERE topic = $1 AND consumer_group = $2`,
		r.topic, r.Group, highest, string(text))
	return len(found) > 0, err
}

func (r *reader) load(tx *sqldb.Tx) (highest int64, open []holes.Range, err error) {
	// Statistics from when the table was small would have the read sort the whole backlog.
	if _, err := tx.Exec(`SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off`); err != nil {
		return 0, nil, err
	}
	var text []byte
	err = tx.Row(`SELECT highest, holes FROM postrider_topic_offsets WHERE topic = $1 AND consumer_group = $2`,
		r.topic, r.Group).Scan(&highest, &text)
	if err == nil {
		err = json.Unmarshal(text, &open)
	}
	return highest, open, err
}

// settledUpTo returns an offset below which the next read will find every row that
// can ever commit, or 0. Any INSERT locks the table before it draws an offset and
// until its transaction ends, so this holds whoever the publisher is.
func (r *reader) settledUpTo(tx *sqldb.Tx, highest int64) (int64, error) {
	writers, err := tx.Column[string](`SELECT CASE WHEN pid IS NULL THEN 'prepared' ELSE virtualtransaction END
		FROM pg_locks WHERE relation = $1::regclass AND mode = 'RowExclusiveLock'
		AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`, tableName(r.topic))
	// A writer changes its name when it is prepared, and so could be any of those watched.
	if err != nil || slices.Contains(writers, "prepared") {
		return 0, err
	}
	if r.watchedUpTo == 0 {
		r.watchedUpTo, r.writers = highest, writers
	}
	if slices.ContainsFunc(r.writers, func(writer string) bool { return slices.Contains(writers, writer) }) {
		return 0, nil
	}
	settled := r.watchedUpTo
	r.watchedUpTo = 0
	return settled, nil
}

// read covers the holes and the tail in one snapshot, in order of offset.
func (r *reader) read(tx *sqldb.Tx, wanted []holes.Range) (batch []outbox.Message, found []int64, err error) {
	ranges := sqldb.NewSet("low bigint", "high bigint")
	for _, w := range wanted {
		ranges.Add(w.Low, w.High)
	}
	err = tx.Query(func(rows *sql.Rows) error {
		var offset int64
		var payload, metadata []byte
		var m message.Message
		if err := rows.Scan(&offset, &m.UUID, &payload, &metadata); err != nil {
			return err
		}
		m.Payload = payload
		unreadable := json.Unmarshal(metadata, &m.Metadata) != nil
		if unreadable {
			m.Metadata = message.Metadata{"metadata": string(metadata)}
		}
		decoded := watermill.Decode(r.topic, &m)
		if unreadable {
			decoded.Defect = "the metadata is not a JSON object of strings"
		}
		batch, found = append(batch, decoded), append(found, offset)
		return nil
	}, `SELECT "offset", uuid, payload, coalesce(metadata::text, 'null') FROM (
			SELECT *, sum(`+r.payloadSize+`) OVER (ORDER BY "offset" ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
			FROM (SELECT t.* FROM `+tx.ProbeFirst(table(r.topic), `"offset" BETWEEN s.low AND s.high`, `"offset"`, "$1")+`
				ORDER BY "offset" LIMIT $1) first) sized
		WHERE coalesce(bytes_before, 0) < $2 ORDER BY "offset"`, r.BatchSize, r.BatchBytes, ranges)
	return batch, found, err
}
