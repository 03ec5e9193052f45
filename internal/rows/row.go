package rows

import (
	"cmp"
	"fmt"
	"reflect"

	"github.com/postrider/postrider/outbox"
)

// A Key names one row of a table.
type Key struct {
	// Text is unique within the table.
	Text string
	// A shared row has a pointer to a struct with the key fields set, and any other its stream.
	shared any
	stream *outbox.Stream
}

// StreamKey returns the key of a stream's row.
func (t *Table) StreamKey(stream *outbox.Stream) (Key, error) {
	switch {
	case t.IsShared() || stream.ID == "" || stream.Type != t.StreamType:
		return Key{}, fmt.Errorf("table %s is for streams of type %q, and the message is in %q", t.Name, t.StreamType, *stream)
	case len(t.keys) == 1 && stream.Tenant != "":
		return Key{}, fmt.Errorf(`table %s has no postrider:"tenant" field, so it would mix the rows of tenants`, t.Name)
	}
	return Key{Text: stream.Tenant + "\x00" + stream.ID, stream: stream}, nil
}

// SharedKey returns the key that is set in row, a pointer to the table's struct.
func (t *Table) SharedKey(row any) (Key, error) {
	var text []byte
	for _, c := range t.keys {
		value, err := c.value(reflect.ValueOf(row).Elem())
		if value == nil {
			return Key{}, cmp.Or(err, fmt.Errorf("the key column %s of table %s is NULL", c.name, t.Name))
		}
		text = fmt.Appendf(text, "%#v,", value)
	}
	return Key{Text: string(text), shared: row}, nil
}

// A Row is one row in memory. One that does not exist is zero but for its key.
type Row struct {
	Exists bool

	table *Table
	key   Key
	value reflect.Value // an addressable struct
}

// NewRow returns a row that does not exist.
func (t *Table) NewRow(key Key) *Row {
	r := &Row{table: t, key: key, value: reflect.New(t.rowType).Elem()}
	r.tidy()
	return r
}

// Pointer returns a pointer to the struct. Call Keep after changing that.
func (r *Row) Pointer() any { return r.value.Addr().Interface() }

// Keep makes the row exist.
func (r *Row) Keep() {
	r.Exists = true
	r.tidy()
}

// Delete makes the row not exist. Earlier results of Pointer keep what it was.
func (r *Row) Delete() { *r = *r.table.NewRow(r.key) }

// tidy restores the key, which nobody may change, and normalizes the values.
func (r *Row) tidy() {
	for i := range r.table.columns {
		c := &r.table.columns[i]
		switch c.role {
		case "tenant":
			r.value.FieldByIndex(c.index).SetString(r.key.stream.Tenant)
		case "stream":
			r.value.FieldByIndex(c.index).SetString(r.key.stream.ID)
		case "key":
			r.value.FieldByIndex(c.index).Set(reflect.ValueOf(r.key.shared).Elem().FieldByIndex(c.index))
		}
		c.normalize(r.value)
	}
}
