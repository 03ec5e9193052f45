package admin

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"math"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// An Entry is a message of a log, without its bytes.
type Entry struct {
	// Database is empty for a message that only a consumer knows.
	Database string `json:"database"`
	ID       string `json:"id"`
	outbox.Stream
	Version  int64     `json:"version"`
	Type     string    `json:"type"`
	Position int64     `json:"position"`
	StoredAt time.Time `json:"stored_at,omitzero"`
	Erased   bool      `json:"erased,omitempty"`
	Imported bool      `json:"imported,omitempty"`
}

const entryColumns = `id, tenant, stream_type, stream_id, version, type, position, stored_at, flags`

// readEntries returns the messages that the rest of a statement chooses.
func readEntries(d Database, tx *sqldb.Tx, rest string, args ...any) (entries []Entry, err error) {
	err = tx.Query(func(rows *sql.Rows) error {
		e := Entry{Database: d.Name}
		var flags int64
		err := rows.Scan(&e.ID, &e.Tenant, &e.Stream.Type, &e.Stream.ID, &e.Version, &e.Type, &e.Position, stored{&e.StoredAt}, &flags)
		e.Erased, e.Imported = flags&sqldb.FlagErased != 0, flags&sqldb.FlagImported != 0
		entries = append(entries, e)
		return err
	}, `SELECT `+entryColumns+` FROM postrider.messages `+rest, args...)
	return entries, err
}

// Recent returns the first database's last messages below a position, newest
// first. A position of 0 means the end, and a limit of 0 means 100.
func (a *Admin) Recent(ctx context.Context, before int64, limit int) (entries []Entry, err error) {
	if limit, err = checkLimit(limit); err != nil {
		return nil, err
	}
	d := a.databases[0]
	err = d.view(ctx, func(tx *sqldb.Tx) (err error) {
		entries, err = readEntries(d, tx, `WHERE position < $1 ORDER BY position DESC LIMIT $2`, cmp.Or(before, math.MaxInt64), limit)
		return err
	})
	return entries, err
}

// Message returns a message with its exact bytes, from a log or else from
// whoever holds it.
func (a *Admin) Message(ctx context.Context, id string) (outbox.Message, error) {
	if err := checkText(id); err != nil {
		return outbox.Message{}, err
	}
	var found []outbox.Message
	err := a.viewEach(ctx, func(_ Database, tx *sqldb.Tx) error {
		return tx.Query(func(rows *sql.Rows) error {
			m := outbox.Message{ID: id}
			var flags int64
			var headers []byte
			err := rows.Scan(&m.Position, &m.Stream.Tenant, &m.Stream.Type, &m.Stream.ID, &m.Version, &m.Type, &m.Topic, &m.Key,
				stored{&m.OccurredAt}, &m.ContentType, &flags, &headers, &m.Payload)
			if err == nil && len(headers) > 0 {
				err = json.Unmarshal(headers, &m.Headers)
			}
			m.Topic, m.ContentType = cmp.Or(m.Topic, m.Stream.Type, m.Type), cmp.Or(m.ContentType, outbox.ContentTypeJSON)
			m.Baseline, m.Erased, m.Imported = flags&sqldb.FlagBaseline != 0, flags&sqldb.FlagErased != 0, flags&sqldb.FlagImported != 0
			found = append(found, m)
			return err
		}, `SELECT position, tenant, stream_type, stream_id, version, type, topic, key, occurred_at, content_type, flags, headers, payload
			FROM postrider.messages WHERE id = $1`, id)
	})
	if err != nil {
		return outbox.Message{}, err
	}
	if len(found) > 0 {
		return found[0], nil
	}
	copies, err := a.Show(ctx, "", id)
	if errors.Is(err, ErrNotFound) {
		err = notFound("no message has the id %q", id)
	}
	if err != nil {
		return outbox.Message{}, err
	}
	return *copies[0].Message, nil
}
