package outbox

import (
	"context"
	"database/sql"

	"github.com/postrider/postrider/internal/sqldb"
)

// writePostgres leaves the rules of appending to the function that SQL callers use too.
func (s *Store) writePostgres(ctx context.Context, tx Tx, stream Stream, expected int64, messages []Message) (int64, error) {
	const call = sqldb.Hot + `SELECT postrider.append_unchecked($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, `
	query := call + `NULL)`
	args := append([]any{stream.Tenant, stream.Type, stream.ID, sql.NullInt64{Int64: expected, Valid: expected != AnyVersion}}, eventColumns(&messages[0])...)
	if len(messages) > 1 {
		query, args = call+`ARRAY(SELECT ROW(s.*)::postrider.event FROM {set}))`, append(args, eventSet(messages[1:]))
	}
	var version int64
	err := s.db.QueryIn(ctx, tx, sqldb.Into(&version), query, args...)
	if version < 0 {
		return 0, &ConflictError{Stream: stream, Expected: expected, Actual: -1 - version}
	}
	return version, err
}

// writeSQLite works in a savepoint, because a failed statement does not abort a
// SQLite transaction, and the caller might commit half an append.
func (s *Store) writeSQLite(ctx context.Context, tx Tx, stream Stream, expected int64, messages []Message) (head int64, err error) {
	if err := s.db.QueryIn(ctx, tx, nil, `SAVEPOINT outbox_append`); err != nil {
		return 0, err
	}
	defer func() {
		ctx := context.WithoutCancel(ctx)
		if err != nil {
			_ = s.db.QueryIn(ctx, tx, nil, `ROLLBACK TO outbox_append`) // fails only if the transaction is gone
		}
		if released := s.db.QueryIn(ctx, tx, nil, `RELEASE outbox_append`); err == nil {
			err = released
		}
	}()

	count := int64(len(messages))
	if stream.ID != "" {
		err = s.db.QueryIn(ctx, tx, sqldb.Into(&head), `
			INSERT INTO postrider.streams (tenant, stream_type, stream_id, version, updated_at) VALUES ($1, $2, $3, $4, {now})
			ON CONFLICT DO UPDATE SET version = version + $4, updated_at = {now} RETURNING version`,
			stream.Tenant, stream.Type, stream.ID, count)
		if err != nil {
			return 0, err
		}
		if expected != AnyVersion && head-count != expected {
			return 0, &ConflictError{Stream: stream, Expected: expected, Actual: head - count}
		}
	}
	err = s.db.QueryIn(ctx, tx, nil, `
		INSERT INTO postrider.messages (id, type, topic, key, content_type, headers, occurred_at, flags, payload,
			tenant, stream_type, stream_id, version, stored_at)
		SELECT s.*, $1, $2, $3, CASE WHEN $3 = '' THEN 0 ELSE $4 + row_number() OVER () END, {now} FROM {set}`,
		stream.Tenant, stream.Type, stream.ID, head-count, eventSet(messages))
	return head, err
}

func eventSet(messages []Message) *sqldb.Set {
	set := sqldb.NewSet("id text", "type text", "topic text", "key text", "content_type text", "headers text",
		"occurred_at bigint", "flags smallint", "payload bytea")
	for i := range messages {
		set.Add(eventColumns(&messages[i])...)
	}
	return set
}
