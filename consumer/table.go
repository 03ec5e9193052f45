package consumer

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

// A Table holds a projection's rows. It belongs to one consumer, and others only read it.
//
// Each exported field of Row is a column, named by its `db` tag; `db:"-"` leaves
// one out. Strings, numbers, booleans, []byte, time.Time, pointers to them and
// database/sql's Valuers are stored as they are, and other types as JSON. Times
// are kept in UTC, to the microsecond. A `postrider` tag makes a field part of
// the primary key.
type Table[Row any] struct {
	*table
}

type table struct {
	name       string
	streamType string // empty if streams share the rows
	rowType    reflect.Type
	columns    []column // the keys come first
	keys       int
	opening    []string
	indexes    [][]string
	err        error
}

// StreamTable declares a table with a row for each stream of a type. One string
// field of Row is tagged `postrider:"stream"` and, unless no stream has a
// tenant, another `postrider:"tenant"`.
func StreamTable[Row any](name, streamType string) *Table[Row] {
	t := newTable(name, reflect.TypeFor[Row]())
	t.streamType = streamType
	roles := t.roles()
	switch {
	case t.err != nil:
	case streamType == "":
		t.fail(errors.New("the stream type is empty"))
	case roles != "stream" && roles != "stream tenant":
		t.fail(errors.New(`tag one field postrider:"stream" and at most one postrider:"tenant"`))
	case slices.ContainsFunc(t.columns[:t.keys], func(c column) bool { return c.goType.Kind() != reflect.String }):
		t.fail(errors.New("the stream and tenant fields must be strings"))
	}
	return &Table[Row]{t}
}

// SharedTable declares a table whose rows many streams write to, such as a total
// for each day. The fields of Row that make its key are tagged `postrider:"key"`.
func SharedTable[Row any](name string) *Table[Row] {
	t := newTable(name, reflect.TypeFor[Row]())
	if t.err == nil && (t.keys == 0 || slices.ContainsFunc(t.columns[:t.keys], func(c column) bool { return c.role != "key" })) {
		t.fail(errors.New(`tag each field of the key postrider:"key"`))
	}
	return &Table[Row]{t}
}

// OpensWith names the event types with which a stream may begin: its first event
// and its baseline. A stream that begins otherwise is held until one of them
// comes, and starts from there. It returns t.
func (t *Table[Row]) OpensWith(eventTypes ...string) *Table[Row] {
	if t.opening = append(t.opening, eventTypes...); t.streamType == "" {
		t.fail(errors.New("only a StreamTable has opening types"))
	}
	return t
}

// WithIndex adds an index on some columns to the table's DDL. It returns t.
func (t *Table[Row]) WithIndex(columns ...string) *Table[Row] {
	for _, name := range columns {
		if !t.hasColumn(name) {
			t.fail(fmt.Errorf("there is no column %q to index", name))
		}
	}
	t.indexes = append(t.indexes, columns)
	return t
}

// DDL returns the statements that [Consumer.Migrate] creates the table with. A
// table made by hand may have other column types, further columns with defaults,
// and any indexes, as long as its key is unique.
func (t *Table[Row]) DDL(dialect outbox.Dialect) string { return t.ddl(dialect) }

func newTable(name string, rowType reflect.Type) *table {
	t := &table{name: name, rowType: rowType}
	if name == "" || rowType.Kind() != reflect.Struct {
		t.fail(errors.New("it needs a name, and a struct as its row"))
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
			t.fail(err)
		case slices.ContainsFunc(slices.Concat(t.columns, values), func(other column) bool { return other.name == c.name }):
			t.fail(fmt.Errorf("two fields are tagged db:%q", c.name))
		case c.role != "":
			t.columns = append(t.columns, c)
		case c.name != "":
			values = append(values, c)
		}
	}
	t.keys, t.columns = len(t.columns), append(t.columns, values...)
	return t
}

func (t *table) fail(err error) { t.err = cmp.Or(t.err, fmt.Errorf("table %s: %w", t.name, err)) }

func (t *table) roles() string {
	var roles []string
	for _, c := range t.columns[:t.keys] {
		roles = append(roles, c.role)
	}
	slices.Sort(roles)
	return strings.Join(roles, " ")
}

// quoted returns the table's name as SQL. A dot separates a schema from it.
func (t *table) quoted() string { return quoteAll(strings.Split(t.name, "."), ".") }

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

func (t *table) ddl(dialect outbox.Dialect) string {
	ddl := fmt.Sprintf("CREATE TABLE IF NOT EXISTS %s (\n%s,\n    PRIMARY KEY (%s)\n);\n", t.quoted(),
		list(t.columns, ",\n", func(i int, c column) string { return "    " + columnName(i, c) + " " + c.definition(dialect) }),
		list(t.columns[:t.keys], ", ", columnName))
	for _, index := range t.indexes {
		name := t.name[strings.LastIndex(t.name, ".")+1:] + "_" + strings.Join(index, "_")
		ddl += fmt.Sprintf("CREATE INDEX IF NOT EXISTS %s ON %s (%s);\n", pq.QuoteIdentifier(name), t.quoted(), quoteAll(index, ", "))
	}
	return ddl
}

// A rowKey names one row of a table.
type rowKey struct {
	// text is unique within the table.
	text string
	// A shared row has a pointer to a Row with the key fields set, and any other its stream.
	shared any
	stream *outbox.Stream
}

func (t *table) streamKey(m *outbox.Message) (rowKey, error) {
	switch {
	case !m.HasStream() || m.Stream.Type != t.streamType:
		return rowKey{}, fmt.Errorf("table %s is for streams of type %q, and the message is in %q", t.name, t.streamType, m.Stream)
	case t.keys == 1 && m.Stream.Tenant != "":
		return rowKey{}, fmt.Errorf(`table %s has no postrider:"tenant" field, so it would mix the rows of tenants`, t.name)
	}
	return rowKey{text: m.Stream.Tenant + "\x00" + m.Stream.ID, stream: &m.Stream}, nil
}

func (t *table) sharedKey(row any) (rowKey, error) {
	var text []byte
	for _, c := range t.columns[:t.keys] {
		value, err := c.value(reflect.ValueOf(row).Elem())
		if value == nil || err != nil {
			return rowKey{}, cmp.Or(err, fmt.Errorf("the key column %s of table %s is NULL", c.name, t.name))
		}
		text = fmt.Appendf(text, "%#v,", value)
	}
	return rowKey{text: string(text), shared: row}, nil
}

// setKey writes key into the key fields of row.
func (t *table) setKey(row reflect.Value, key rowKey) {
	for _, c := range t.columns[:t.keys] {
		switch field := row.FieldByIndex(c.index); c.role {
		case "tenant":
			field.SetString(key.stream.Tenant)
		case "stream":
			field.SetString(key.stream.ID)
		default:
			field.Set(reflect.ValueOf(key.shared).Elem().FieldByIndex(c.index))
		}
	}
}
