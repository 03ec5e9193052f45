package sqldb

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/lib/pq"
)

// A Set is many rows passed to one statement, in which "{set}" stands for a
// table s of them, in the order added. It must be the last argument.
type Set struct {
	names, types []string
	values       []any // row after row
}

// NewSet starts a set with columns such as "lane text" or "version bigint".
func NewSet(columns ...string) *Set {
	s := &Set{}
	for _, column := range columns {
		name, sqlType, _ := strings.Cut(column, " ")
		s.names, s.types = append(s.names, name), append(s.types, sqlType)
	}
	return s
}

// Add adds a row of nil, string, int, int64, float64, bool or []byte values.
func (s *Set) Add(row ...any) { s.values = append(s.values, row...) }

// Len counts the rows.
func (s *Set) Len() int { return len(s.values) / len(s.names) }

// Bind translates a statement and its arguments for the driver.
func (db DB) Bind(query string, args ...any) (string, []any) {
	bound := make([]any, 0, len(args))
	for _, arg := range args {
		switch arg := arg.(type) {
		case *Set:
			var table string
			if db.IsPostgres() {
				table, bound = arg.bindPostgres(bound)
			} else {
				table, bound = arg.bindSQLite(bound)
			}
			query = strings.ReplaceAll(query, "{set}", table)
		case []string:
			bound = append(bound, list(db, arg))
		case []int64:
			bound = append(bound, list(db, arg))
		default:
			bound = append(bound, arg)
		}
	}
	return db.Rewrite(query), bound
}

func list[T string | int64](db DB, values []T) any {
	if values == nil {
		values = []T{}
	}
	if db.IsPostgres() {
		literal, _ := pq.Array(values).Value() // cannot fail for these types
		return literal
	}
	text, _ := json.Marshal(values)
	return string(text)
}

func (s *Set) bindPostgres(args []any) (string, []any) {
	arrays := make([]string, len(s.names))
	for column, sqlType := range s.types {
		args = append(args, s.array(column))
		arrays[column] = "$" + strconv.Itoa(len(args)) + "::" + sqlType + "[]"
	}
	return "unnest(" + strings.Join(arrays, ", ") + ") AS s(" + strings.Join(s.names, ", ") + ")", args
}

// array returns one column as a PostgreSQL array literal. pq.Array would need
// reflection for each nullable element, which doubles the cost of a batch.
func (s *Set) array(column int) string {
	out := []byte{'{'}
	for i := column; i < len(s.values); i += len(s.names) {
		if i != column {
			out = append(out, ',')
		}
		switch v := s.values[i].(type) {
		case nil:
			out = append(out, "NULL"...)
		case string:
			out = append(append(append(out, '"'), elementEscaper.Replace(v)...), '"')
		case []byte:
			out = append(hex.AppendEncode(append(out, `"\\x`...), v), '"')
		case int64:
			out = strconv.AppendInt(out, v, 10)
		default:
			out = fmt.Append(out, v)
		}
	}
	return string(append(out, '}'))
}

var elementEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

func (s *Set) bindSQLite(args []any) (string, []any) {
	columns := make([]string, len(s.names))
	for i, name := range s.names {
		value := "value->>" + strconv.Itoa(i)
		if s.types[i] == "bytea" {
			value = "unhex(" + value + ")"
		}
		columns[i] = value + " AS " + name
	}
	values := slices.Clone(s.values)
	for i, value := range values {
		if bytes, ok := value.([]byte); ok {
			values[i] = hex.EncodeToString(bytes)
		}
	}
	rows := slices.AppendSeq(make([][]any, 0, s.Len()), slices.Chunk(values, len(s.names)))
	text, _ := json.Marshal(rows) // fails only for NaN or infinity, and SQLite then refuses the empty text
	args = append(args, string(text))
	return "(SELECT " + strings.Join(columns, ", ") + " FROM json_each($" + strconv.Itoa(len(args)) + ")) AS s", args
}
