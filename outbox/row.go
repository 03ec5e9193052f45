package outbox

import (
	"cmp"
	"encoding/json"
	"fmt"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
)

// envelopeColumns are the columns of the log that a rowScanner reads before the payload.
const envelopeColumns = `position, version, occurred_at, flags, id, tenant, stream_type, stream_id,
	type, topic, key, content_type, headers`

// eventColumns returns the stored form of what differs between the events of one append.
func eventColumns(m *Message) []any {
	var headers []byte
	if len(m.Headers) > 0 {
		headers, _ = json.Marshal(m.Headers) // strings always encode
	}
	var flags int64
	if m.Baseline {
		flags = sqldb.FlagBaseline
	}
	return []any{m.ID, m.Type, m.Topic, m.Key, m.ContentType, string(headers), m.OccurredAt.UnixMicro(), flags, m.Payload}
}

// A rowScanner reads rows of the log, and totals the size of their payloads and headers.
type rowScanner struct {
	bytes int

	dest              []any
	m                 Message
	occurredAt, flags int64
	headers           string
}

// newRowScanner scans envelopeColumns, the payload, and any further columns into extra.
func newRowScanner(extra ...any) *rowScanner {
	s := &rowScanner{}
	m := &s.m
	s.dest = append([]any{&m.Position, &m.Version, &s.occurredAt, &s.flags, &m.ID, &m.Stream.Tenant, &m.Stream.Type,
		&m.Stream.ID, &m.Type, &m.Topic, &m.Key, &m.ContentType, &s.headers, &m.Payload}, extra...)
	return s
}

func (s *rowScanner) scan(rows sqldb.Rows) (Message, error) {
	if err := rows.Scan(s.dest...); err != nil {
		return Message{}, err
	}
	m := s.m
	s.bytes += len(m.Payload) + len(s.headers)
	m.OccurredAt = time.UnixMicro(s.occurredAt).UTC()
	m.Topic = cmp.Or(m.Topic, m.Stream.Type, m.Type)
	m.ContentType = cmp.Or(m.ContentType, ContentTypeJSON)
	m.Baseline, m.Erased, m.Imported = s.flags&sqldb.FlagBaseline != 0, s.flags&sqldb.FlagErased != 0, s.flags&sqldb.FlagImported != 0
	if m.Payload == nil {
		m.Payload = []byte{}
	}
	if s.headers != "" {
		var headers map[string]string
		if err := json.Unmarshal([]byte(s.headers), &headers); err != nil {
			return Message{}, fmt.Errorf("the headers at position %d: %w", m.Position, err)
		}
		m.Headers = headers
	}
	return m, nil
}
