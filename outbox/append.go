package outbox

import (
	"context"
	"errors"
	"fmt"
	"time"
	"uuid"

	"github.com/postrider/postrider/internal/sqldb"
)

// Tx is the caller's transaction: a *sql.Tx or *sqlx.Tx as it is, or another
// through pgxtx.From or gormtx.From. A pool cannot commit, and so is not a Tx.
type Tx interface {
	Commit() error
	Rollback() error
}

// ErrNotTransaction reports a pool or connection given in place of a transaction.
var ErrNotTransaction = sqldb.ErrNotTransaction

// Expected versions with a special meaning.
const (
	// NewStream expects that the stream has no events yet.
	NewStream int64 = 0
	// AnyVersion appends at the next version, whatever that is.
	AnyVersion int64 = -1
)

// ConflictError reports that a stream is not at the version expected. Nothing
// was written, and the transaction can go on.
type ConflictError struct {
	Stream           Stream
	Expected, Actual int64
}

func (e *ConflictError) Error() string {
	return fmt.Sprintf("stream %q is at version %d, not the expected %d", e.Stream, e.Actual, e.Expected)
}

// Append adds events to a stream whose last version is expected, in tx, and
// returns the new last version. It stores all of them or none. Other appends to
// the stream wait until tx ends.
//
// With no events it checks nothing and returns expected.
func (s *Store) Append(ctx context.Context, tx Tx, stream Stream, expected int64, events ...Event) (int64, error) {
	if err := stream.validate(); err != nil {
		return 0, fmt.Errorf("outbox: append: %w", err)
	}
	if expected < AnyVersion {
		return 0, fmt.Errorf("outbox: append: the expected version %d is negative", expected)
	}
	return s.append(ctx, tx, stream, expected, events)
}

// AppendUnordered adds events that belong to no stream. They are delivered in
// no particular order, and consumers deduplicate them by id alone.
func (s *Store) AppendUnordered(ctx context.Context, tx Tx, tenant string, events ...Event) error {
	_, err := s.append(ctx, tx, Stream{Tenant: tenant}, AnyVersion, events)
	return err
}

func (s *Store) append(ctx context.Context, tx Tx, stream Stream, expected int64, events []Event) (version int64, err error) {
	if len(events) == 0 {
		return expected, nil
	}
	messages := make([]Message, len(events))
	for i, event := range events {
		if messages[i], err = s.NewMessage(stream, event); err != nil {
			return 0, fmt.Errorf("outbox: append event %d of %d: %w", i+1, len(events), err)
		}
		messages[i].Headers = withTrace(ctx, messages[i].Headers)
	}
	write := s.writeSQLite
	if s.db.IsPostgres() {
		write = s.writePostgres
	}
	if version, err = write(ctx, tx, stream, expected, messages); err != nil {
		return 0, fmt.Errorf("outbox: append: %w", err)
	}
	return version, nil
}

// NewMessage encodes and checks an event as Append does, and stores nothing. The
// message is the first of its stream, and has no position.
func (s *Store) NewMessage(stream Stream, event Event) (Message, error) {
	raw, err := Encode(event)
	if err != nil {
		return Message{}, err
	}
	if len(raw.Payload) > s.config.MaxPayloadBytes {
		return Message{}, &LimitError{Field: "payload", Size: len(raw.Payload), Limit: s.config.MaxPayloadBytes}
	}
	m := Message{ID: raw.ID, Stream: stream, Type: raw.Type, Topic: raw.Topic, Key: raw.Key, OccurredAt: raw.OccurredAt,
		ContentType: raw.ContentType, Headers: raw.Headers, Payload: raw.Payload, Baseline: raw.Baseline}
	if stream.ID != "" {
		m.Version = 1
	}
	if m.ID == "" {
		m.ID = uuid.NewV7().String()
	}
	if m.OccurredAt.IsZero() {
		m.OccurredAt = time.Now()
	}
	m.OccurredAt = m.OccurredAt.UTC().Truncate(time.Microsecond)
	if m.Payload == nil {
		m.Payload = []byte{} // drivers send nil as NULL
	}
	return m, errors.Join(m.Validate(), checkHeaders(m.Headers))
}
