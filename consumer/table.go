package consumer

import (
	"errors"
	"reflect"

	"github.com/postrider/postrider/internal/rows"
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
	table *rows.Table
}

// StreamTable declares a table with a row for each stream of a type. One string
// field of Row is tagged `postrider:"stream"` and, unless no stream has a
// tenant, another `postrider:"tenant"`.
func StreamTable[Row any](name, streamType string) *Table[Row] {
	return &Table[Row]{rows.PerStream(name, streamType, reflect.TypeFor[Row]())}
}

// SharedTable declares a table whose rows many streams write to, such as a total
// for each day. The fields of Row that make its key are tagged `postrider:"key"`.
func SharedTable[Row any](name string) *Table[Row] {
	return &Table[Row]{rows.Shared(name, reflect.TypeFor[Row]())}
}

// OpensWith names the event types with which a stream may begin: its first event
// and its baseline. A stream that begins otherwise is held until one of them
// comes, and starts from there. It returns t.
func (t *Table[Row]) OpensWith(eventTypes ...string) *Table[Row] {
	if t.table.Opening = append(t.table.Opening, eventTypes...); t.table.IsShared() {
		t.table.Fail(errors.New("only a StreamTable has opening types"))
	}
	return t
}

// WithIndex adds an index on some columns to the table's DDL. It returns t.
func (t *Table[Row]) WithIndex(columns ...string) *Table[Row] {
	t.table.AddIndex(columns)
	return t
}

// DDL returns the statements that [Consumer.Migrate] creates the table with. A
// table made by hand may have other column types, further columns with defaults,
// and any indexes, as long as its key is unique.
func (t *Table[Row]) DDL(dialect outbox.Dialect) string { return t.table.DDL(dialect) }
