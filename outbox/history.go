package outbox

import (
	"context"
	"database/sql"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
)

// An Archive is the history of streams, from which consumers repair gaps. A
// [Store] is one, and package archive reaches another service's over HTTP.
type Archive interface {
	// Fetch calls each with batches of the messages that it has within spans, in
	// the order of the spans and of their versions.
	Fetch(ctx context.Context, spans []Span, each func([]Message) error) error
	// Heads returns the next page of the selected streams that sort after the
	// given one, by tenant, type and id. An empty page is the end.
	Heads(ctx context.Context, selection Selection, after Stream) ([]Head, error)
}

// A Span is the versions From to To of a stream, both included. A To of 0 means
// the stream's end.
type Span struct {
	Stream
	From int64 `json:"from"`
	To   int64 `json:"to"`
}

// A Head is a stream's last version, and when that was appended.
type Head struct {
	Stream
	Version   int64     `json:"version"`
	UpdatedAt time.Time `json:"updated_at"`
}

// Fetch implements [Archive]. No transaction is open while each runs.
func (s *Store) Fetch(ctx context.Context, spans []Span, each func([]Message) error) error {
	for spans = slices.Clone(spans); len(spans) > 0; {
		var messages []Message
		var err error
		if messages, spans, err = s.fetchBatch(ctx, spans); err != nil {
			return fmt.Errorf("outbox: fetch history: %w", err)
		}
		if len(messages) > 0 {
			if err := each(messages); err != nil {
				return err
			}
		}
	}
	return nil
}

// fetchBatch reads from the front of spans, and returns what is left of them.
func (s *Store) fetchBatch(ctx context.Context, spans []Span) (messages []Message, rest []Span, err error) {
	// Versions are dense, so the width of a span bounds its rows.
	asked := sqldb.NewSet("n bigint", "span_tenant text", "span_type text", "span_id text", "low bigint", "high bigint")
	for room := int64(DefaultBatchSize); asked.Len() < len(spans) && room > 0; {
		span := spans[asked.Len()]
		if span.To <= 0 {
			span.To = math.MaxInt64
		}
		asked.Add(asked.Len(), span.Tenant, span.Type, span.ID, span.From, span.To)
		room -= max(span.To-max(span.From, 1), 0) + 1
	}
	var n int
	scanner := newRowScanner(&n)
	err = s.db.View(ctx, func(tx *sqldb.Tx) error {
		return tx.Query(func(rows *sql.Rows) error {
			m, err := scanner.scan(rows)
			messages = append(messages, m)
			return err
		}, `SELECT `+messageColumns+`, n FROM (
				SELECT s.n, t.*, coalesce(sum(octet_length(payload) + octet_length(headers))
					OVER (ORDER BY s.n, t.version ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 0) AS bytes_before
				FROM `+tx.ProbeFirst("postrider.messages", `t.tenant = s.span_tenant AND t.stream_type = s.span_type
					AND t.stream_id = s.span_id AND t.version > 0 AND t.version BETWEEN s.low AND s.high`, "t.version", "$1")+`
			) m WHERE bytes_before < $2 ORDER BY n, version`, DefaultBatchSize, DefaultBatchBytes, asked)
	})
	if err != nil {
		return nil, nil, err
	}
	if len(messages) < DefaultBatchSize && scanner.bytes < DefaultBatchBytes {
		return messages, spans[asked.Len():], nil
	}
	spans[n].From = messages[len(messages)-1].Version + 1
	return messages, spans[n:], nil
}

// Heads implements [Archive].
func (s *Store) Heads(ctx context.Context, selection Selection, after Stream) ([]Head, error) {
	var heads []Head
	err := s.db.View(ctx, func(tx *sqldb.Tx) error {
		return tx.Query(func(rows *sql.Rows) error {
			var head Head
			var updatedAt sql.NullInt64
			err := rows.Scan(&head.Tenant, &head.Type, &head.ID, &head.Version, &updatedAt)
			head.UpdatedAt = sqldb.Time(updatedAt)
			heads = append(heads, head)
			return err
		}, `SELECT tenant, stream_type, stream_id, version, updated_at FROM postrider.streams
			WHERE (tenant, stream_type, stream_id) > ($1, $2, $3)
				AND ($4 OR tenant = ANY($5)) AND ($6 OR stream_type = ANY($7))
			ORDER BY tenant, stream_type, stream_id LIMIT $8`, after.Tenant, after.Type, after.ID,
			len(selection.Tenants) == 0, selection.Tenants, len(selection.StreamTypes) == 0, selection.StreamTypes, DefaultBatchSize)
	})
	if err != nil {
		return nil, fmt.Errorf("outbox: read stream heads: %w", err)
	}
	return heads, nil
}
