package consumer

import (
	"database/sql"
	"database/sql/driver"
	"encoding/json"
	"fmt"
	"math"
	"reflect"
	"slices"
	"time"

	"github.com/postrider/postrider/outbox"
)

// A column is one field of a table's row.
type column struct {
	name     string
	role     string // "tenant", "stream", "key", or empty if it is not in the key
	index    []int
	goType   reflect.Type
	storage  storage
	nullable bool
}

// storage is a column's type on PostgreSQL and on SQLite.
type storage struct{ postgres, sqlite string }

var (
	asText  = storage{"text", "TEXT"}
	asInt   = storage{"bigint", "INTEGER"}
	asFloat = storage{"double precision", "REAL"}
	asBool  = storage{"boolean", "BOOLEAN"}
	asTime  = storage{"timestamptz", "TIMESTAMP"}
	asBytes = storage{"bytea", "BLOB"}
	asJSON  = storage{"jsonb", "TEXT"}
)

// timeFormat is read by PostgreSQL and by SQLite's drivers, and sorts as text.
const timeFormat = "2006-01-02 15:04:05.999999-07:00"

// newColumn returns a column with no name for a field that is not stored.
func newColumn(field reflect.StructField) (column, error) {
	c := column{name: field.Tag.Get("db"), role: field.Tag.Get("postrider"), index: field.Index, goType: field.Type}
	switch {
	case c.name == "-" || c.name == "" && (!field.IsExported() || field.Anonymous && field.Type.Kind() == reflect.Struct):
		return column{}, nil
	case c.name == "" || !field.IsExported():
		return c, fmt.Errorf(`field %s must be exported and have a db:"column" tag, or be tagged db:"-"`, field.Name)
	case !slices.Contains([]string{"", "tenant", "stream", "key"}, c.role):
		return c, fmt.Errorf(`field %s has the tag postrider:%q, which is not "tenant", "stream" or "key"`, field.Name, c.role)
	}
	c.storage, c.nullable = storageOf(field.Type)
	return c, nil
}

func storageOf(t reflect.Type) (_ storage, nullable bool) {
	if t.Kind() == reflect.Pointer {
		s, _ := storageOf(t.Elem())
		return s, true
	}
	if t.Implements(reflect.TypeFor[driver.Valuer]()) {
		if t.PkgPath() == "database/sql" { // NullString and its like
			s, _ := storageOf(t.Field(0).Type)
			return s, true
		}
		return asText, true
	}
	switch zero := reflect.Zero(t); {
	case t == reflect.TypeFor[time.Time]():
		return asTime, false
	case t.Kind() == reflect.String:
		return asText, false
	case t.Kind() == reflect.Bool:
		return asBool, false
	case zero.CanInt() || zero.CanUint():
		return asInt, false
	case zero.CanFloat():
		return asFloat, false
	case t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Uint8:
		return asBytes, true
	}
	return asJSON, false
}

func (c column) definition(dialect outbox.Dialect) string {
	definition := c.storage.sqlite
	if dialect == outbox.Postgres {
		definition = c.storage.postgres
	}
	if !c.nullable {
		definition += " NOT NULL"
	}
	return definition
}

// value returns the column's value in row, in a form that a sqldb.Set takes.
func (c column) value(row reflect.Value) (any, error) {
	field := row.FieldByIndex(c.index).Interface()
	if c.storage == asJSON {
		text, err := json.Marshal(field)
		return string(text), c.wrap(err)
	}
	value, err := driver.DefaultParameterConverter.ConvertValue(field)
	switch v := value.(type) {
	case time.Time:
		return v.UTC().Format(timeFormat), nil
	case float64:
		if math.IsNaN(v) || math.IsInf(v, 0) {
			return nil, c.wrap(fmt.Errorf("%v cannot be stored", v))
		}
	case []byte:
		if v == nil {
			return nil, nil
		} else if c.storage != asBytes {
			return string(v), nil
		}
	}
	return value, c.wrap(err)
}

func (c column) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("column %s: %w", c.name, err)
}

// destination returns where to scan the column for row.
func (c column) destination(row reflect.Value) any {
	field := row.FieldByIndex(c.index).Addr().Interface()
	if c.storage == asJSON {
		return jsonScanner{field}
	}
	return field
}

type jsonScanner struct{ into any }

func (s jsonScanner) Scan(source any) error {
	var text sql.NullString
	if err := text.Scan(source); err != nil || !text.Valid {
		return err
	}
	return json.Unmarshal([]byte(text.String), s.into)
}

// normalize gives a time the form in which it would come back from the database,
// so that a fold sees the same row whether or not a batch ended before it.
func (c column) normalize(row reflect.Value) {
	if c.storage != asTime {
		return
	}
	stored := func(t time.Time) time.Time { return t.UTC().Truncate(time.Microsecond) }
	switch field := row.FieldByIndex(c.index).Addr().Interface().(type) {
	case *time.Time:
		*field = stored(*field)
	case **time.Time:
		if *field != nil {
			*field = new(stored(**field))
		}
	case *sql.NullTime:
		field.Time = stored(field.Time)
	case *sql.Null[time.Time]:
		field.V = stored(field.V)
	}
}
