package sqltopic

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	watermillsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/watermill"
)

// rowsPerInsert keeps a statement well below PostgreSQL's 65,535 arguments.
const rowsPerInsert = 1000

var errFollowsRefused = errors.New("sqltopic: an earlier message of the stream was not accepted")

// A Sink writes each batch in one transaction, and creates missing tables.
type Sink struct {
	db      sqldb.DB
	created sync.Map // the topics whose tables are known to exist
}

// NewSink returns a sink on "postgres://…". It does not connect.
func NewSink(databaseURL string) (*Sink, error) {
	db, err := open(databaseURL)
	if err != nil {
		return nil, err
	}
	return &Sink{db: db}, nil
}

// KeepsOrder is true: a stream's messages take their offsets in the order given.
func (*Sink) KeepsOrder() bool { return true }

// Ping checks that the database answers.
func (s *Sink) Ping(ctx context.Context) error {
	_, err := s.db.Exec(ctx, "SELECT")
	return err
}

// Close closes the connections.
func (s *Sink) Close() error { return s.db.Pool.Close() }

// Publish implements [outbox.Sink].
func (s *Sink) Publish(ctx context.Context, batch []outbox.Message) []error {
	err := s.insert(ctx, batch)
	if err == nil {
		return nil
	}
	results := outbox.FailAll(len(batch), err)
	if !outbox.IsPermanent(err) {
		return results
	}
	// A table that someone else made may take only JSON, or only short ids. One at
	// a time, each message shows whether it was the one refused.
	stopped := map[outbox.Stream]bool{}
	for i, m := range batch {
		if stopped[m.Stream] {
			results[i] = errFollowsRefused
			continue
		}
		results[i] = s.insert(ctx, batch[i:i+1])
		if results[i] != nil && !outbox.IsPermanent(results[i]) {
			copy(results[i:], outbox.FailAll(len(batch), results[i]))
			break
		}
		stopped[m.Stream] = results[i] != nil && m.HasStream()
	}
	return results
}

func (s *Sink) insert(ctx context.Context, batch []outbox.Message) error {
	byTopic := map[string][]*message.Message{}
	for _, m := range batch {
		byTopic[m.Topic] = append(byTopic[m.Topic], watermill.Encode(m))
	}
	for topic := range byTopic {
		if _, ok := s.created.Load(topic); ok {
			continue
		}
		if err := create(ctx, s.db, Schema().SchemaInitializingQueries(topic)...); err != nil {
			return outbox.Unavailable(fmt.Errorf("sqltopic: prepare topic %q: %w", topic, err), 0)
		}
		s.created.Store(topic, true)
	}
	err := s.db.Update(ctx, func(tx *sqldb.Tx) error {
		if err := tx.Guard(s.db.Timeout); err != nil {
			return err
		}
		publisher, err := watermillsql.NewPublisher(tx.SQL, watermillsql.PublisherConfig{SchemaAdapter: Schema()}, nil)
		if err != nil {
			return err
		}
		for topic, messages := range byTopic {
			if _, err := tx.Exec(`SELECT pg_notify($1, $2)`, wakeChannel, WatermillTopic(topic)); err != nil {
				return err
			}
			for chunk := range slices.Chunk(messages, rowsPerInsert) {
				if err := publisher.Publish(WatermillTopic(topic), chunk...); err != nil {
					return fmt.Errorf("topic %q: %w", topic, err)
				}
			}
		}
		return nil
	})
	switch {
	case err == nil:
		return nil
	case sqldb.IsBadData(err):
		return outbox.Permanent(fmt.Errorf("sqltopic: %w", err))
	}
	s.created.Clear() // a table may have been dropped
	return outbox.Unavailable(fmt.Errorf("sqltopic: %w", err), 0)
}
