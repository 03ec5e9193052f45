package outbox

import (
	"context"
	"database/sql"
	"fmt"
	"slices"

	"github.com/postrider/postrider/internal/sqldb"
)

// Fetch implements [Archive]. It serves the spans in order, and no transaction
// is open while each runs.
func (s *Store) Fetch(ctx context.Context, spans []Span, each func([]Message) error) error {
	var pruned []Head
	for chunk := range slices.Chunk(spans, DefaultBatchSize) {
		f := fetch{spans: slices.Clone(chunk)}
		for len(f.spans) > 0 {
			if err := s.db.View(ctx, f.read); err != nil {
				return fmt.Errorf("outbox: fetch history: %w", err)
			}
			if len(f.batch) > 0 {
				if err := each(f.batch); err != nil {
					return err
				}
			}
		}
		pruned = append(pruned, f.pruned...)
	}
	if len(pruned) > 0 {
		return &PrunedError{Heads: pruned}
	}
	return nil
}

type fetch struct {
	spans   []Span // what is left to read
	bounded bool   // the spans have been cut to what their streams hold
	batch   []Message
	pruned  []Head
}

func spanSet(spans []Span) *sqldb.Set {
	set := sqldb.NewSet("n bigint", "span_tenant text", "span_type text", "span_id text", "low bigint", "high bigint")
	for n, span := range spans {
		set.Add(n, span.Tenant, span.Type, span.ID, span.From, span.To)
	}
	return set
}

const inSpanStream = `t.tenant = s.span_tenant AND t.stream_type = s.span_type AND t.stream_id = s.span_id`

func (f *fetch) bound(tx *sqldb.Tx) error {
	var kept []Span
	err := tx.Query(func(rows *sql.Rows) error {
		var n int
		head, err := scanHead(rows, &n)
		span := f.spans[n]
		if span.From = max(span.From, 1); span.To <= 0 || span.To > head.Version {
			span.To = head.Version
		}
		switch {
		case span.From > span.To:
		case span.From < head.Oldest:
			f.pruned = append(f.pruned, head)
		default:
			kept = append(kept, span)
		}
		return err
	}, `SELECT `+headColumns+`, s.n FROM `+tx.Probe("postrider.streams", inSpanStream)+` ORDER BY s.n`, spanSet(f.spans))
	f.spans, f.bounded = kept, true
	return err
}

// read takes one batch from the front of the spans.
func (f *fetch) read(tx *sqldb.Tx) error {
	f.batch = nil
	if !f.bounded {
		if err := f.bound(tx); err != nil || len(f.spans) == 0 {
			return err
		}
	}
	// Versions are dense, so the width of a span is its number of rows.
	var asked []Span
	for room := int64(DefaultBatchSize); room > 0 && len(asked) < len(f.spans); {
		span := f.spans[len(asked)]
		span.To = min(span.To, span.From+room-1)
		asked, room = append(asked, span), room-(span.To-span.From+1)
	}
	// SQLite seeks by the first lower bound that it meets, so the one for the partial index comes last.
	scanner := newRowScanner()
	err := tx.Query(func(rows *sql.Rows) error {
		m, err := scanner.scan(rows)
		if next := &f.spans[0]; err == nil && f.bounded && m.Stream == next.Stream && m.Version == next.From {
			f.batch = append(f.batch, m)
			if next.From++; next.From > next.To {
				f.spans = f.spans[1:]
			}
		} else {
			f.bounded = false // pruned since it was bounded
		}
		return err
	}, `SELECT `+envelopeColumns+`, payload FROM (
			SELECT s.n, t.*, coalesce(sum(octet_length(payload) + octet_length(headers))
				OVER (ORDER BY s.n, t.version ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 0) AS bytes_before
			FROM `+tx.Probe("postrider.messages", inSpanStream+` AND t.version >= s.low AND t.version <= s.high AND t.version > 0`)+`
		) m WHERE bytes_before < $1 ORDER BY n, version`, DefaultBatchBytes, spanSet(asked))
	if err != nil || len(f.batch) > 0 {
		return err
	}
	missing, prunedBefore := f.spans[0], len(f.pruned)
	if err := f.bound(tx); err != nil || len(f.pruned) > prunedBefore {
		return err
	}
	return fmt.Errorf("version %d of stream %q is missing from the log, though it was not pruned", missing.From, missing.Stream)
}

// headColumns are those of a Head, for a row t of the streams table. Retention
// deletes only the front of a stream, so Oldest needs no column, and pruning
// locks nothing that an append needs.
const headColumns = `t.tenant, t.stream_type, t.stream_id, t.version, t.updated_at, t.erased,
	coalesce((SELECT m.version ` + ofStream + ` AND m.version > 0 ORDER BY m.version LIMIT 1), t.version + 1),
	coalesce((SELECT m.version ` + ofStream + ` AND m.flags & 3 <> 0 ORDER BY m.version DESC LIMIT 1), 0)`

const ofStream = `FROM postrider.messages m WHERE m.tenant = t.tenant AND m.stream_type = t.stream_type AND m.stream_id = t.stream_id`

func scanHead(rows *sql.Rows, extra ...any) (h Head, err error) {
	var updatedAt sql.NullInt64
	err = rows.Scan(append([]any{&h.Tenant, &h.Type, &h.ID, &h.Version, &updatedAt, &h.Erased, &h.Oldest, &h.Baseline}, extra...)...)
	h.UpdatedAt = sqldb.Time(updatedAt)
	return h, err
}

// Heads implements [Archive].
func (s *Store) Heads(ctx context.Context, selection Selection, after Stream) ([]Head, error) {
	var heads []Head
	err := s.db.View(ctx, func(tx *sqldb.Tx) error {
		return tx.Query(func(rows *sql.Rows) error {
			head, err := scanHead(rows)
			heads = append(heads, head)
			return err
		}, `SELECT `+headColumns+` FROM (
				SELECT * FROM postrider.streams WHERE (tenant, stream_type, stream_id) > ($1, $2, $3)
					AND ($4 OR tenant = ANY($5)) AND ($6 OR stream_type = ANY($7))
				ORDER BY tenant, stream_type, stream_id LIMIT $8
			) t ORDER BY 1, 2, 3`, after.Tenant, after.Type, after.ID,
			len(selection.Tenants) == 0, selection.Tenants, len(selection.StreamTypes) == 0, selection.StreamTypes, DefaultBatchSize)
	})
	if err != nil {
		return nil, fmt.Errorf("outbox: read stream heads: %w", err)
	}
	return heads, nil
}
