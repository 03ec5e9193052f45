package snapshot

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// Of calls each for the snapshots of distinct streams, the latest of a stream first.
func Of(tx *sqldb.Tx, streams []outbox.Stream, each func(Snapshot) error) error {
	if len(streams) == 0 {
		return nil
	}
	set := sqldb.NewSet("tenant text", "stream_type text", "stream_id text")
	for _, stream := range streams {
		set.Add(stream.Tenant, stream.Type, stream.ID)
	}
	return tx.Query(func(rows *sql.Rows) error {
		var s Snapshot
		var storedAt int64
		if err := rows.Scan(&s.Stream.Tenant, &s.Stream.Type, &s.Stream.ID, &s.Position, &s.Type, &storedAt, &s.Metadata, &s.Payload); err != nil {
			return err
		}
		s.StoredAt = time.UnixMicro(storedAt).UTC()
		return each(s)
	}, `SELECT t.tenant, t.stream_type, t.stream_id, t.position, t.type, t.stored_at, t.metadata, t.payload FROM `+
		tx.Probe("postrider.snapshots", `t.tenant = s.tenant AND t.stream_type = s.stream_type AND t.stream_id = s.stream_id`)+`
		ORDER BY t.version DESC, t.position DESC`, set)
}

// Insert stores snapshots that have their positions.
func Insert(ctx context.Context, db sqldb.DB, tx outbox.Tx, snapshots ...Snapshot) error {
	if len(snapshots) == 0 {
		return nil
	}
	set := sqldb.NewSet("position bigint", "version bigint", "stored_at bigint", "complete boolean",
		"tenant text", "stream_type text", "stream_id text", "type text", "metadata text", "payload bytea")
	for _, s := range snapshots {
		metadata, err := Parse(s.Metadata)
		if err != nil {
			return err
		}
		set.Add(s.Position, metadata.Version, s.StoredAt.UnixMicro(), metadata.Complete(),
			s.Stream.Tenant, s.Stream.Type, s.Stream.ID, s.Type, string(s.Metadata), s.Payload)
	}
	return db.QueryIn(ctx, tx, nil, `INSERT INTO postrider.snapshots SELECT * FROM {set}`, set)
}

// DrawPositions takes n ascending positions from the log's sequence, under the
// rules of the function append_unchecked. Lock the streams' rows first.
func DrawPositions(ctx context.Context, db sqldb.DB, tx outbox.Tx, n int) ([]int64, error) {
	positions := make([]int64, 0, n)
	if !db.IsPostgres() {
		var last int64
		err := db.QueryIn(ctx, tx, sqldb.Into(&last),
			`UPDATE sqlite_sequence SET seq = seq + $1 WHERE name = 'postrider.messages' RETURNING seq`, n)
		for i := range n {
			positions = append(positions, last-int64(n-1-i))
		}
		return positions, err
	}
	err := db.QueryIn(ctx, tx, func(rows sqldb.Rows) error {
		var position, visible int64
		if err := rows.Scan(&position, &visible); err != nil {
			return err
		}
		if position <= visible {
			return errors.New(db.Rewrite(`the position sequence is behind the log; run: SELECT setval('postrider.positions', max(position)) FROM postrider.messages`))
		}
		positions = append(positions, position)
		return nil
	}, `SELECT nextval('postrider.positions'), (SELECT coalesce(max(position), 0) FROM postrider.messages)
		FROM generate_series(1, $1) WHERE pg_current_xact_id() IS NOT NULL`, n)
	return positions, err
}
