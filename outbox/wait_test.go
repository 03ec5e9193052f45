package outbox_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/lib/pq"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/pgxtx"
)

func wantsNotice(t *testing.T, store *outbox.Store) bool {
	return value[bool](t, store, `SELECT last_value > {now} FROM postrider.wake_until`)
}

// fallAsleep takes a reader through its short sleeps at once, so that its next
// lasts the whole poll interval.
func fallAsleep(t *testing.T, reader *outbox.Reader) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for range 20 {
		require.Empty(t, next(t, reader).Messages)
		require.ErrorIs(t, reader.Wait(ended), context.Canceled)
	}
}

func listeners(t *testing.T, store *outbox.Store) int {
	return value[int](t, store, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'LISTEN%' AND state = 'idle'`)
}

func TestAnAppendWakesASleepingReaderAndABusyOneEndsTheNotifications(t *testing.T) {
	t.Run("pq with no sslmode", func(t *testing.T) {
		url, _, _ := strings.Cut(testdb.OwnServer(t).URL("postgres"), "?")
		testWakeUp(t, testdb.Open(t, url))
	})
	t.Run("pgx with a pool of one", func(t *testing.T) {
		pool, err := pgxpool.New(t.Context(), testdb.PostgresURL(t)+"&pool_max_conns=1")
		require.NoError(t, err)
		defer pool.Close()
		store, err := pgxtx.NewStore(pool, outbox.Config{})
		require.NoError(t, err)
		defer store.Close()
		require.NoError(t, store.Migrate(t.Context()))
		testWakeUp(t, store)
	})
}

func testWakeUp(t *testing.T, store *outbox.Store) {
	reader := newReader(t, store, outbox.Cursor{}, outbox.ReaderConfig{PollInterval: time.Hour, BatchSize: 1})
	fallAsleep(t, reader)
	testdb.WaitFor(t, "LISTEN", func() bool { return listeners(t, store) == 1 })
	woke := make(chan error, 1)
	go func() { woke <- reader.Wait(t.Context()) }()
	testdb.WaitFor(t, "the reader to ask", func() bool { return wantsNotice(t, store) })
	require.Empty(t, woke)
	testdb.Append(t, store, order(1), many(10, named("t"))...)
	testdb.WaitFor(t, "the reader to wake", func() bool { return len(woke) > 0 })
	require.NoError(t, <-woke)

	for next(t, reader).Full {
		require.NoError(t, reader.Wait(t.Context()))
	}
	require.False(t, wantsNotice(t, store))
	reader.Close()
	testdb.WaitFor(t, "the listener to close", func() bool { return listeners(t, store) == 0 })
}

func TestABurstEndsTheNotificationsAtItsSecondRead(t *testing.T) {
	store := testdb.Open(t, testdb.PostgresURL(t))
	reader := newReader(t, store, outbox.Cursor{}, outbox.ReaderConfig{PollInterval: time.Hour})
	fallAsleep(t, reader)
	woke := make(chan error, 1)
	go func() { woke <- reader.Wait(t.Context()) }()
	testdb.WaitFor(t, "the reader to ask", func() bool { return wantsNotice(t, store) })
	testdb.WaitFor(t, "LISTEN", func() bool { return listeners(t, store) == 1 })
	for _, stillWanted := range []bool{true, false} {
		testdb.Append(t, store, order(1), many(10, named("t"))...)
		if stillWanted {
			require.NoError(t, <-woke)
		}
		require.Len(t, next(t, reader).Messages, 10)
		require.NoError(t, reader.Wait(t.Context()))
		require.Equal(t, stillWanted, wantsNotice(t, store))
	}
}

func TestAnAppendNotifiesOnlyBeforeTheDeadline(t *testing.T) {
	url := testdb.PostgresURL(t)
	store := testdb.Open(t, url)
	listener := pq.NewListener(url, time.Second, time.Second, nil)
	defer listener.Close()
	require.NoError(t, listener.Listen("postrider_appended"))
	notifies := func(statements ...string) bool {
		require.NoError(t, add(t, store, begin(t, store, statements...), order(1), named("t")).Commit())
		run(t, store.DB(), `NOTIFY postrider_appended, 'end'`)
		notified := (<-listener.Notify).Extra != "end"
		if notified {
			<-listener.Notify
		}
		return notified
	}
	require.False(t, notifies())
	require.True(t, notifies(`SELECT setval('postrider.wake_until', 9e18::bigint)`))
	require.False(t, notifies(`SET LOCAL outbox.notify = off`))
	require.False(t, notifies(`SELECT setval('postrider.wake_until', 1000000)`))
}

func TestAReaderPollsWhereNoNotificationComes(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		reader := newReader(t, store, outbox.Cursor{}, outbox.ReaderConfig{PollInterval: 50 * time.Millisecond})
		fallAsleep(t, reader)
		tx := begin(t, store)
		if store.Dialect() == outbox.Postgres {
			run(t, tx, `SET LOCAL outbox.notify = off`)
		}
		require.NoError(t, add(t, store, tx, order(1), named("quiet")).Commit())
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		require.NoError(t, reader.Wait(ctx))
		require.Equal(t, []string{"quiet"}, names(next(t, reader).Messages))
	})
}
