package consumer

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/rows"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

const maxExamples, maxValues = 20, 50

// compare sets the shadow against the live tables, and records the result. It
// reports whether to go on to the cutover.
//
// The live consumer waits only until a snapshot has been taken at equal
// versions. The comparison then takes its time within that snapshot.
func (b *rebuilder) compare(ctx context.Context) (cutOver bool, err error) {
	var tables []TableComparison
	err = b.atEqualVersions(ctx, func(time.Time) error {
		// An erasure that the snapshot misses clears this mark, and then no row is quoted.
		if err := b.fenced(ctx, func(tx *sqldb.Tx) error { return b.set(tx, `quoted_comparison = '[]'`) }); err != nil {
			return err
		}
		var thawing sync.WaitGroup
		defer thawing.Wait()
		return b.slow.Survey(ctx, func(tx *sqldb.Tx) error {
			if err := b.checkCaughtUp(tx); err != nil {
				return err
			}
			thawing.Go(func() { _ = b.freezeFor(ctx, 0) }) // if this fails, the freeze runs out by itself
			b.changed = map[outbox.Stream]bool{}
			pairs, err := b.pairs(tx, nil)
			for _, p := range pairs {
				comparison, err := b.compareTable(p)
				if err != nil {
					return fmt.Errorf("compare %s: %w", p.Name, err)
				}
				tables = append(tables, comparison)
			}
			return err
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
		return b.set(tx, `state = $2, comparison = $3, quoted_comparison = CASE quoted_comparison WHEN '' THEN '' ELSE $4 END, frozen_until = 0`,
			string(state), string(countsOnly), string(withQuotes))
	})
	return cutOver && err == nil, err
}

func (b *rebuilder) compareTable(p rows.Pair) (result TableComparison, err error) {
	counts := map[string]*int64{"missing": &result.Missing, "extra": &result.Extra, "different": &result.Different}
	result.RebuiltRows, err = p.Differences(func(d rows.Difference) {
		if !p.IsShared() {
			b.noteChanged(d.Stream)
		}
		if *counts[d.Kind]++; *counts[d.Kind] <= maxExamples {
			example := RowDifference{Kind: d.Kind, Key: d.Key}
			for _, c := range d.Columns {
				example.Columns = append(example.Columns, ColumnDifference{c[0], held.Text(c[1]), held.Text(c[2])})
			}
			result.Examples = append(result.Examples, example)
		}
	})
	result.Table, result.LiveRows = p.Name, result.RebuiltRows-result.Missing+result.Extra

	columns := b.job.Options.Columns
	if len(columns) == 0 {
		columns = []string{"status"}
	}
	for _, name := range columns {
		if err == nil && p.HasColumn(name) {
			err = p.Distribution(name, maxValues, func(value string, live, rebuilt int64) {
				result.Values = append(result.Values, ValueCount{name, held.Text(value), live, rebuilt})
			})
		}
	}
	return result, err
}
