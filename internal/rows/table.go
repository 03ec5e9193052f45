// Package rows keeps Go structs in a user's tables: it declares such a table,
// loads and saves a batch of its rows, and compares it with a copy.
package rows

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/lib/pq"

	"github.com/postrider/postrider/outbox"
)

// A Table is a struct type and the table that it is kept in.
type Table struct {
	Name string
	// StreamType is that of the streams which each have a row, or empty if streams share the rows.
	StreamType string
	// Opening has the event types with which such a stream may begin.
	Opening []string
	// Err is the first mistake in the declaration.
	Err error

	rowType reflect.Type
	columns []column // the keys come first
	keys    []column
	indexes [][]string
	isCopy  bool
}

// PerStream declares a table with a row for each stream of a type.
func PerStream(name, streamType string, rowType reflect.Type) *Table {
	t := newTable(name, rowType)
	t.StreamType = streamType
	switch roles := list(t.keys, " ", func(_ int, c column) string { return c.role }); {
	case streamType == "":
		t.Fail(errors.New("the stream type is empty"))
	case roles != "stream" && roles != "stream tenant" && roles != "tenant stream":
		t.Fail(errors.New(`tag one field postrider:"stream" and at most one postrider:"tenant"`))
	case slices.ContainsFunc(t.keys, func(c column) bool { return c.goType.Kind() != reflect.String }):
		t.Fail(errors.New("the stream and tenant fields must be strings"))
	}
	return t
}

// Shared declares a table whose rows many streams write to.
func Shared(name string, rowType reflect.Type) *Table {
	t := newTable(name, rowType)
	if len(t.keys) == 0 || slices.ContainsFunc(t.keys, func(c column) bool { return c.role != "key" }) {
		t.Fail(errors.New(`tag each field of the key postrider:"key"`))
	}
	return t
}

func newTable(name string, rowType reflect.Type) *Table {
	t := &Table{Name: name, rowType: rowType}
	if name == "" || rowType.Kind() != reflect.Struct {
		t.Fail(errors.New("it needs a name, and a struct as its row"))
		return t
	}
	var values []column
	var tagged []int // the last field with a tag; if it is embedded, its own fields are no columns
	for _, field := range reflect.VisibleFields(rowType) {
		if len(tagged) > 0 && len(field.Index) > len(tagged) && slices.Equal(field.Index[:len(tagged)], tagged) {
			continue
		} else if field.Tag.Get("db") != "" {
			tagged = field.Index
		}
		c, err := newColumn(field)
		switch {
		case err != nil:
			t.Fail(err)
		case slices.ContainsFunc(slices.Concat(t.columns, values), func(other column) bool { return other.name == c.name }):
			t.Fail(fmt.Errorf("two fields are tagged db:%q", c.name))
		case c.role != "":
			t.columns = append(t.columns, c)
		case c.name != "":
			values = append(values, c)
		}
	}
	t.keys, t.columns = t.columns, slices.Concat(t.columns, values)
	return t
}

// Fail records a mistake in the declaration.
func (t *Table) Fail(err error) { t.Err = cmp.Or(t.Err, fmt.Errorf("table %s: %w", t.Name, err)) }

// IsShared reports whether streams share the rows.
func (t *Table) IsShared() bool { return t.StreamType == "" }

// HasColumn reports whether a field is kept under this name.
func (t *Table) HasColumn(name string) bool {
	return slices.ContainsFunc(t.columns, func(c column) bool { return c.name == name })
}

// AddIndex adds an index to the DDL.
func (t *Table) AddIndex(columns []string) {
	for _, name := range columns {
		if !t.HasColumn(name) {
			t.Fail(fmt.Errorf("there is no column %q to index", name))
		}
	}
	t.indexes = append(t.indexes, columns)
}

// Quote returns a table's name as SQL. A dot separates a schema from it.
func Quote(name string) string { return quoteAll(strings.Split(name, "."), ".") }

func (t *Table) quoted() string { return Quote(t.Name) }

func quoteAll(names []string, separator string) string {
	quoted := make([]string, len(names))
	for i, name := range names {
		quoted[i] = pq.QuoteIdentifier(name)
	}
	return strings.Join(quoted, separator)
}

// list joins a piece of SQL for each of some columns.
func list(columns []column, separator string, piece func(i int, c column) string) string {
	pieces := make([]string, len(columns))
	for i, c := range columns {
		pieces[i] = piece(i, c)
	}
	return strings.Join(pieces, separator)
}

func columnName(_ int, c column) string { return pq.QuoteIdentifier(c.name) }

// DDL returns the statements that create the table.
func (t *Table) DDL(dialect outbox.Dialect) string {
	room := ""
	if dialect == outbox.Postgres {
		room = " WITH (fillfactor = 70)" // so that most updates stay on their page and touch no index
	}
	ddl := fmt.Sprintf("CREATE TABLE IF NOT EXISTS %s (\n%s,\n    PRIMARY KEY (%s)\n)%s;\n", t.quoted(),
		list(t.columns, ",\n", func(i int, c column) string { return "    " + columnName(i, c) + " " + c.definition(dialect) }),
		list(t.keys, ", ", columnName), room)
	for _, index := range t.indexes {
		name := t.Name[strings.LastIndex(t.Name, ".")+1:] + "_" + strings.Join(index, "_")
		ddl += fmt.Sprintf("CREATE INDEX IF NOT EXISTS %s ON %s (%s);\n", pq.QuoteIdentifier(name), t.quoted(), quoteAll(index, ", "))
	}
	return ddl
}
