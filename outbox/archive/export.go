package archive

import (
	"bufio"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/postrider/postrider/internal/snapshot"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// ExportConfig chooses whole streams. The zero value is everything.
type ExportConfig struct {
	outbox.Selection
	// Streams, if set, narrows the selection to these.
	Streams []outbox.Stream
}

// Exported counts the lines of an export.
type Exported struct {
	Events    int64 `json:"events"`
	Snapshots int64 `json:"snapshots"`
	// PrunedStreams lack their first versions.
	PrunedStreams int64 `json:"pruned_streams"`
}

// Export writes history as JSON Lines: first a line for each pruned stream, and
// then events and snapshots in position order. It streams from one transaction,
// so the file shows one moment.
func Export(ctx context.Context, store *outbox.Store, w io.Writer, config ExportConfig) (Exported, error) {
	e := exporter{out: bufio.NewWriterSize(w, 1<<16)}
	err := sqldb.Of(store).WithTimeout(0).Survey(ctx, func(tx *sqldb.Tx) error { return e.run(tx, config) })
	if err == nil {
		err = e.out.Flush()
	}
	if err != nil {
		return e.Exported, fmt.Errorf("archive: export: %w", err)
	}
	return e.Exported, nil
}

type exporter struct {
	Exported
	out *bufio.Writer
}

func (e *exporter) run(tx *sqldb.Tx, config ExportConfig) error {
	if tx.IsPostgres() {
		// Otherwise the whole log might be sorted on disk first.
		if _, err := tx.Exec(`SET LOCAL enable_sort = off`); err != nil {
			return err
		}
	}
	args := []any{len(config.Tenants) == 0, config.Tenants, len(config.StreamTypes) == 0, config.StreamTypes}
	if len(config.Streams) > 0 {
		args = append(args, streamSet(distinct(config.Streams)))
	}
	selected := func(table string) string {
		from := table + " t"
		if len(config.Streams) > 0 {
			from = tx.Probe(table, sameStream+" AND t.version > 0")
		}
		return ` FROM ` + from + ` WHERE ($1 OR t.tenant = ANY($2)) AND ($3 OR t.stream_type = ANY($4))`
	}
	err := tx.Query(func(rows *sql.Rows) error {
		l := line{Kind: kindPruned}
		e.PrunedStreams++
		if err := rows.Scan(&l.m.Stream.Tenant, &l.m.Stream.Type, &l.m.Stream.ID, &l.m.Version, &l.ErasedTo); err != nil {
			return err
		}
		return e.write(&l)
	}, `SELECT t.tenant, t.stream_type, t.stream_id, `+oldestHeld+` - 1, t.erased`+selected("postrider.streams")+` AND `+oldestHeld+` > 1`, args...)
	if err != nil {
		return err
	}
	return tx.Query(func(rows *sql.Rows) error {
		l, err := scanLine(rows)
		if err != nil {
			return err
		}
		if l.Kind == "" {
			e.Events++
		} else if _, unreadable := snapshot.Parse(l.Metadata); unreadable == nil {
			e.Snapshots++
		} else {
			return nil // of no use to anyone, and an import would refuse it
		}
		return e.write(&l)
	}, `SELECT `+eventColumns+selected("postrider.messages")+` UNION ALL SELECT `+snapshotColumns+selected("postrider.snapshots")+` ORDER BY 1`, args...)
}

func (e *exporter) write(l *line) error {
	text, err := l.appendTo(e.out.AvailableBuffer())
	if err == nil {
		_, err = e.out.Write(text)
	}
	return err
}

// The two tables in the one shape that scanLine reads.
const (
	eventColumns = `t.position, t.tenant, t.stream_type, t.stream_id, t.version, t.type, t.payload,
		'', t.occurred_at, t.headers, t.flags, t.id, t.topic, t.key, t.content_type`
	snapshotColumns = `t.position, t.tenant, t.stream_type, t.stream_id, t.version, t.type, t.payload,
		'snapshot', t.stored_at, t.metadata, CAST(0 AS smallint), '', '', '', ''`
)

func scanLine(rows *sql.Rows) (l line, err error) {
	var at sql.NullInt64
	var object []byte
	var flags int64
	m := &l.m
	err = rows.Scan(&m.Position, &m.Stream.Tenant, &m.Stream.Type, &m.Stream.ID, &m.Version, &m.Type, &m.Payload,
		&l.Kind, &at, &object, &flags, &m.ID, &m.Topic, &m.Key, &m.ContentType)
	m.OccurredAt, m.Baseline, m.Erased = sqldb.Time(at), flags&sqldb.FlagBaseline != 0, flags&sqldb.FlagErased != 0
	m.Imported = flags&sqldb.FlagImported != 0
	if l.Kind == kindSnapshot {
		l.Metadata = object
		return l, err
	}
	if fillDefaults(m); len(object) > 0 {
		err = errors.Join(err, json.Unmarshal(object, &m.Headers))
	}
	return l, err
}
