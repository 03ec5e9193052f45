package rows

import (
	"database/sql"
	"fmt"
	"strings"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// Copy declares a table like t under another name, with no indexes.
func (t Table) Copy(name string) *Table {
	t.Name, t.indexes, t.isCopy = name, nil, true
	return &t
}

// CreateLike creates a copy, empty. It gets the column types that the live table
// really has, so that a value is rounded or padded alike in both.
func (t *Table) CreateLike(tx *sqldb.Tx, live *Table) error {
	if _, err := newLayout(tx, live); err != nil {
		return err
	}
	_, err := tx.Exec(tx.Pick(fmt.Sprintf("CREATE TABLE %s AS SELECT %s FROM %s WITH NO DATA; ALTER TABLE %[1]s ADD PRIMARY KEY (%[4]s), SET (fillfactor = 80)",
		t.quoted(), list(t.columns, ", ", columnName), live.quoted(), list(t.keys, ", ", columnName)), t.DDL(outbox.SQLite)))
	return err
}

// A Pair sets a live table, "l" in statements, against a rebuilt copy, "r", within a transaction.
type Pair struct {
	*Table
	tx      *sqldb.Tx
	rebuilt *Table
	// fromLive and fromRebuilt are FROM clauses for the rows in question, with args.
	fromLive, fromRebuilt string
	args                  []any
}

// NewPair is about all rows if they are shared or streams is nil, and otherwise about those of the streams.
func NewPair(tx *sqldb.Tx, live, rebuilt *Table, streams map[outbox.Stream]bool) (Pair, error) {
	p := Pair{Table: live, tx: tx, rebuilt: rebuilt, fromLive: live.quoted() + " l", fromRebuilt: rebuilt.quoted() + " r"}
	if streams == nil || live.IsShared() {
		return p, nil
	}
	l, err := newLayout(tx, live)
	if err != nil {
		return p, err
	}
	r, err := newLayout(tx, rebuilt)
	if err != nil {
		return p, err
	}
	keys := sqldb.NewSet(l.setColumns[:len(l.keys)]...)
	for stream := range streams {
		if key, err := live.StreamKey(&stream); err == nil {
			values, _ := appendValues(nil, l.keys, live.NewRow(key).value) // strings always convert
			keys.Add(values...)
		}
	}
	p.fromLive, p.fromRebuilt, p.args = "(SELECT t.* FROM "+l.byKey+") l", "(SELECT t.* FROM "+r.byKey+") r", []any{keys}
	return p, nil
}

func asTextOf(alias string) func(int, column) string {
	return func(i int, c column) string { return "coalesce(CAST(" + of(alias)(i, c) + " AS text), 'NULL')" }
}

func (p Pair) sameKey() string {
	return list(p.keys, " AND ", func(i int, c column) string { return of("l")(i, c) + " = " + of("r")(i, c) })
}

// sameValues is the condition for equal rows. It is false if either is missing.
func (p Pair) sameValues() string {
	return list(p.columns, " AND ", func(i int, c column) string {
		l, r := of("l")(i, c), of("r")(i, c)
		switch {
		case i < len(p.keys):
		case c.storage == asFloat && p.IsShared(): // streams come in no order, and the rounding of a sum depends on it
			l, r = "CAST("+l+" AS double precision)", "CAST("+r+" AS double precision)"
			return fmt.Sprintf("coalesce(abs(%s - %s) <= 1e-10 * greatest(1, abs(%[2]s)), %[1]s IS NOT DISTINCT FROM %[2]s)", l, r)
		case c.storage == asJSON, p.tx.IsPostgres() && (c.storage == asText || c.storage == asBytes): // it may be json or xml, which have no equality
			l, r = "CAST("+l+" AS text)", "CAST("+r+" AS text)"
		}
		return l + " IS NOT DISTINCT FROM " + r
	})
}

// A Difference is a row that is "missing" from the live table, "extra" in it, or "different".
type Difference struct {
	Kind string
	Key  []string
	// Stream is the one whose row it is, unless the rows are shared.
	Stream outbox.Stream
	// Columns has the name, live value and rebuilt value of those that are different.
	Columns [][3]string
}

// Differences calls each for every row that differs, and counts the rebuilt rows.
func (p Pair) Differences(each func(Difference)) (rebuiltRows int64, err error) {
	values := p.columns[len(p.keys):]
	bothSides := list(values, "", func(i int, c column) string { return ", " + asTextOf("l")(i, c) + ", " + asTextOf("r")(i, c) })
	err = p.tx.Query(func(rows *sql.Rows) error {
		d := Difference{Key: make([]string, len(p.keys)), Stream: outbox.Stream{Type: p.StreamType}}
		dest, sides := []any{&d.Kind}, make([][3]string, len(values))
		for i := range d.Key {
			dest = append(dest, &d.Key[i])
		}
		for i := range sides {
			dest = append(dest, &sides[i][1], &sides[i][2])
		}
		if err := rows.Scan(dest...); err != nil {
			return err
		}
		for i, c := range p.keys {
			if c.role == "tenant" {
				d.Stream.Tenant = d.Key[i]
			} else {
				d.Stream.ID = d.Key[i]
			}
		}
		for i, side := range sides {
			if side[0] = values[i].name; d.Kind == "different" && side[1] != side[2] {
				d.Columns = append(d.Columns, side)
			}
		}
		each(d)
		return nil
	}, `SELECT CASE WHEN `+of("l")(0, p.keys[0])+` IS NULL THEN 'missing' ELSE 'different' END, `+list(p.keys, ", ", asTextOf("r"))+bothSides+`
		FROM `+p.fromRebuilt+` LEFT JOIN `+p.quoted()+` l ON `+p.sameKey()+` WHERE NOT (`+p.sameValues()+`)
		UNION ALL
		SELECT 'extra', `+list(p.keys, ", ", asTextOf("l"))+strings.Repeat(", ''", 2*len(values))+`
		FROM `+p.fromLive+` WHERE NOT EXISTS (SELECT 1 FROM `+p.rebuilt.quoted()+` r WHERE `+p.sameKey()+`)`, p.args...)
	if err == nil {
		err = p.tx.Row(`SELECT count(*) FROM `+p.fromRebuilt, p.args...).Scan(&rebuiltRows)
	}
	return rebuiltRows, err
}

// Distribution calls each for up to limit of a column's commonest values, with their counts.
func (p Pair) Distribution(name string, limit int, each func(value string, live, rebuilt int64)) error {
	c := column{name: name}
	return p.tx.Query(func(rows *sql.Rows) error {
		var value string
		var live, rebuilt int64
		err := rows.Scan(&value, &live, &rebuilt)
		each(value, live, rebuilt)
		return err
	}, fmt.Sprintf(`SELECT value, sum(live), sum(rebuilt) FROM (
			SELECT %s AS value, count(*) AS live, 0 AS rebuilt FROM %s GROUP BY 1 UNION ALL SELECT %s, 0, count(*) FROM %s GROUP BY 1
		) counts GROUP BY value ORDER BY sum(live + rebuilt) DESC, value LIMIT %d`,
		asTextOf("l")(0, c), p.fromLive, asTextOf("r")(0, c), p.fromRebuilt, limit), p.args...)
}

// Upsert writes the missing and different rows into the live table, and counts them.
func (p Pair) Upsert() (int64, error) {
	return p.tx.Exec(p.upsertFrom(list(p.columns, ", ", of("r"))+" FROM "+p.fromRebuilt+
		" WHERE "+lacks(p.quoted()+" l", p.sameKey()+" AND "+p.sameValues())), p.args...)
}

// DeleteExtra deletes the extra rows from the live table, and counts them.
func (p Pair) DeleteExtra() (int64, error) {
	return p.tx.Exec("DELETE FROM "+p.quoted()+" WHERE ("+list(p.keys, ", ", columnName)+") IN (SELECT "+
		list(p.keys, ", ", of("l"))+" FROM "+p.fromLive+" WHERE "+lacks(p.rebuilt.quoted()+" r", p.sameKey())+")", p.args...)
}

// lacks is a lookup for each row, where NOT EXISTS might be planned as a scan of a whole table.
func lacks(from, condition string) string {
	return "(SELECT 1 FROM " + from + " WHERE " + condition + ") IS NULL"
}
