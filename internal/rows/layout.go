package rows

import (
	"database/sql"
	"fmt"
	"reflect"
	"strconv"
	"sync"

	"github.com/postrider/postrider/internal/sqldb"
)

// A Layout is the statements that load and save a table's rows in one database.
type Layout struct {
	*Table
	load, upsert, remove string
	// byKey joins a set of keys to their rows t.
	byKey string
	// setColumns describe a sqldb.Set of whole rows.
	setColumns []string
}

// Layouts remembers the layouts of tables in one database.
type Layouts struct{ known sync.Map }

// Of returns a table's layout.
func (ls *Layouts) Of(tx *sqldb.Tx, t *Table) (*Layout, error) {
	if known, ok := ls.known.Load(t); ok {
		return known.(*Layout), nil
	}
	l, err := newLayout(tx, t)
	if err == nil {
		ls.known.Store(t, l)
	}
	return l, err
}

// Forget is for when a table may have been altered.
func (ls *Layouts) Forget() { ls.known.Clear() }

func newLayout(tx *sqldb.Tx, t *Table) (*Layout, error) {
	// Values travel as text, which PostgreSQL must be told how to read. With no
	// length in the type, a value that is too long fails and is not cut short.
	casts := map[string]string{}
	err := tx.Query(func(rows *sql.Rows) error {
		var name, cast string
		err := rows.Scan(&name, &cast)
		casts[name] = cast
		return err
	}, tx.Pick(`SELECT attname, '::' || format_type(atttypid, -1) FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0`,
		`SELECT name, '' FROM pragma_table_info($1)`), tx.Pick(t.quoted(), t.Name))
	if err != nil {
		return nil, err
	}
	if len(casts) == 0 {
		return nil, fmt.Errorf("table %s does not exist; Consumer.Migrate creates it", t.Name)
	}
	l := &Layout{Table: t}
	for i, c := range t.columns {
		if _, ok := casts[c.name]; !ok {
			return nil, fmt.Errorf("table %s has no column %s", t.Name, c.name)
		}
		setType := " text"
		if c.storage == asBytes {
			setType = " bytea"
		}
		l.setColumns = append(l.setColumns, "c"+strconv.Itoa(i)+setType)
	}

	given := func(i int, c column) string {
		value, cast := "s.c"+strconv.Itoa(i), casts[c.name]
		if c.storage == asBytes && cast != "" && cast != "::bytea" {
			value = "convert_from(" + value + ", 'UTF8')" // such as JSON, for a jsonb column
		}
		return value + cast
	}
	keys := t.keys
	l.byKey = tx.Probe(t.quoted(), list(keys, " AND ", func(i int, c column) string { return of("t")(i, c) + " = " + given(i, c) }))
	l.load = "SELECT " + list(t.columns, ", ", of("t")) + ", s.n FROM " + l.byKey
	l.remove = "DELETE FROM " + t.quoted() + " WHERE (" + list(keys, ", ", columnName) + ") IN (SELECT " + list(keys, ", ", given) + " FROM {set})"
	l.upsert = t.upsertFrom(list(t.columns, ", ", given) + " FROM {set} WHERE true")
	if !t.isCopy { // which is soon dropped
		l.load, l.upsert = sqldb.Hot+l.load, sqldb.Hot+l.upsert
	}
	return l, nil
}

// upsertFrom returns the statement that saves the rows of "SELECT " + selection.
func (t *Table) upsertFrom(selection string) string {
	action := "NOTHING"
	if values := t.columns[len(t.keys):]; len(values) > 0 {
		action = "UPDATE SET " + list(values, ", ", func(i int, c column) string { return columnName(i, c) + " = " + of("excluded")(i, c) })
	}
	return "INSERT INTO " + t.quoted() + " (" + list(t.columns, ", ", columnName) + ") SELECT " + selection +
		" ON CONFLICT (" + list(t.keys, ", ", columnName) + ") DO " + action
}

// of names columns under a table's alias.
func of(alias string) func(int, column) string {
	return func(i int, c column) string { return alias + "." + columnName(i, c) }
}

func appendValues(values []any, columns []column, row reflect.Value) ([]any, error) {
	for i := range columns {
		value, err := columns[i].value(row)
		if err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	return values, nil
}

// Read fills the rows that exist.
func (l *Layout) Read(tx *sqldb.Tx, batch []*Row) (err error) {
	if len(batch) == 0 {
		return nil
	}
	set := sqldb.NewSet(append([]string{"n bigint"}, l.setColumns[:len(l.keys)]...)...)
	var values []any
	for n, r := range batch {
		if values, err = appendValues(append(values[:0], int64(n)), l.keys, r.value); err != nil {
			return err
		}
		set.Add(values...)
	}
	var n int
	scanned := reflect.New(l.rowType).Elem()
	var dest []any
	for _, c := range l.columns {
		dest = append(dest, c.destination(scanned))
	}
	dest = append(dest, &n)
	return tx.Query(func(rows *sql.Rows) error {
		scanned.SetZero()
		if err := rows.Scan(dest...); err != nil {
			return BadValue{fmt.Errorf("read a row of %s: %w", l.Name, err)}
		}
		batch[n].value.Set(scanned)
		batch[n].Keep()
		return nil
	}, l.load, set)
}

// Write saves the rows that exist, and deletes the others.
func (l *Layout) Write(tx *sqldb.Tx, batch []*Row) (err error) {
	kept, deleted := sqldb.NewSet(l.setColumns...), sqldb.NewSet(l.setColumns[:len(l.keys)]...)
	var values []any
	for _, r := range batch {
		set, columns := kept, l.columns
		if !r.Exists {
			set, columns = deleted, l.keys
		}
		if values, err = appendValues(values[:0], columns, r.value); err != nil {
			return err
		}
		set.Add(values...)
	}
	if deleted.Len() > 0 {
		_, err = tx.Exec(l.remove, deleted)
	}
	if err == nil && kept.Len() > 0 {
		_, err = tx.Exec(l.upsert, kept)
	}
	return err
}
