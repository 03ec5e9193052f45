package consumer

import (
	"database/sql"
	"fmt"
	"reflect"
	"strconv"

	"github.com/postrider/postrider/internal/sqldb"
)

// A layout is the statements that load and save a table's rows in one database.
type layout struct {
	*table
	load, upsert, remove string
	// byKey joins a set of keys to their rows t.
	byKey string
	// setColumns describe a sqldb.Set of whole rows.
	setColumns []string
}

func (c *Consumer) layoutOf(tx *sqldb.Tx, t *table) (*layout, error) {
	if known, ok := c.layouts.Load(t); ok {
		return known.(*layout), nil
	}
	l, err := newLayout(tx, t)
	if err == nil {
		l.load, l.upsert = sqldb.Hot+l.load, sqldb.Hot+l.upsert
		c.layouts.Store(t, l)
	}
	return l, err
}

func newLayout(tx *sqldb.Tx, t *table) (*layout, error) {
	// Values travel as text, which PostgreSQL must be told how to read. With no
	// length in the type, a value that is too long fails and is not cut short.
	casts := map[string]string{}
	err := tx.Query(func(rows *sql.Rows) error {
		var name, cast string
		err := rows.Scan(&name, &cast)
		casts[name] = cast
		return err
	}, tx.Pick(`SELECT attname, '::' || format_type(atttypid, -1) FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0`,
		`SELECT name, '' FROM pragma_table_info($1)`), tx.Pick(t.quoted(), t.name))
	if err != nil {
		return nil, err
	}
	if len(casts) == 0 {
		return nil, fmt.Errorf("table %s does not exist; Consumer.Migrate creates it", t.name)
	}
	l := &layout{table: t}
	for i, c := range t.columns {
		if _, ok := casts[c.name]; !ok {
			return nil, fmt.Errorf("table %s has no column %s", t.name, c.name)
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
	keys := t.columns[:t.keys]
	l.byKey = tx.Probe(t.quoted(), list(keys, " AND ", func(i int, c column) string { return of("t")(i, c) + " = " + given(i, c) }))
	l.load = "SELECT " + list(t.columns, ", ", of("t")) + ", s.n FROM " + l.byKey
	l.remove = "DELETE FROM " + t.quoted() + " WHERE (" + list(keys, ", ", columnName) + ") IN (SELECT " + list(keys, ", ", given) + " FROM {set})"
	l.upsert = t.upsertFrom(list(t.columns, ", ", given) + " FROM {set} WHERE true")
	return l, nil
}

// upsertFrom returns the statement that saves the rows of "SELECT " + selection.
func (t *table) upsertFrom(selection string) string {
	action := "NOTHING"
	if values := t.columns[t.keys:]; len(values) > 0 {
		action = "UPDATE SET " + list(values, ", ", func(i int, c column) string { return columnName(i, c) + " = " + of("excluded")(i, c) })
	}
	return "INSERT INTO " + t.quoted() + " (" + list(t.columns, ", ", columnName) + ") SELECT " + selection +
		" ON CONFLICT (" + list(t.columns[:t.keys], ", ", columnName) + ") DO " + action
}

// of names columns under a table's alias.
func of(alias string) func(int, column) string {
	return func(i int, c column) string { return alias + "." + columnName(i, c) }
}

// A slot is one row while a round folds into it.
type slot struct {
	key     rowKey
	row     reflect.Value // an addressable Row
	deleted bool
}

func (t *table) newSlot(key rowKey) *slot {
	s := &slot{key: key, row: reflect.New(t.rowType).Elem()}
	t.tidy(s)
	return s
}

// tidy restores a row's key, which no fold may change, and normalizes its values.
func (t *table) tidy(s *slot) {
	t.setKey(s.row, s.key)
	for i := range t.columns {
		t.columns[i].normalize(s.row)
	}
}

func appendValues(values []any, columns []column, row reflect.Value) ([]any, error) {
	for i := range columns {
		value, err := columns[i].value(row)
		if err != nil {
			return nil, badData{err}
		}
		values = append(values, value)
	}
	return values, nil
}

// read fills the slots whose rows exist.
func (l *layout) read(tx *sqldb.Tx, slots []*slot) (err error) {
	set := sqldb.NewSet(append([]string{"n bigint"}, l.setColumns[:l.keys]...)...)
	var values []any
	for n, s := range slots {
		if values, err = appendValues(append(values[:0], int64(n)), l.columns[:l.keys], s.row); err != nil {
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
			return badData{fmt.Errorf("read a row of %s: %w", l.name, err)}
		}
		slots[n].row.Set(scanned)
		l.tidy(slots[n])
		return nil
	}, l.load, set)
}

// write saves the slots.
func (l *layout) write(tx *sqldb.Tx, slots []*slot) (err error) {
	kept, deleted := sqldb.NewSet(l.setColumns...), sqldb.NewSet(l.setColumns[:l.keys]...)
	var values []any
	for _, s := range slots {
		set, columns := kept, l.columns
		if s.deleted {
			set, columns = deleted, l.columns[:l.keys]
		}
		if values, err = appendValues(values[:0], columns, s.row); err != nil {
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
