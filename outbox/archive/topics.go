package archive

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// A topicTable is a SQL topic in the log's own database: a table in Watermill's
// format, as transport/sqltopic writes it.
type topicTable struct {
	name      string // quoted
	noPayload string // an SQL literal
	mayBlank  bool
}

func topicTables(tx *sqldb.Tx) (tables []topicTable, err error) {
	if !tx.IsPostgres() {
		return nil, nil
	}
	err = tx.Query(func(rows *sql.Rows) error {
		var t topicTable
		err := rows.Scan(&t.name, &t.noPayload, &t.mayBlank)
		tables = append(tables, t)
		return err
	}, `SELECT c.oid::regclass::text, quote_literal(CASE a.atttypid WHEN 'bytea'::regtype THEN '' ELSE 'null' END),
			has_schema_privilege(c.relnamespace, 'USAGE') AND has_table_privilege(c.oid, 'SELECT') AND has_table_privilege(c.oid, 'UPDATE')
			AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attname = 'uuid')
			AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attname = 'metadata' AND atttypid IN ('json'::regtype, 'jsonb'::regtype))
		FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = 'payload'
		WHERE c.relkind = 'r' AND c.relpersistence <> 't' AND c.relname LIKE 'watermill\_%' ORDER BY 1`)
	return tables, err
}

// blank turns each row that is a copy of an erased message into its tombstone. No
// index finds them, so it reads the table once, less the rows that the log still has whole.
// Metadata is parsed here, because PostgreSQL refuses some JSON that it stores.
func (t topicTable) blank(ctx context.Context, tx *sqldb.Tx) error {
	exec := func(query string, args ...any) error {
		query, args = tx.Bind(query, args...)
		_, err := tx.SQL.ExecContext(ctx, strings.ReplaceAll(query, "{topic}", t.name), args...) // the name must not be translated
		return err
	}
	if err := exec(`SET LOCAL cursor_tuple_fraction = 1;
		DECLARE topic NO SCROLL CURSOR FOR SELECT ctid::text, metadata::text FROM ONLY {topic} t WHERE metadata::text LIKE '%postrider%'
		AND NOT EXISTS (SELECT FROM postrider.messages m WHERE m.id = t.uuid::text AND m.flags & 2 = 0)`); err != nil {
		return err
	}
	for {
		read := 0
		var suspects []suspect
		if err := tx.Query(func(rows *sql.Rows) error {
			var place, text string
			var metadata map[string]string
			err := rows.Scan(&place, &text)
			if read++; json.Unmarshal([]byte(text), &metadata) == nil {
				suspects = append(suspects, suspect{place, wire.Decode("", maps.All(metadata), nil)})
			}
			return err
		}, `FETCH 2000 FROM topic`); err != nil {
			return err
		}
		if read == 0 {
			return exec(`CLOSE topic`)
		}
		erased, err := erasedAmong(tx, suspects)
		if err != nil {
			return err
		}
		set := sqldb.NewSet("place tid", "metadata json")
		for _, s := range erased {
			set.Add(s.place, tombstoneMetadata(s.Message))
		}
		if err := exec(`UPDATE ONLY {topic} t SET payload = `+t.noPayload+`, metadata = s.metadata FROM {set} WHERE t.ctid = s.place`, set); err != nil {
			return err
		}
	}
}

func tombstoneMetadata(m outbox.Message) string {
	m.Headers, m.Erased = nil, true
	metadata := map[string]string{}
	wire.Kafka.Encode(&m, func(name, value string) { metadata[name] = value })
	delete(metadata, wire.WatermillUUID) // it has a column
	text, _ := json.Marshal(metadata)    // strings always encode
	return string(text)
}

// routePatience is how long an erasure waits for running routes.
const routePatience = 5 * time.Second

// awaitRoutes waits until each running route has passed the tombstones, since it
// may yet write to a topic what it read before them. It describes those that have not.
func awaitRoutes(ctx context.Context, db sqldb.DB) (late []string, err error) {
	var end int64
	for began := time.Now(); ; {
		err = db.View(ctx, func(tx *sqldb.Tx) error {
			tables, err := topicTables(tx)
			if len(tables) > 0 && end == 0 && err == nil {
				err = tx.Row(`SELECT coalesce(max(position), 0) FROM postrider.messages`).Scan(&end)
			}
			if err != nil || end == 0 {
				return err
			}
			late, err = tx.Column[string](`SELECT name FROM postrider.routes WHERE lease_until > {now} AND position < $1 ORDER BY name`, end)
			return err
		})
		if err != nil || len(late) == 0 || time.Since(began) > routePatience || !retry.Sleep(ctx, 50*time.Millisecond) {
			for i, name := range late {
				late[i] = fmt.Sprintf("a SQL topic, if route %s, which is behind, now writes what it had read; erase again once it has caught up", name)
			}
			return late, err
		}
	}
}
