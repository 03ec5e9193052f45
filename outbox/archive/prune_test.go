package archive_test

import (
	"context"
	"log/slog"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/relay"
)

func drainTo(t testing.TB, store *outbox.Store, route string, sink outbox.Sink) {
	t.Helper()
	r, err := relay.New(store, relay.Config{Logger: slog.New(slog.DiscardHandler)}, relay.Route{Name: route, Sink: sink})
	require.NoError(t, err)
	if err := r.Drain(t.Context()); len(column[int](t, store, `SELECT 1 FROM postrider.held`)) == 0 {
		require.NoError(t, err)
	}
}

func drain(t testing.TB, store *outbox.Store, route string) (sent []outbox.Message) {
	t.Helper()
	drainTo(t, store, route, outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
		sent = append(sent, batch...)
		return nil
	}))
	return sent
}

// prune makes every message two hours old, and prunes those older than one.
func prune(t testing.TB, store *outbox.Store, retention archive.Retention) archive.Pruned {
	t.Helper()
	exec(t, store, `UPDATE postrider.messages SET stored_at = {now} - 7200000000`)
	retention.OlderThan = time.Hour
	pruned, err := archive.Prune(t.Context(), store, retention)
	require.NoError(t, err)
	return pruned
}

func left(t testing.TB, store *outbox.Store) []string {
	return column[string](t, store, `SELECT stream_id || '@' || version FROM postrider.messages ORDER BY position`)
}

func TestPruningRemovesOnlyWhatIsCovered(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		uncovered, baselined, snapshotted, skipping, damaged := order("a", 1), order("a", 2), order("a", 3), order("a", 4), order("a", 5)
		testdb.Append(t, store, uncovered, notes(2)...)
		testdb.Append(t, store, baselined, append(notes(5), baseline("b"), note("after"))...)
		testdb.Append(t, store, snapshotted, notes(3)...)
		testdb.Append(t, store, skipping, note("1"), outbox.Raw{Type: "unknown"})
		testdb.Append(t, store, damaged, note("1"))
		for _, stream := range []outbox.Stream{snapshotted, skipping, damaged} {
			takeSnapshot(t, store, stream)
		}
		exec(t, store, `UPDATE postrider.snapshots SET payload = $1 WHERE stream_id = '5'`, []byte(`["2"]`))
		importText(t, store, `{"id":"i","tenant":"a","stream_type":"order","stream_id":"6","version":1,"type":"noted","payload":""}
			{"kind":"snapshot","tenant":"a","stream_type":"order","stream_id":"6","type":"order","payload":"[]","metadata":{"SnapshotVersion":1}}`)
		appendUnordered(t, store, "a", notes(2)...)

		young, err := archive.Prune(t.Context(), store, archive.Retention{OlderThan: time.Hour})
		require.NoError(t, err)
		require.Zero(t, young)
		before := left(t, store)
		dry := prune(t, store, archive.Retention{DryRun: true, BatchSize: 2})
		require.Equal(t, before, left(t, store))
		require.Equal(t, archive.Pruned{Messages: 8, Bytes: 8 * int64(len(`{"text":"1"}{"about":"1"}`))}, dry)
		require.Equal(t, dry, prune(t, store, archive.Retention{BatchSize: 2}))
		require.Equal(t, []string{"1@1", "1@2", "2@6", "2@7", "4@1", "4@2", "5@1", "6@1", "@0", "@0"}, left(t, store))

		require.EqualValues(t, 4, testdb.Append(t, store, snapshotted, note("4")), "versions go on")
		root, err := texts(t, store).Load(t.Context(), "a", "3")
		require.NoError(t, err)
		require.Equal(t, []string{"1", "2", "3", "4"}, root.State)

		_, err = archive.Prune(t.Context(), store, archive.Retention{})
		require.ErrorContains(t, err, "OlderThan")
	})
}

func TestPruningTakesOnlyTheFrontOfAStream(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		testdb.Append(t, store, order("a", 1), append(notes(4), baseline("b"))...)
		exec(t, store, `UPDATE postrider.messages SET stored_at = 0 WHERE version <> 2`) // the clock jumped
		_, err := archive.Prune(t.Context(), store, archive.Retention{OlderThan: time.Hour, BatchSize: 3})
		require.NoError(t, err)
		require.Equal(t, []string{"1@2", "1@3", "1@4", "1@5"}, left(t, store))
	})
}

func TestPruningKeepsWhatARouteHasYetToSend(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		everything := archive.Retention{DeliveryOnly: []string{"order"}, Unordered: true, BatchSize: 2}
		testdb.Append(t, store, order("a", 1), notes(2)...)
		appendUnordered(t, store, "a", notes(2)...)
		testdb.Append(t, store, outbox.Stream{Tenant: "a", Type: "invoice", ID: "9"}, note("kept"))
		testdb.Append(t, store, order("a", 1), note("3"))
		require.Zero(t, prune(t, store, everything), "no route has sent anything")

		drain(t, store, "slow")
		testdb.Append(t, store, order("a", 1), notes(2)...)
		drain(t, store, "fast")
		pruned := prune(t, store, everything)
		require.Equal(t, "slow", pruned.HeldBackBy)
		require.Equal(t, []string{"9@1", "1@3", "1@4", "1@5"}, left(t, store), "the row that its cursor checks stays too")
		usage, err := archive.Measure(t.Context(), store)
		require.NoError(t, err)
		require.Equal(t, []any{"slow", int64(4), int64(5)}, []any{usage.HeldBackBy, usage.PrunedTo, usage.Limit})
		sizes := map[string]int64{}
		for _, table := range usage.Tables {
			sizes[table.Name] = table.Bytes
		}
		require.Greater(t, sizes["messages"], sizes["pruned"])

		require.Equal(t, []int64{4, 5}, versions(drain(t, store, "slow")))
		require.Empty(t, prune(t, store, everything).HeldBackBy)
		require.Equal(t, []string{"9@1", "1@5"}, left(t, store))
		testdb.Append(t, store, order("a", 1), note("6"))
		require.Equal(t, []int64{6}, versions(drain(t, store, "fast")))
	})
}

func TestPruningStaysBelowARoutesLowestHole(t *testing.T) {
	store := testdb.Open(t, testdb.PostgresURL(t))
	testdb.Append(t, store, order("a", 1), note("before"))
	slow, err := store.DB().BeginTx(t.Context(), nil)
	require.NoError(t, err)
	defer slow.Rollback()
	_, err = store.Append(t.Context(), slow, order("a", 2), outbox.NewStream, note("late"))
	require.NoError(t, err)
	testdb.Append(t, store, order("a", 1), notes(2)...)
	drain(t, store, "r")
	require.NoError(t, slow.Commit())

	prune(t, store, archive.Retention{DeliveryOnly: []string{"order"}})
	require.Equal(t, []string{"2@1", "1@2", "1@3"}, left(t, store))
	require.Len(t, drain(t, store, "r"), 1)
}

func TestAReaderRefusesToCrossPrunedHistoryUnlessTold(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		testdb.Append(t, store, order("a", 1), note("kept"))
		testdb.Append(t, store, order("a", 2), append(notes(2), baseline("b"))...)
		next := func(from outbox.Cursor, config outbox.ReaderConfig) (outbox.Batch, error) {
			stored, err := from.MarshalBinary()
			require.NoError(t, err)
			require.NoError(t, from.UnmarshalBinary(stored))
			reader := store.NewReader(from, config)
			defer reader.Close()
			return reader.Next(t.Context())
		}
		at := func(position int64) outbox.Cursor {
			cursor, err := store.CursorAt(t.Context(), position)
			require.NoError(t, err)
			return cursor
		}
		inside, justPast := at(2), at(3)
		prune(t, store, archive.Retention{})

		for _, cursor := range []outbox.Cursor{{}, inside, at(2)} {
			_, err := next(cursor, outbox.ReaderConfig{})
			require.ErrorIs(t, err, outbox.ErrPruned)
		}
		crossed, err := next(outbox.Cursor{}, outbox.ReaderConfig{CrossPruned: true, BatchSize: 1})
		require.NoError(t, err)
		for _, cursor := range []outbox.Cursor{crossed.Cursor, justPast, at(3)} {
			batch, err := next(cursor, outbox.ReaderConfig{})
			require.NoError(t, err)
			require.Equal(t, []int64{3}, versions(batch.Messages))
		}
		batch, err := next(at(math.MaxInt64), outbox.ReaderConfig{})
		require.NoError(t, err)
		require.Empty(t, batch.Messages)
	})
}

func TestPrunedHistoryIsNotMistakenForMissingHistory(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		store := testdb.Open(t, newURL())
		testdb.Append(t, store, order("a", 1), append(notes(2), baseline("b"), note("4"))...)
		testdb.Append(t, store, order("a", 2), notes(2)...)
		takeSnapshot(t, store, order("a", 2))
		testdb.Append(t, store, order("a", 3), note("whole"))
		full := exportAll(t, store)
		prune(t, store, archive.Retention{})

		copied := testdb.Open(t, newURL())
		importText(t, copied, exportAll(t, store))
		for _, store := range []*outbox.Store{store, copied} {
			messages, err := fetch(t.Context(), store, whole(order("a", 1)), whole(order("a", 2)), whole(order("a", 3)),
				whole(order("a", 4)), outbox.Span{Stream: order("a", 1), From: 4}, outbox.Span{Stream: order("a", 2), From: 3})
			require.Equal(t, []int64{1, 4}, versions(messages))
			var pruned *outbox.PrunedError
			require.ErrorAs(t, err, &pruned)
			require.True(t, outbox.IsPermanent(err))
			var got [][3]int64
			for _, head := range pruned.Heads {
				got = append(got, [3]int64{head.Version, head.Oldest, head.Baseline})
			}
			require.Equal(t, [][3]int64{{4, 3, 3}, {2, 3, 0}}, got)
			require.Equal(t, archive.Imported{Present: 8}, importText(t, store, full))
			require.EqualValues(t, 3, testdb.Append(t, store, order("a", 2), note("3")))
		}
	})
}

func TestAFetchNoticesAPruneBetweenItsBatches(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		testdb.Append(t, store, order("a", 1), append(notes(outbox.DefaultBatchSize+1), baseline("b"))...)
		testdb.Append(t, store, order("a", 2), note("whole"))
		var got []outbox.Message
		err := store.Fetch(t.Context(), []outbox.Span{whole(order("a", 1)), whole(order("a", 2))}, func(batch []outbox.Message) error {
			got = append(got, batch...)
			prune(t, store, archive.Retention{})
			return nil
		})
		require.ErrorIs(t, err, outbox.ErrPruned)
		require.Equal(t, []int64{outbox.DefaultBatchSize, 1}, versions(got[outbox.DefaultBatchSize-1:]))
	})
}

func TestKeepPruningGoesOnUntilItIsStopped(t *testing.T) {
	store := testdb.Open(t, testdb.SQLiteURL(t))
	testdb.Background(t, func(ctx context.Context) error {
		return archive.KeepPruning(ctx, store, archive.Retention{OlderThan: time.Millisecond}, slog.New(slog.DiscardHandler))
	})
	for range 2 {
		testdb.Append(t, store, order("a", 1), note("old"), baseline("b"))
		testdb.WaitFor(t, "a prune", func() bool { return len(left(t, store)) == 1 })
	}
}
