package consumer

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/lib/pq"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

const (
	maxExamples = 20
	maxValues   = 50
	// maxChanged is the most streams that a cutover looks up one by one.
	maxChanged = 100_000
)

func (b *rebuilder) noteChanged(stream outbox.Stream) {
	if len(b.changed) >= maxChanged {
		b.changed = nil
	} else if b.changed != nil {
		b.changed[stream] = true
	}
}

// compare sets the shadow against the live tables, and records the result. It
// reports whether to go on to the cutover.
//
// The live consumer waits only until a snapshot has been taken at equal
// versions. The comparison then takes its time within that snapshot.
func (b *rebuilder) compare(ctx context.Context) (cutOver bool, err error) {
	var tables []TableComparison
	err = b.atEqualVersions(ctx, func(time.Time) error {
		// An erasure that the snapshot misses clears this mark, and then no row is quoted.
		if err := b.fenced(ctx, func(tx *sqldb.Tx) error { return b.set(tx, `examples = '[]'`) }); err != nil {
			return err
		}
		var thawing sync.WaitGroup
		defer thawing.Wait()
		return b.slow.Snapshot(ctx, func(tx *sqldb.Tx) error {
			if err := b.checkCaughtUp(tx); err != nil {
				return err
			}
			thawing.Go(func() { _ = b.freezeFor(ctx, 0) }) // if this fails, the freeze runs out by itself
			b.changed = map[outbox.Stream]bool{}
			for _, p := range b.pairs() {
				comparison, err := b.compareTable(tx, p)
				if err != nil {
					return fmt.Errorf("compare %s: %w", p.name, err)
				}
				tables = append(tables, comparison)
			}
			return nil
		})
	})
	if err != nil {
		return false, err
	}

	differ := slices.ContainsFunc(tables, func(t TableComparison) bool { return t.Extra+t.Different > 0 || t.Missing > 0 && !b.job.Fill })
	withQuotes, _ := json.Marshal(tables) // plain fields always encode
	for i := range tables {
		tables[i].Values, tables[i].Examples = nil, nil
	}
	countsOnly, _ := json.Marshal(tables)
	err = b.fenced(ctx, func(tx *sqldb.Tx) error {
		if err := tx.Row(`SELECT accepted FROM postrider.rebuilds WHERE consumer = $1`, b.config.Name).Scan(&b.job.Options.Accept); err != nil {
			return err
		}
		state := RebuildComparing
		if b.job.Options.CompareOnly {
			state = RebuildDone
		} else if differ && !b.job.Options.Accept {
			state = RebuildWaiting
		}
		cutOver = state == RebuildComparing
		return b.set(tx, `state = $2, comparison = $3, examples = CASE WHEN examples = '' THEN '' ELSE $4 END, frozen_until = 0`,
			string(state), string(countsOnly), string(withQuotes))
	})
	return cutOver && err == nil, err
}

// A pair is a live table, "l" in statements, and its shadow, "r".
type pair struct {
	*table
	shadow   *table
	postgres bool
}

func (b *rebuilder) pairs() (pairs []pair) {
	for n, t := range b.tables {
		if !b.oneStream() || t.streamType == b.job.Options.Stream.Type {
			pairs = append(pairs, pair{t, b.shadowOf(n), b.db.IsPostgres()})
		}
	}
	return pairs
}

func asTextOf(alias string) func(int, column) string {
	return func(i int, c column) string { return "coalesce(CAST(" + of(alias)(i, c) + " AS text), 'NULL')" }
}

func (p pair) sameKey() string {
	return list(p.columns[:p.keys], " AND ", func(i int, c column) string { return of("l")(i, c) + " = " + of("r")(i, c) })
}

// sameValues is the condition for equal rows. It is false if either is missing.
func (p pair) sameValues() string {
	return list(p.columns, " AND ", func(i int, c column) string {
		l, r := of("l")(i, c), of("r")(i, c)
		switch {
		case i < p.keys:
		case c.storage == asFloat && p.streamType == "": // streams come in no order, and the rounding of a sum depends on it
			l, r = "CAST("+l+" AS double precision)", "CAST("+r+" AS double precision)"
			return fmt.Sprintf("coalesce(abs(%s - %s) <= 1e-10 * greatest(1, abs(%[2]s)), %[1]s IS NOT DISTINCT FROM %[2]s)", l, r)
		case c.storage == asJSON, p.postgres && (c.storage == asText || c.storage == asBytes): // it may be json or xml, which have no equality
			l, r = "CAST("+l+" AS text)", "CAST("+r+" AS text)"
		}
		return l + " IS NOT DISTINCT FROM " + r
	})
}

// rows returns a FROM clause for the rows of one side under an alias, and its
// arguments: all rows if streams is nil, and otherwise those of the streams.
func (p pair) rows(tx *sqldb.Tx, side *table, alias string, streams map[outbox.Stream]bool) (from string, args []any, err error) {
	if streams == nil || p.streamType == "" {
		return side.quoted() + " " + alias, nil, nil
	}
	layout, err := newLayout(tx, side)
	if err != nil {
		return "", nil, err
	}
	keys := sqldb.NewSet(layout.setColumns[:p.keys]...)
	for stream := range streams {
		if key, err := p.streamKey(&outbox.Message{Stream: stream, Version: 1}); err == nil {
			values, _ := appendValues(nil, p.columns[:p.keys], p.newSlot(key).row) // strings always convert
			keys.Add(values...)
		}
	}
	return "(SELECT t.* FROM " + layout.byKey + ") " + alias, []any{keys}, nil
}

// scope is the streams that the rebuild is about, or nil for all.
func (b *rebuilder) scope() map[outbox.Stream]bool {
	if b.oneStream() {
		return map[outbox.Stream]bool{b.job.Options.Stream: true}
	}
	return nil
}

func (b *rebuilder) compareTable(tx *sqldb.Tx, p pair) (TableComparison, error) {
	result := TableComparison{Table: p.name}
	live, args, err := p.rows(tx, p.table, "l", b.scope())
	rebuilt, _, shadowErr := p.rows(tx, p.shadow, "r", b.scope())
	if err = errors.Join(err, shadowErr); err != nil {
		return result, err
	}
	keys, values := p.columns[:p.keys], p.columns[p.keys:]
	texts := make([]string, 1+len(keys)+2*len(values))
	dest := make([]any, len(texts))
	for i := range texts {
		dest[i] = &texts[i]
	}
	counts := map[string]*int64{"missing": &result.Missing, "extra": &result.Extra, "different": &result.Different}
	note := func(rows *sql.Rows) error {
		if err := rows.Scan(dest...); err != nil {
			return err
		}
		kind, key, sides := texts[0], texts[1:1+len(keys)], texts[1+len(keys):]
		if p.streamType != "" {
			b.noteChanged(p.streamOf(key))
		}
		if *counts[kind]++; *counts[kind] > maxExamples {
			return nil
		}
		example := RowDifference{Kind: kind, Key: slices.Clone(key)}
		for i, c := range values {
			if kind == "different" && sides[2*i] != sides[2*i+1] {
				example.Columns = append(example.Columns, ColumnDifference{c.name, held.Text(sides[2*i]), held.Text(sides[2*i+1])})
			}
		}
		result.Examples = append(result.Examples, example)
		return nil
	}
	bothSides := list(values, "", func(i int, c column) string { return ", " + asTextOf("l")(i, c) + ", " + asTextOf("r")(i, c) })
	err = tx.Query(note, `
		SELECT CASE WHEN `+of("l")(0, keys[0])+` IS NULL THEN 'missing' ELSE 'different' END, `+list(keys, ", ", asTextOf("r"))+bothSides+`
		FROM `+rebuilt+` LEFT JOIN `+p.quoted()+` l ON `+p.sameKey()+` WHERE NOT (`+p.sameValues()+`)
		UNION ALL
		SELECT 'extra', `+list(keys, ", ", asTextOf("l"))+strings.Repeat(", ''", 2*len(values))+`
		FROM `+live+` WHERE NOT EXISTS (SELECT 1 FROM `+p.shadow.quoted()+` r WHERE `+p.sameKey()+`)`, args...)
	if err == nil {
		err = tx.Row(`SELECT count(*) FROM `+rebuilt, args...).Scan(&result.RebuiltRows)
		result.LiveRows = result.RebuiltRows - result.Missing + result.Extra
	}

	columns := b.job.Options.Columns
	if len(columns) == 0 {
		columns = []string{"status"}
	}
	for _, name := range columns {
		if err != nil || !p.hasColumn(name) {
			continue
		}
		value := "coalesce(CAST(" + pq.QuoteIdentifier(name) + " AS text), 'NULL') AS value"
		err = tx.Query(func(rows *sql.Rows) error {
			count := ValueCount{Column: name}
			err := rows.Scan(&count.Value, &count.Live, &count.Rebuilt)
			count.Value, result.Values = held.Text(count.Value), append(result.Values, count)
			return err
		}, fmt.Sprintf(`SELECT value, sum(live), sum(rebuilt) FROM (
				SELECT %[1]s, count(*) AS live, 0 AS rebuilt FROM %[2]s GROUP BY 1 UNION ALL SELECT %[1]s, 0, count(*) FROM %[3]s GROUP BY 1
			) counts GROUP BY value ORDER BY sum(live + rebuilt) DESC, value LIMIT %[4]d`, value, live, rebuilt, maxValues), args...)
	}
	return result, err
}

// streamOf returns the stream whose row has these values in the key columns.
func (t *table) streamOf(key []string) outbox.Stream {
	stream := outbox.Stream{Type: t.streamType}
	for i, c := range t.columns[:t.keys] {
		if c.role == "tenant" {
			stream.Tenant = key[i]
		} else {
			stream.ID = key[i]
		}
	}
	return stream
}
