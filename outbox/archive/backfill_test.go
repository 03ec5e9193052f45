package archive_test

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
)

// orders makes a table of n rows with no history, and the backfill for it.
func orders(t *testing.T, store *outbox.Store, n int) archive.BackfillConfig {
	exec(t, store, `CREATE TABLE orders (id bigint PRIMARY KEY, total bigint NOT NULL)`)
	exec(t, store, fmt.Sprintf(`WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < %d) INSERT INTO orders SELECT id, 0 FROM n`, n))
	return archive.BackfillConfig{Name: "orders", BatchSize: 10, RowsPerSecond: 1e6,
		Read: func(ctx context.Context, tx *sql.Tx, after string, limit int) (found []archive.Baseline, err error) {
			rows, err := tx.QueryContext(ctx, `SELECT id, total FROM orders WHERE id > CAST($1 AS bigint) ORDER BY id LIMIT $2`, cmp.Or(after, "0"), limit)
			if err != nil {
				return nil, err
			}
			defer rows.Close()
			for rows.Next() {
				var id, total int
				if err := rows.Scan(&id, &total); err != nil {
					return nil, err
				}
				found = append(found, archive.Baseline{Key: strconv.Itoa(id), Stream: order("acme", id),
					Event: outbox.Raw{Type: "stated", Payload: []byte(strconv.Itoa(total))}})
			}
			return found, rows.Err()
		}}
}

func TestABackfillResumesAndGivesEachRowOneBaseline(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		config := orders(t, store, 95)
		failing, broken := config, errors.New("broken")
		failing.Appended = func(_ context.Context, _ *sql.Tx, rows []archive.Baseline) error {
			require.EqualValues(t, 1, rows[0].Version)
			if rows[0].Key == "31" {
				return broken
			}
			return nil
		}
		progress, err := archive.Backfill(t.Context(), store, failing)
		require.ErrorIs(t, err, broken)
		require.Equal(t, archive.BackfillProgress{LastKey: "30", Rows: 30, Appended: 30}, progress)
		require.Len(t, testdb.ReadAll(t, store), 30)

		var group errgroup.Group
		for range 3 {
			group.Go(func() error {
				_, err := archive.Backfill(t.Context(), store, config)
				return err
			})
		}
		require.NoError(t, group.Wait())
		progress, err = archive.Backfill(t.Context(), store, config)
		require.NoError(t, err)
		require.Equal(t, archive.BackfillProgress{LastKey: "95", Rows: 95, Appended: 95}, progress)
		messages := testdb.ReadAll(t, store)
		require.Len(t, messages, 95)
		for i, m := range messages {
			require.Equal(t, order("acme", i+1), m.Stream)
			require.True(t, m.Baseline && !m.Imported && m.Version == 1)
		}
	})
}

func TestABackfillPassesOverStreamsWithTheirWholeHistory(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		config := orders(t, store, 3)
		config.OpeningTypes = []string{"opened"}
		testdb.Append(t, store, order("acme", 1), outbox.Raw{Type: "opened"})
		testdb.Append(t, store, order("acme", 2), note("a change to an old row"))
		_, err := archive.Backfill(t.Context(), store, config)
		require.NoError(t, err)
		require.Equal(t, []string{"2:2", "3:1"}, column[string](t, store,
			`SELECT stream_id || ':' || version FROM postrider.messages WHERE type = 'stated' ORDER BY position`))
	})
}

func TestABaselineIsNeverStaleAtItsVersion(t *testing.T) {
	store := testdb.Open(t, testdb.PostgresURL(t)) // SQLite's one writer cannot be overtaken
	config := orders(t, store, 2)
	testdb.Append(t, store, order("acme", 2), note("its stream exists"))
	read, overtakes := config.Read, []int{1, 2}
	config.Read = func(ctx context.Context, tx *sql.Tx, after string, limit int) ([]archive.Baseline, error) {
		rows, err := read(ctx, tx, after, limit)
		if len(overtakes) > 0 { // a command commits between the read and the append
			exec(t, store, `UPDATE orders SET total = 7 WHERE id = $1`, overtakes[0])
			testdb.Append(t, store, order("acme", overtakes[0]), note("total is 7"))
			overtakes = overtakes[1:]
		}
		return rows, err
	}
	_, err := archive.Backfill(t.Context(), store, config)
	require.NoError(t, err)
	require.Equal(t, []string{"7", "7"}, column[string](t, store, `SELECT payload FROM postrider.messages WHERE type = 'stated'`))
}

func TestABackfillKeepsToItsRate(t *testing.T) {
	store := testdb.Open(t, testdb.SQLiteURL(t))
	config := orders(t, store, 30)
	config.RowsPerSecond = 100
	started := time.Now()
	_, err := archive.Backfill(t.Context(), store, config)
	require.NoError(t, err)
	require.GreaterOrEqual(t, time.Since(started), 300*time.Millisecond)
}

func TestABackfillRefusesRowsThatItCannotUse(t *testing.T) {
	store := testdb.Open(t, testdb.SQLiteURL(t))
	for want, row := range map[string]archive.Baseline{
		"never finish":               {Key: "1"},
		`key "2": the id is a place`: {Key: "2", Event: note("x")},
	} {
		_, err := archive.Backfill(t.Context(), store, archive.BackfillConfig{Name: "b",
			Read: func(context.Context, *sql.Tx, string, int) ([]archive.Baseline, error) {
				return []archive.Baseline{row}, nil
			}})
		require.ErrorContains(t, err, want)
	}
	_, err := archive.Backfill(t.Context(), store, archive.BackfillConfig{Name: "b"})
	require.ErrorContains(t, err, "Read is missing")
}
