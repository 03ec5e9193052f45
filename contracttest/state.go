package contracttest

import (
	"context"
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// A state counts the rows of a database, each written out with its table's name.
type state map[string]int

// appendedEvents is the name under which a state has the log.
const appendedEvents = "outbox"

// readState fails if a message is held, since its effect would then be missing
// from every delivery alike.
func readState(ctx context.Context, store *outbox.Store, ignore []string) (state, error) {
	rows := state{}
	return rows, sqldb.Of(store).View(ctx, func(tx *sqldb.Tx) error {
		held, err := tx.Column[string](`SELECT 'event "' || type || '" (version ' || version || ' of "' || lane || '"): '
			|| reason || COALESCE(': ' || NULLIF(error, ''), '') FROM postrider.held ORDER BY error = '', lane, version LIMIT 5`)
		if err != nil {
			return err
		}
		if len(held) > 0 {
			return fmt.Errorf("messages are left held:%s", bullets(held))
		}
		queries := map[string]string{appendedEvents: `SELECT tenant, stream_type, stream_id, type, topic, payload FROM postrider.messages`}
		err = tx.Query(func(tables *sql.Rows) error {
			var name, quoted string
			err := tables.Scan(&name, &quoted)
			queries[name] = `SELECT * FROM ` + quoted
			return err
		}, tx.Pick(`SELECT (quote_ident(schemaname) || '.' || quote_ident(tablename))::regclass::text, quote_ident(schemaname) || '.' || quote_ident(tablename)
			FROM pg_tables WHERE schemaname NOT IN ('{schema}', 'pg_catalog', 'information_schema') AND schemaname !~ '^pg_temp'`,
			`SELECT name, format('"%w"', name) FROM pragma_table_list
			WHERE type IN ('table', 'virtual') AND name NOT GLOB '{schema}_*' AND name NOT GLOB 'sqlite_*'`))
		for table, query := range queries {
			if err == nil && !slices.Contains(ignore, table) {
				err = tx.Query(func(row *sql.Rows) error { return rows.add(table, row, ignore) }, query)
			}
		}
		return err
	})
}

func (s state) add(table string, row *sql.Rows, ignore []string) error {
	columns, err := row.Columns()
	if err != nil {
		return err
	}
	values := make([]any, len(columns))
	for i := range values {
		values[i] = &values[i]
	}
	if err := row.Scan(values...); err != nil {
		return err
	}
	text := table + ":"
	for i, value := range values {
		verb := " %s=%v"
		switch v := value.(type) {
		case string, []byte:
			verb = " %s=%q"
		case time.Time:
			value = v.UTC().Format(time.RFC3339Nano)
		}
		if !slices.Contains(ignore, table+"."+columns[i]) {
			text += fmt.Sprintf(verb, columns[i], value)
		}
	}
	s[text]++
	return nil
}

// diff returns nil if got has the same rows, and otherwise the first few that differ.
func (s state) diff(got state) error {
	if maps.Equal(s, got) {
		return nil
	}
	surplus := func(a, b state) string {
		var rows []string
		for _, row := range slices.Sorted(maps.Keys(a)) {
			rows = append(rows, slices.Repeat([]string{row}, max(a[row]-b[row], 0))...)
		}
		if len(rows) == 0 {
			return " no other rows"
		}
		return bullets(rows[:min(len(rows), 5)])
	}
	return fmt.Errorf("a clean delivery has:%s\nthis one has:%s", surplus(s, got), surplus(got, s))
}
