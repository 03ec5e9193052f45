package relay_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

func TestLateCommitArrivesAfterARestart(t *testing.T) {
	t.Parallel()
	store, s := postgres(t), newSink(t)
	config := quick()
	config.PollInterval, config.Lease, config.PublishTimeout = time.Millisecond, time.Second, time.Second
	slow := writeIn(t, store, begin(t, store), "a")
	require.NoError(t, writeIn(t, store, begin(t, store), "c").Rollback())
	write(t, store, "b")
	_, stop := start(t, store, config, to(s))
	waitForRoute(t, store, `position = 3 AND settled = 0`)
	stop()

	start(t, store, config, to(s))
	waitForRoute(t, store, `{now} > saved_at + 3000000`) // long after the lease and the time-out
	require.NoError(t, slow.Commit())
	s.waitFor(t, "a1", "b1")
	waitForRoute(t, store, `settled = 3`)
	require.Zero(t, s.count("c1"))
}

func TestOrderFollowsVersionsAndNotTransactionIDs(t *testing.T) {
	t.Parallel()
	store, s := postgres(t), newSink(t)
	older := begin(t, store)
	_, err := older.Exec(`CREATE TABLE elsewhere ()`)
	require.NoError(t, err)
	write(t, store, "a")
	require.NoError(t, writeIn(t, store, older, "a").Commit())
	require.NoError(t, drain(t, store, batchesOf(1), to(s)))
	require.Equal(t, []string{"a1", "a2"}, s.names())
}

func TestCursorIsSavedOnlyPastSettledBatches(t *testing.T) {
	eachSink(t, func(t *testing.T, store *outbox.Store, s *sink) {
		write(t, store, "ab"+"cd"+"dd")
		s.fail(errDown, "d1")
		_, stop := start(t, store, batchesOf(2), to(s))
		s.waitFor(t, "c1")
		s.waitForCalls(t, 5)
		require.True(t, routeHas(t, store, `position = 2`))
		stop()
		require.True(t, routeHas(t, store, `position = 2`))

		s.heal()
		require.NoError(t, drain(t, store, quick(), to(s)))
		require.Equal(t, []string{"a1", "b1", "c1", "c1", "d1", "d2", "d3"}, slices.Sorted(slices.Values(s.names())))
	})
}

// loseCommits takes the log back to a position, as a failover to a lagging replica does.
func loseCommits(t *testing.T, store *outbox.Store, position int) {
	exec(t, store, `DELETE FROM postrider.messages WHERE position > $1`, position)
	if store.Dialect() == outbox.Postgres {
		exec(t, store, `SELECT setval('postrider.positions', $1)`, position)
	}
}

func TestNextBatchIsReadWhileOneIsPublished(t *testing.T) {
	t.Parallel()
	store, s := postgres(t), newSink(t)
	write(t, store, "a")
	frozen, thaw := s.freeze("a1")
	start(t, store, batchesOf(1), to(s))
	<-frozen
	// Only a read of the log can come to wait for this lock.
	tx := begin(t, store)
	_, err := tx.Exec(`LOCK postrider.messages`)
	require.NoError(t, err)
	testdb.WaitFor(t, "a read", func() bool {
		return len(column[int](t, store, `SELECT pid FROM pg_stat_activity
			WHERE datname = current_database() AND wait_event_type = 'Lock' AND query LIKE '%.begin_read(%'`)) > 0
	})
	require.NoError(t, tx.Rollback())
	thaw()
	s.waitFor(t, "a1")
}

func TestLostCommitsAboveTheSavedCursorAreReportedAndPassed(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		s := newSink(t)
		write(t, store, "a")
		require.NoError(t, drain(t, store, quick(), to(s)))
		write(t, store, "bc")
		frozen, _ := s.freeze("b1")
		config := quick()
		config.PublishTimeout = time.Hour
		start(t, store, config, to(s))
		<-frozen

		loseCommits(t, store, 1)
		write(t, store, "xyz")
		s.waitFor(t, "x1", "y1", "z1")
		require.Zero(t, s.count("b1"))
		require.True(t, routeHas(t, store, `rewound_at IS NOT NULL`))
	})
}

func TestLostCommitsAreReportedWhenAnotherProcessTakesOver(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "abc")
		start(t, store, quick(), to(newSink(t)))
		waitForRoute(t, store, `position = 3`)

		// One transaction, as a failover is one step.
		require.NoError(t, sqldb.Of(store).Update(t.Context(), func(tx *sqldb.Tx) error {
			_, taken := tx.Exec(`UPDATE postrider.routes SET epoch = epoch + 1, leader = 'another', lease_until = {now} + 3600000000`)
			_, lost := tx.Exec(`DELETE FROM postrider.messages WHERE position > 1`)
			return errors.Join(taken, lost)
		}))
		waitForRoute(t, store, `rewound_at IS NOT NULL AND leader = 'another'`)
	})
}

func TestLostCommitsUnderTheSavedCursorStopTheRoute(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		s := newSink(t)
		write(t, store, "abc")
		r := newRelay(t, store, quick(), to(s))
		ended := outcome(t, r.Run)
		waitForRoute(t, store, `position = 3`)

		loseCommits(t, store, 1)
		write(t, store, "xyz")
		require.ErrorIs(t, ended(), outbox.ErrLogRewound)
		require.ErrorIs(t, r.Ready(), outbox.ErrLogRewound)
		require.True(t, routeHas(t, store, `position = 3 AND leader = '' AND error LIKE '%rewind the route%'`))
		require.ErrorIs(t, drain(t, store, quick(), to(s)), outbox.ErrLogRewound)
		require.Len(t, s.names(), 3)

		require.NoError(t, relay.Rewind(t.Context(), store, route, 1))
		require.NoError(t, r.Drain(t.Context()))
		require.Equal(t, []string{"a1", "b1", "c1", "x1", "y1", "z1"}, s.names())
		require.True(t, routeHas(t, store, `rewound_at IS NULL AND error = ''`))
	})
}

func TestRouteCrossesPrunedHistoryOnlyIfTold(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "abc")
		exec(t, store, `DELETE FROM postrider.messages WHERE position <= 2`)
		exec(t, store, `UPDATE postrider.pruned SET position = 2`)
		s := newSink(t)
		require.ErrorIs(t, drain(t, store, quick(), to(s)), outbox.ErrPruned)
		require.True(t, routeHas(t, store, `error LIKE '%pruned%'`))
		require.Empty(t, s.names())

		require.NoError(t, drain(t, store, quick(), relay.Route{Name: route, Sink: s, CrossPruned: true}))
		require.Equal(t, []string{"c1"}, s.names())

		require.NoError(t, relay.Rewind(t.Context(), store, route, 1))
		require.ErrorIs(t, drain(t, store, quick(), to(s)), outbox.ErrPruned)
		require.NoError(t, relay.Rewind(t.Context(), store, route, 2))
		require.NoError(t, drain(t, store, quick(), to(s)))
		require.Equal(t, []string{"c1", "c1"}, s.names())
	})
}

func TestBatchesAreBoundedInBytes(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		const size = 64 << 10
		config := quick()
		config.BatchBytes = 6 * size
		large := outbox.Raw{Type: "blob", Payload: bytes.Repeat([]byte("x"), size)}
		testdb.Append(t, store, stream("a"), slices.Repeat([]outbox.Event{large}, 20)...)
		fromLog, fromHeld := newSink(t), newSink(t)
		fromLog.ordered, fromHeld.ordered = true, true
		fromHeld.fail(errTooBig)
		routes := []relay.Route{to(fromLog), {Name: "held", Sink: fromHeld}}
		require.ErrorIs(t, drain(t, store, config, routes...), relay.ErrHeld)
		fromHeld.heal()
		requestRetry(t, store, 0)
		require.NoError(t, drain(t, store, config, routes...))
		for _, s := range []*sink{fromLog, fromHeld} {
			require.Equal(t, 20, s.distinct())
			for _, batch := range s.batches {
				require.LessOrEqual(t, len(batch)*size, config.BatchBytes)
			}
		}
	})
}

func TestDefaultBatchesGrowOnlyForAQuickSink(t *testing.T) {
	store := postgres(t)
	exec(t, store, `INSERT INTO postrider.messages SELECT p, 0, 0, 0, 0, p, '', '', '', 't', '', '', '', '', '' FROM generate_series(1, 9000) p`)
	largest := func(name string, config relay.Config, pause time.Duration) (most int) {
		sink := outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
			most = max(most, len(batch))
			<-time.After(pause)
			return nil
		})
		require.NoError(t, drain(t, store, config, relay.Route{Name: name, Sink: sink}))
		return most
	}
	require.Equal(t, 2000, largest("slow", relay.Config{}, 500*time.Millisecond))
	require.Equal(t, 2000, largest("set", relay.Config{BatchSize: 2000}, 0))
	tries := 0
	testdb.WaitFor(t, "a larger batch", func() bool { // a busy machine makes any sink slow
		tries++
		return largest(fmt.Sprint("quick", tries), relay.Config{}, 0) == 5000
	})
}

func TestLateCommitOfManyBatchesIsBoundedInRows(t *testing.T) {
	t.Parallel()
	store, s := postgres(t), newSink(t)
	s.ordered = true
	late := begin(t, store)
	_, err := store.Append(t.Context(), late, stream("a"), outbox.NewStream, slices.Repeat([]outbox.Event{event}, 1050)...)
	require.NoError(t, err)
	write(t, store, "b")
	start(t, store, batchesOf(100), to(s))
	s.waitFor(t, "b1")
	require.NoError(t, late.Commit())
	write(t, store, "a")
	s.waitFor(t, "a1051")
	require.Len(t, s.names(), 1052)
	for _, batch := range locked(s, func() [][]outbox.Message { return s.batches }) {
		require.LessOrEqual(t, len(batch), 100)
	}
}

// Each tenth position is rolled back, and beside an open write transaction none of
// those holes can be ruled out. A reader that looked into all of them on every
// read would make 50 probes for each, and more as the log grows.
func TestWorkStaysFlatBesideOpenTransactions(t *testing.T) {
	t.Parallel()
	const messages, holes = 100_000, 10_000 // in each phase
	server := testdb.OwnServer(t, "fsync=off", "autovacuum=off")
	store := testdb.Open(t, server.URL("postgres"))

	const probesStat, rowsStat = `idx_scan`, `idx_tup_fetch + seq_tup_read`
	stat := func(name string) int {
		return column[int](t, store, `SELECT `+name+` FROM pg_stat_user_tables WHERE relname = 'messages'`)[0]
	}
	// measure runs fn on connections of its own, which report their work as they close.
	// Before PostgreSQL 15 a report shows only later, so it waits for one count to grow as it must.
	measure := func(awaited string, growth int, fn func(*outbox.Store)) (probes, rows int) {
		probes, rows, goal := stat(probesStat), stat(rowsStat), stat(awaited)+growth
		own := testdb.Open(t, server.URL("postgres")+"&application_name=measured")
		fn(own)
		require.NoError(t, own.Close())
		testdb.WaitFor(t, "the connections to close and report", func() bool {
			return len(column[int](t, store, `SELECT pid FROM pg_stat_activity WHERE application_name = 'measured'`)) == 0 && stat(awaited) >= goal
		})
		return stat(probesStat) - probes, stat(rowsStat) - rows
	}

	for phase, opening := range []string{`CREATE TABLE elsewhere ()`, `SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1`} {
		open := begin(t, store)
		_, err := open.Exec(opening)
		require.NoError(t, err)
		measure(`n_tup_ins`, messages, func(own *outbox.Store) {
			_, err := own.DB().Exec(fmt.Sprintf(`DO $$ BEGIN FOR i IN 1..%d LOOP
				BEGIN
					PERFORM postrider.append('', 'ticket', i::text, NULL, 'noted', '');
					RAISE EXCEPTION 'roll back';
				EXCEPTION WHEN raise_exception THEN END;
				PERFORM postrider.append_unchecked('', 'ticket', i::text, NULL, concat_ws('-', %d, i), 'noted', '', '', '', '', 0, 0::smallint, '',
					ARRAY(SELECT (concat_ws('-', %[2]d, i, n), 'noted', '', '', '', '', 0, 0, '')::postrider.event FROM generate_series(1, 8) n));
				IF i %% 50 = 0 THEN COMMIT; END IF;
			END LOOP; END $$`, holes, phase))
			require.NoError(t, err)
		})

		sent := 0
		counter := outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
			sent += len(batch)
			return nil
		})
		probes, rows := measure(rowsStat, messages-holes, func(own *outbox.Store) { require.NoError(t, drain(t, own, batchesOf(900), to(counter))) })
		t.Logf("beside %q: %d index probes and %d rows read", opening, probes, rows)
		require.Equal(t, messages-holes, sent)
		require.Less(t, probes, 15*holes)
		require.Less(t, rows, sent*3/2)
		require.NoError(t, open.Rollback())
	}
	require.NoError(t, drain(t, store, quick(), to(newSink(t))))
	require.True(t, routeHas(t, store, `settled = 200000`))
}
