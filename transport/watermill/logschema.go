package watermill

import (
	"cmp"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	watermillsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// LogConfig holds the settings of [NewLogSchema]. The zero value is the defaults.
type LogConfig struct {
	// Key returns a message's partition key, and has the signature of
	// watermill-kafka's GeneratePartitionKey. Messages with the same topic and key
	// form a stream, and keep their order. Those with no key, which by default is
	// all of them, are not ordered.
	Key func(topic string, m *message.Message) (string, error)
	// ForwarderTopic is the topic whose messages are in the forwarder's envelope,
	// and are taken out of it. As in the forwarder, it is "forwarder_topic" by default.
	ForwarderTopic string
	// Marshaler reads that envelope. It is the forwarder's JSON by default.
	Marshaler forwarder.Marshaler
	// MaxPayloadBytes is the largest payload taken, 1 MiB by default.
	MaxPayloadBytes int
}

// KeyFromMetadata returns a [LogConfig.Key] that reads the named metadata.
func KeyFromMetadata(name string) func(string, *message.Message) (string, error) {
	return func(_ string, m *message.Message) (string, error) { return m.Metadata.Get(name), nil }
}

type logSchema struct {
	db     sqldb.DB
	config LogConfig
}

// NewLogSchema returns a schema adapter with which a watermill-sql publisher
// appends to store's log, in the publisher's own transaction. The store must be
// on PostgreSQL, and migrated. A relay reads the log; a subscriber cannot.
//
// A message's id is its UUID, unless that is empty or already in the log. Either
// way, Watermill's subscribers get the UUID that it was published with.
func NewLogSchema(store *outbox.Store, config LogConfig) (watermillsql.SchemaAdapter, error) {
	switch {
	case store == nil || store.Dialect() != outbox.Postgres:
		return nil, errors.New("watermill: the log's schema adapter needs a store on PostgreSQL")
	case config.MaxPayloadBytes < 0:
		return nil, errors.New("watermill: MaxPayloadBytes is negative")
	}
	config.ForwarderTopic = cmp.Or(config.ForwarderTopic, "forwarder_topic")
	config.MaxPayloadBytes = cmp.Or(config.MaxPayloadBytes, outbox.DefaultMaxPayloadBytes)
	if config.Marshaler == nil {
		config.Marshaler = forwarder.DefaultMarshaler{}
	}
	return logSchema{db: sqldb.Of(store), config: config}, nil
}

func (s logSchema) InsertQuery(topic string, messages message.Messages) (watermillsql.Query, error) {
	rows := sqldb.NewSet("uuid text", "stream_id text", "type text", "topic text", "key text", "content_type text", "headers jsonb", "payload bytea")
	for _, m := range messages {
		if err := s.add(rows, topic, m); err != nil {
			return watermillsql.Query{}, fmt.Errorf("message %.80q: %w", m.UUID, err)
		}
	}
	// Each aggregate takes the rows as the set yields them, so the arrays are in step and in order.
	query, args := s.db.Bind(`SELECT postrider.append_watermill(array_agg(uuid), array_agg(stream_id), array_agg(type), array_agg(topic),
		array_agg(key), array_agg(content_type), array_agg(headers), array_agg(payload), $1) FROM {set}`, s.config.MaxPayloadBytes, rows)
	return watermillsql.Query{Query: query, Args: args}, nil
}

func (s logSchema) add(rows *sqldb.Set, topic string, m *message.Message) (err error) {
	if topic == s.config.ForwarderTopic {
		if topic, m, err = s.unwrap(m); err != nil {
			return err
		}
	}
	if topic == "" {
		return errors.New("the topic is empty")
	}
	if len(m.Payload) > s.config.MaxPayloadBytes {
		return &outbox.LimitError{Field: "payload", Size: len(m.Payload), Limit: s.config.MaxPayloadBytes}
	}
	var key string
	if s.config.Key != nil {
		if key, err = s.config.Key(topic, m); err != nil {
			return fmt.Errorf("its key: %w", err)
		}
	}
	if !isText(m.UUID) || !isText(topic) || !isText(key) {
		return errors.New("the UUID, topic and key must be UTF-8 with no NUL")
	}
	var contentType string
	headers := map[string]string{}
	for name, value := range m.Metadata {
		if !isText(name) || !isText(value) {
			return fmt.Errorf("metadata %.80q must be UTF-8 with no NUL", name)
		}
		if strings.EqualFold(name, wire.ContentType) {
			contentType = value
		}
		if name != wire.WatermillUUID {
			headers[name] = value
		}
	}
	if contentType == "" && !json.Valid(m.Payload) {
		contentType = "application/octet-stream"
	}
	headersJSON, _ := json.Marshal(headers) // strings always encode
	// Watermill's CQRS marshalers put the event's name in "name".
	rows.Add(m.UUID, streamID(key), cmp.Or(headers["name"], topic), topic, key, contentType, string(headersJSON), []byte(m.Payload))
	return nil
}

func isText(s string) bool { return utf8.ValidString(s) && !strings.Contains(s, "\x00") }

// streamID is nil for no stream. "0" is a good key, but is refused as a stream's id.
func streamID(key string) any {
	switch {
	case key == "":
		return nil
	case outbox.IsPlaceholderID(key):
		return "key:" + key
	}
	return key
}

func (s logSchema) unwrap(wrapped *message.Message) (topic string, m *message.Message, err error) {
	var envelope struct {
		DestinationTopic string            `json:"destination_topic"`
		UUID             string            `json:"uuid"`
		Payload          []byte            `json:"payload"`
		Metadata         map[string]string `json:"metadata"`
	}
	if err := s.config.Marshaler.Unmarshal(wrapped.Payload, &envelope); err != nil {
		return "", nil, fmt.Errorf("topic %q is for the forwarder's envelopes, and this is not one: %w", s.config.ForwarderTopic, err)
	}
	if envelope.DestinationTopic == "" {
		return "", nil, fmt.Errorf("topic %q is for the forwarder's envelopes, and this has no destination_topic", s.config.ForwarderTopic)
	}
	m = message.NewMessageWithContext(wrapped.Context(), envelope.UUID, envelope.Payload)
	m.Metadata = envelope.Metadata
	return envelope.DestinationTopic, m, nil
}

// SchemaInitializingQueries has none: the store's migrations make the log.
func (logSchema) SchemaInitializingQueries(string) []watermillsql.Query { return nil }

const cannotSubscribe = "a subscriber cannot read the Postrider log; run a relay, and subscribe to its sink"

// SelectQuery cannot return an error, so it returns a statement that raises one.
func (logSchema) SelectQuery(string, string, watermillsql.OffsetsAdapter) watermillsql.Query {
	return watermillsql.Query{Query: "DO $$ BEGIN RAISE EXCEPTION '" + cannotSubscribe + "'; END $$"}
}

func (logSchema) UnmarshalMessage(watermillsql.Scanner) (watermillsql.Row, error) {
	return watermillsql.Row{}, errors.New(cannotSubscribe)
}

func (logSchema) SubscribeIsolationLevel() sql.IsolationLevel { return sql.LevelDefault }
