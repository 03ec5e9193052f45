package outbox_test

import (
	"context"
	"errors"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

// idle reads often enough to stamp, kill or park any hole, and must find nothing.
func idle(t testing.TB, reader *outbox.Reader) (cursor outbox.Cursor) {
	t.Helper()
	for range 8 {
		batch := next(t, reader)
		require.Empty(t, batch.Messages)
		cursor = batch.Cursor
	}
	return cursor
}

func waitForNoHoles(t testing.TB, reader *outbox.Reader) {
	t.Helper()
	testdb.WaitFor(t, "the holes to die", func() bool { return holesOf(idle(t, reader)) == nil })
}

func TestALateCommitIsReadAndHoldsNothingUpAtAnyIsolationLevel(t *testing.T) {
	for _, level := range []string{"READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"} {
		t.Run(level, func(t *testing.T) {
			store := postgres(t)
			slow := add(t, store, begin(t, store, `SET TRANSACTION ISOLATION LEVEL `+level), order(1), named("slow"))
			require.NoError(t, pending(t, store, order(2), named("lost")).Rollback())
			testdb.Append(t, store, order(3), named("fast"))
			reader := newReader(t, store, outbox.Cursor{}, outbox.ReaderConfig{})
			require.Equal(t, []string{"fast"}, names(next(t, reader).Messages))
			cursor := idle(t, reader)
			require.Equal(t, [][2]int64{{1, 2}}, holesOf(cursor))
			require.Zero(t, cursor.Settled())

			restarted := newReader(t, store, saved(t, cursor), outbox.ReaderConfig{})
			idle(t, restarted)
			require.NoError(t, add(t, store, slow, order(1), named("slow too")).Commit())
			for _, reader := range []*outbox.Reader{reader, restarted} {
				require.Equal(t, []string{"slow", "slow too"}, names(next(t, reader).Messages))
				waitForNoHoles(t, reader)
			}
			require.Equal(t, [][2]int64{{1, 2}}, holesOf(cursor), "a batch keeps the cursor of its own read")
		})
	}
}

func TestSerializableAppendsToDifferentStreamsDoNotFailEachOther(t *testing.T) {
	store := postgres(t)
	store.DB().SetMaxOpenConns(2)
	one, two := begin(t, store, serializable), begin(t, store, serializable)
	require.NoError(t, add(t, store, one, order(1), named("first on its connection")).Commit())
	require.NoError(t, add(t, store, two, order(2), named("first on its connection")).Commit())

	one, two = begin(t, store, serializable), begin(t, store, serializable)
	add(t, store, one, order(1), named("b"))
	add(t, store, two, order(2), named("b"))
	require.NoError(t, errors.Join(one.Commit(), two.Commit()))
}

const serializable = `SET TRANSACTION ISOLATION LEVEL SERIALIZABLE`

func TestAStaleSnapshotCannotTakeAVersionTwice(t *testing.T) {
	store := postgres(t)
	stale := begin(t, store, `SET TRANSACTION ISOLATION LEVEL REPEATABLE READ`, `SELECT 1`)
	testdb.Append(t, store, order(1), named("a"))
	_, err := store.Append(t.Context(), stale, order(1), outbox.AnyVersion, named("lost"))
	require.True(t, sqldb.IsContention(err), err)
}

func TestSavepoints(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		tx := begin(t, store, `SAVEPOINT s`)
		run(t, add(t, store, tx, order(1), named("lost")), `ROLLBACK TO s`)
		run(t, add(t, store, tx, order(1), named("kept")), `RELEASE s`)
		reader := newReader(t, store, outbox.Cursor{}, outbox.ReaderConfig{})
		if store.Dialect() == outbox.Postgres {
			testdb.Append(t, store, order(2), named("other"))
			require.Len(t, next(t, reader).Messages, 1)
		}
		idle(t, reader)
		require.NoError(t, tx.Commit())
		messages := next(t, reader).Messages
		require.Equal(t, []string{"kept"}, names(messages))
		require.EqualValues(t, 1, messages[0].Version)
		waitForNoHoles(t, reader)
	})
}

func TestAHoleOutlivesAWriterAboveTheSnapshotsXmax(t *testing.T) {
	store := postgres(t)
	// The writer that commits has the lower transaction id and the higher position,
	// so the snapshot that notices the hole lists nothing as running.
	early := begin(t, store, `SELECT pg_current_xact_id()`)
	late := pending(t, store, order(1), named("late"))
	require.NoError(t, add(t, store, early, order(2), named("early")).Commit())
	reader := newReader(t, store, outbox.Cursor{}, outbox.ReaderConfig{})
	require.Equal(t, []string{"early"}, names(next(t, reader).Messages))
	idle(t, reader)
	require.NoError(t, late.Commit())
	require.Equal(t, []string{"late"}, names(next(t, reader).Messages))
}

func TestHolesAndTailShareOneLimitAndAFullBatchProvesNothingAboveIt(t *testing.T) {
	store := postgres(t)
	first, second := pending(t, store, order(1), named("a1"), named("a2")), begin(t, store)
	testdb.Append(t, store, order(9), named("x"))
	add(t, store, second, order(2), named("b1"))
	testdb.Append(t, store, order(9), named("y"))
	reader := newReader(t, store, outbox.Cursor{}, outbox.ReaderConfig{BatchSize: 1})
	next(t, reader)
	next(t, reader)
	idle(t, reader)
	require.NoError(t, errors.Join(first.Commit(), second.Commit()))
	testdb.Append(t, store, order(1), named("a3"))
	for _, want := range []string{"a1", "a2", "b1", "a3"} {
		batch := next(t, reader)
		require.Equal(t, []string{want}, names(batch.Messages))
		require.True(t, batch.Full)
	}
}

func TestBatchesAreBoundedInRowsAndBytes(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		const maxRows, maxBytes = 4, 1000
		var events []outbox.Event
		var want, got []string
		for i, size := range []int{1, 0, 1, 1, 1, 5000, 600, 400, 1, 1, 1, 1, 700, 0, 700, 700, 700, 501, 502, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1} {
			want = append(want, strings.Repeat(string(rune('A'+i)), size))
			events = append(events, outbox.Raw{Type: "t", Payload: []byte(want[i])})
		}
		testdb.Append(t, store, order(1), events...)
		reader := newReader(t, store, outbox.Cursor{}, outbox.ReaderConfig{BatchSize: maxRows, BatchBytes: maxBytes})
		var counts []int
		for full := true; full; {
			batch, bytesBefore := next(t, reader), 0
			for _, m := range batch.Messages {
				require.Less(t, bytesBefore, maxBytes)
				bytesBefore, got = bytesBefore+len(m.Payload), append(got, string(m.Payload))
			}
			full, counts = batch.Full, append(counts, len(batch.Messages))
		}
		require.Equal(t, want, got)
		require.Equal(t, maxRows, slices.Max(counts))
		require.Equal(t, maxRows, counts[len(counts)-2], "batches grow again after large messages")
	})
}

// work counts what the database's only connection has read of a table and its indexes.
func work(t *testing.T, store *outbox.Store, table string) (rows, scans int) {
	// PostgreSQL reports a session's counts when it goes idle, at most once a second.
	reported := func() int {
		return value[int](t, store, `SELECT coalesce(seq_scan, 0) FROM pg_stat_user_tables WHERE relname = 'backfills'`)
	}
	before := reported()
	run(t, store.DB(), `SELECT * FROM postrider.backfills`)
	testdb.WaitFor(t, "statistics", func() bool { return reported() > before })
	require.NoError(t, store.DB().QueryRow(`SELECT seq_tup_read + idx_tup_fetch, seq_scan + idx_scan FROM pg_stat_user_tables WHERE relname = $1`, table).Scan(&rows, &scans))
	return rows, scans
}

func TestParkedHolesCostNothingUntilATransactionBelowThemEnds(t *testing.T) {
	url := testdb.PostgresURL(t)
	store, reading := testdb.Open(t, url), open(t, url, outbox.Config{})
	reading.DB().SetMaxOpenConns(1)
	long := pending(t, store, order(1), named("v1"))
	writer := open(t, url, outbox.Config{})
	run(t, writer.DB(), `INSERT INTO postrider.messages SELECT p, 0, 0, 0, 0, p, '', '', '', 't', '', '', '', '', '' FROM generate_series(2, 2000, 2) p`,
		`SELECT setval('postrider.positions', 2000)`)
	reader := newReader(t, reading, outbox.Cursor{}, outbox.ReaderConfig{})
	require.Len(t, next(t, reader).Messages, 1000)
	cursor := idle(t, reader)
	require.Len(t, holesOf(cursor), 1000)
	stored, err := cursor.MarshalBinary()
	require.NoError(t, err)
	require.Less(t, len(stored), 2100, "two bytes a hole")

	_, before := work(t, reading, "messages")
	idle(t, reader)
	_, after := work(t, reading, "messages")
	require.Less(t, after-before, 100, "eight reads of every hole would take 8,000 scans")

	require.NoError(t, long.Commit())
	testdb.Append(t, store, order(1), named("v2"))
	require.Equal(t, []string{"v1", "v2"}, names(next(t, reader).Messages))
	waitForNoHoles(t, reader)
}

func TestPlansMadeOnEmptyTablesStayGoodWhenTheyGrow(t *testing.T) {
	store := postgres(t)
	store.DB().SetMaxOpenConns(1)
	run(t, store.DB(), `ALTER TABLE postrider.messages SET (autovacuum_enabled = off)`, `ALTER TABLE postrider.streams SET (autovacuum_enabled = off)`, `VACUUM ANALYZE`)
	reader := newReader(t, store, outbox.Cursor{}, outbox.ReaderConfig{BatchSize: 5})
	version := testdb.Append(t, store, order(1), named("t"))
	appendAndRead := func() {
		for range 10 { // PostgreSQL keeps a plan from its sixth use
			tx := begin(t, store)
			var err error
			version, err = store.Append(t.Context(), tx, order(1), version, named("t"))
			require.NoError(t, errors.Join(err, tx.Commit()))
			next(t, reader)
		}
	}
	appendAndRead()
	run(t, store.DB(), `INSERT INTO postrider.streams SELECT 'a', 'a', n, 1, 0 FROM generate_series(1, 10000) n`,
		`INSERT INTO postrider.messages SELECT nextval('postrider.positions'), 1, 0, 0, 0, n, 'a', 'a', n, 't', '', '', '', '', '' FROM generate_series(1, 10000) n`)
	appendAndRead()
	for _, table := range []string{"messages", "streams"} {
		rows, _ := work(t, store, table)
		require.Less(t, rows, 1000, table)
	}
}

func TestARewoundLogIsNoticed(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		testdb.Append(t, store, order(1), named("kept"))
		reader := newReader(t, store, outbox.Cursor{}, outbox.ReaderConfig{})
		earlier := next(t, reader).Cursor
		testdb.Append(t, store, order(2), named("lost in a restore"))
		cursor := next(t, reader).Cursor

		db := sqldb.Of(store)
		run(t, store.DB(), db.Rewrite(`DELETE FROM postrider.messages WHERE position = 2`),
			db.Pick(`SELECT setval('postrider.positions', 1)`, `UPDATE sqlite_sequence SET seq = 1`))
		_, err := reader.Next(t.Context())
		require.ErrorIs(t, err, outbox.ErrLogRewound)
		testdb.Append(t, store, order(3), named("same position"), named("next"))
		_, err = newReader(t, store, saved(t, cursor), outbox.ReaderConfig{}).Next(t.Context())
		require.ErrorIs(t, err, outbox.ErrLogRewound)
		require.Equal(t, []string{"same position", "next"}, names(next(t, newReader(t, store, earlier, outbox.ReaderConfig{})).Messages))
	})
}

func TestAFailedReadLeavesTheReaderWhereItWas(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		testdb.Append(t, store, order(1), named("a"))
		reader := newReader(t, store, outbox.Cursor{}, outbox.ReaderConfig{})
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		_, err := reader.Next(ctx)
		require.ErrorIs(t, err, context.Canceled)
		require.Equal(t, []string{"a"}, names(next(t, reader).Messages))
	})
}

func TestACursorFromNowOnStillSeesATransactionUnderWay(t *testing.T) {
	store := postgres(t)
	slow := pending(t, store, order(1), named("slow"))
	testdb.Append(t, store, order(2), named("a"), named("b"))
	var cursors []outbox.Cursor
	for _, position := range []int64{math.MaxInt64, 2, 0} {
		cursor, err := store.CursorAt(t.Context(), position)
		require.NoError(t, err)
		cursors = append(cursors, cursor)
	}
	require.NoError(t, slow.Commit())
	for i, want := range [][]string{{"slow"}, {"slow", "b"}, {"slow", "a", "b"}} {
		require.Equal(t, want, names(next(t, newReader(t, store, cursors[i], outbox.ReaderConfig{})).Messages))
	}
}

// These need a cluster of their own, and share one because it is slow to make.
func TestOnItsOwnCluster(t *testing.T) {
	server := testdb.OwnServer(t, "max_prepared_transactions=2", "fsync=off", "synchronous_commit=off", "wal_writer_delay=10s")
	store := testdb.Open(t, server.URL("postgres"))
	reader := newReader(t, store, outbox.Cursor{}, outbox.ReaderConfig{})

	t.Run("two-phase commit, across a crash and with a reader asleep", func(t *testing.T) {
		run(t, store.DB(), `SELECT setval('postrider.wake_until', 9e18::bigint)`)
		run(t, store.DB(), `BEGIN; SELECT postrider.append('acme', 'order', '1', 0, 'prepared', ''); PREPARE TRANSACTION 'p'`)
		testdb.Append(t, store, order(2), named("delivered"))
		require.Equal(t, []string{"delivered"}, names(next(t, reader).Messages))
		idle(t, reader)

		server.Crash()
		require.NoError(t, server.Start())
		idle(t, reader) // the crash took back nothing that was read
		run(t, open(t, server.URL("postgres"), outbox.Config{}).DB(), `COMMIT PREPARED 'p'`)
		require.Equal(t, []string{"prepared"}, names(next(t, reader).Messages))
	})

	t.Run("a cursor stores no transaction id", func(t *testing.T) {
		again := newReader(t, store, outbox.Cursor{}, outbox.ReaderConfig{})
		testdb.Append(t, store, order(2), named("more"))
		require.NoError(t, pending(t, store, order(3), named("lost")).Rollback())
		long := pending(t, store, order(4), named("long"))
		testdb.Append(t, store, order(2), named("last"))
		unstamped := next(t, again).Cursor
		require.Equal(t, saved(t, unstamped), saved(t, idle(t, again)))
		require.NoError(t, long.Rollback())
	})

	t.Run("a standby is refused", func(t *testing.T) {
		server.Stop()
		require.NoError(t, os.WriteFile(filepath.Join(server.Data, "standby.signal"), nil, 0o644))
		require.NoError(t, server.Start())
		_, err := newReader(t, store, outbox.Cursor{}, outbox.ReaderConfig{}).Next(t.Context())
		require.ErrorContains(t, err, "must be read on the primary")
	})
}
