package rows

import (
	"database/sql"
	"database/sql/driver"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"time"
	"unicode/utf8"
	"uuid"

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
	valuer   bool // a pointer to it is a driver.Valuer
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
	if isValuer(field.Type) && !reflect.PointerTo(field.Type).Implements(reflect.TypeFor[sql.Scanner]()) {
		return c, fmt.Errorf("field %s has a Value method but no Scan, so it could not be read back", field.Name)
	}
	c.storage, c.nullable = storageOf(field.Type)
	c.valuer = isValuer(field.Type)
	return c, nil
}

func storageOf(t reflect.Type) (_ storage, nullable bool) {
	switch {
	case t.Kind() == reflect.Pointer:
		s, _ := storageOf(t.Elem())
		return s, true
	case t == reflect.TypeFor[json.RawMessage]():
		return asJSON, true
	case isValuer(t) && t.PkgPath() == "database/sql": // NullString and its like
		s, _ := storageOf(t.Field(0).Type)
		return s, true
	case isValuer(t):
		// Only its values tell what it stores, and a zero one is all there is to ask.
		var zero driver.Value
		_ = guarded(func() (err error) {
			zero, err = reflect.New(t).Interface().(driver.Valuer).Value()
			return err
		})
		if zero == nil {
			return asText, true
		}
		s, _ := storageOf(reflect.TypeOf(zero))
		return s, true
	}
	switch zero := reflect.Zero(t); {
	case t == reflect.TypeFor[time.Time]():
		return asTime, false
	case t.Kind() == reflect.String, t == reflect.TypeFor[uuid.UUID]():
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

var valuerType = reflect.TypeFor[driver.Valuer]()

func isValuer(t reflect.Type) bool { return reflect.PointerTo(t).Implements(valuerType) }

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

// BadValue is a failure to store or to read some row.
type BadValue struct{ error }

func (e BadValue) Unwrap() error { return e.error }

// value returns the column's value in row, in a form that a sqldb.Set takes. It
// refuses what only one of the databases could store, so that tests on SQLite
// tell the truth about PostgreSQL.
func (c column) value(row reflect.Value) (any, error) {
	field := row.FieldByIndex(c.index)
	if c.valuer {
		field = field.Addr()
	}
	var value any
	err := guarded(func() (err error) { // Value and MarshalJSON are users' code
		if c.storage != asJSON {
			value, err = driver.DefaultParameterConverter.ConvertValue(field.Interface())
		} else if !c.nullable || !field.IsNil() {
			value, err = json.Marshal(field.Interface())
		}
		return err
	})
	if v, ok := value.([]byte); ok && v == nil {
		value = nil
	} else if ok && c.storage != asBytes {
		value = string(v)
	}
	switch v := value.(type) {
	case time.Time:
		if v = v.UTC(); v.Year() < 1 || v.Year() > 9999 {
			err = errors.New("the time is outside the years 1 to 9999")
		}
		value = v.Format(timeFormat)
	case float64:
		if math.IsNaN(v) || math.IsInf(v, 0) {
			err = fmt.Errorf("%v cannot be stored", v)
		}
	case string:
		if !utf8.ValidString(v) || strings.Contains(v, "\x00") ||
			c.storage == asJSON && strings.Contains(strings.ReplaceAll(v, `\\`, ""), `\u0000`) {
			err = errors.New("text must be UTF-8 with no NUL")
		}
	}
	if err != nil {
		return nil, BadValue{fmt.Errorf("column %s: %w", c.name, err)}
	}
	return value, nil
}

// destination returns where to scan the column for row.
func (c column) destination(row reflect.Value) any {
	field := row.FieldByIndex(c.index).Addr().Interface()
	switch {
	case c.storage == asJSON:
		return scanner(func(source any) error {
			var text sql.NullString
			if err := text.Scan(source); err != nil || !text.Valid {
				return err
			}
			return json.Unmarshal([]byte(text.String), field)
		})
	case c.storage == asBool && !c.valuer && !c.goType.Implements(valuerType): // database/sql cannot put SQLite's 1 in a named type
		return scanner(func(source any) error {
			var value sql.NullBool
			if err := value.Scan(source); err != nil || !value.Valid {
				return err
			}
			into := reflect.ValueOf(field).Elem()
			for ; into.Kind() == reflect.Pointer; into = into.Elem() {
				into.Set(reflect.New(into.Type().Elem()))
			}
			into.SetBool(value.Bool)
			return nil
		})
	}
	// Given the field itself, pgx would convert by its own rules, and refuse text for a UUID.
	return scanner(func(source any) error { return sql.ConvertAssign(driver.ScanContext{}, field, source) })
}

type scanner func(source any) error

func (s scanner) Scan(source any) error { return s(source) }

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

// guarded returns a panic in users' code as an error.
func guarded(run func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("panic: %v", value)
		}
	}()
	return run()
}
