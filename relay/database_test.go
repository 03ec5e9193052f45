package relay_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"net/url"
	"os"
	osexec "os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/lib/pq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
	"github.com/postrider/postrider/relay"
)

func TestDumpTakenUnderLoadRestoresIntoAFreshCluster(t *testing.T) {
	t.Parallel()
	source, target := testdb.OwnServer(t, "fsync=off"), testdb.OwnServer(t, "fsync=off")
	store, s := testdb.Open(t, source.URL("postgres")), newSink(t)
	// The dump has a cursor in the middle of the log, with a hole that is filled
	// and one that never will be.
	filled, neverFilled := writeIn(t, store, begin(t, store), "x"), writeIn(t, store, begin(t, store), "y")
	write(t, store, "aabb")
	require.NoError(t, drain(t, store, quick(), to(s)))
	require.NoError(t, filled.Commit())
	stopWriters := testdb.Background(t, func(ctx context.Context) error {
		return writeAtRandom(ctx, store, 1, 1<<30, func(string) {})
	})
	testdb.WaitFor(t, "some load", func() bool { return column[int](t, store, `SELECT count(*) FROM postrider.messages`)[0] > 300 })
	dump := filepath.Join(target.Dir, "dump")
	_, err := source.Run("pg_dump", "--format=custom", "--file", dump, source.URL("postgres"))
	require.NoError(t, err)
	stopWriters()
	require.NoError(t, neverFilled.Rollback())

	_, err = target.Run("pg_restore", "--exit-on-error", "--dbname", target.URL("postgres"), dump)
	require.NoError(t, err)
	restored := testdb.Open(t, target.URL("postgres"))
	write(t, restored, "axy")
	start(t, restored, quick(), to(s))
	waitForRoute(t, restored, `settled = (SELECT max(position) FROM postrider.messages)`)
	s.waitFor(t, "a3", "x2", "y1")
	require.Len(t, s.names(), len(testdb.ReadAll(t, restored)))
	require.Equal(t, len(s.names()), s.distinct())
}

func TestSilentNetworkIsNoticedAndOutlasted(t *testing.T) {
	t.Parallel()
	direct := testdb.PostgresURL(t)
	store, proxy, s := testdb.Open(t, direct), testbroker.NewProxy(t, direct), newSink(t)
	config := quick()
	config.Lease, config.DatabaseTimeout = time.Second, time.Second
	r, stop := start(t, testdb.Open(t, proxy.URL+"&connect_timeout=1"), config, to(s))
	write(t, store, "a")
	s.waitFor(t, "a1")

	proxy.BlackHole()
	waitUntilReady(t, r, false)
	write(t, store, "a")
	proxy.Heal() // for new connections only
	s.waitFor(t, "a2")
	waitUntilReady(t, r, true)

	proxy.BlackHole()
	dropped := proxy.Dropped()
	testdb.WaitFor(t, "a statement to hang", func() bool { return proxy.Dropped() > dropped })
	stop() // the sockets stay open and silent until it has returned
	require.Empty(t, heldNow(t, store))
}

func TestDatabaseCrashIsOutlasted(t *testing.T) {
	t.Parallel()
	server := testdb.OwnServer(t, "fsync=off")
	store, s := testdb.Open(t, server.URL("postgres")), newSink(t)
	r, _ := start(t, store, quick(), to(s))
	write(t, store, "a")
	s.waitFor(t, "a1")
	server.Crash()
	waitUntilReady(t, r, false)
	require.NoError(t, server.Start())
	write(t, testdb.Open(t, server.URL("postgres")), "a")
	s.waitFor(t, "a2")
	waitUntilReady(t, r, true)
}

// A floatingAddress sends new connections to one server, and leaves old ones be.
type floatingAddress struct{ url atomic.Value }

func (*floatingAddress) Driver() driver.Driver { return &pq.Driver{} }

func (a *floatingAddress) Connect(context.Context) (driver.Conn, error) {
	return pq.Open(a.url.Load().(string))
}

func TestConnectionsToADemotedPrimaryAreReplaced(t *testing.T) {
	t.Parallel()
	old := testdb.OwnServer(t, "fsync=off")
	write(t, testdb.Open(t, old.URL("postgres")), "a")
	address, s := &floatingAddress{}, newSink(t)
	address.url.Store(old.URL("postgres"))
	store, err := outbox.NewPostgres(sql.OpenDB(address), outbox.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { _ = store.Close() })
	store.DB().SetMaxIdleConns(20)
	r, _ := start(t, store, quick(), to(s))
	waitForRoute(t, store, `position = 1`)

	successor, err := testdb.NewServer("fsync=off")
	require.NoError(t, err)
	t.Cleanup(successor.Close)
	_, err = successor.Run("pg_basebackup", "--no-sync", "--checkpoint=fast", "--pgdata", successor.Data, "--dbname", old.URL("postgres"))
	require.NoError(t, err)
	require.NoError(t, successor.Start())
	old.Stop()
	require.NoError(t, os.WriteFile(filepath.Join(old.Data, "standby.signal"), nil, 0o644))
	require.NoError(t, old.Start())

	// Fill the pool with connections that can only read.
	var readers []*sql.Tx
	testdb.WaitFor(t, "read-only connections", func() bool {
		if tx, err := store.DB().BeginTx(t.Context(), &sql.TxOptions{ReadOnly: true}); err == nil {
			readers = append(readers, tx)
		}
		return len(readers) == 8
	})
	waitUntilReady(t, r, false)
	for _, tx := range readers {
		require.NoError(t, tx.Rollback())
	}
	address.url.Store(successor.URL("postgres"))

	primary := testdb.Open(t, successor.URL("postgres"))
	write(t, primary, "a")
	waitForRoute(t, primary, `position = 2`)
	require.Equal(t, []string{"a1", "a2"}, s.names())
	require.Empty(t, heldNow(t, primary))
	waitUntilReady(t, r, true)
}

// pooled starts PgBouncer in transaction mode in front of a database, and returns its URL.
func pooled(t *testing.T, server *testdb.Server) string {
	path, err := osexec.LookPath("pgbouncer")
	if err != nil {
		if path, err = osexec.LookPath("/usr/sbin/pgbouncer"); err != nil {
			testdb.Missing(t, "pgbouncer is not installed")
		}
	}
	port, err := testdb.FreePort()
	require.NoError(t, err)
	settings := filepath.Join(server.Dir, "pgbouncer.ini")
	require.NoError(t, os.WriteFile(settings, fmt.Appendf(nil, `[databases]
postgres = host=127.0.0.1 port=%d user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 6
server_round_robin = 1
`, server.Port, port), 0o644))
	bouncer := testdb.ServerCommand(server.Dir, path, settings)
	require.NoError(t, bouncer.Start())
	t.Cleanup(func() {
		_ = bouncer.Process.Kill()
		_ = bouncer.Wait()
	})
	pooledURL := fmt.Sprintf("postgres://postgres@127.0.0.1:%d/postgres?sslmode=disable", port)
	testdb.WaitFor(t, "PgBouncer", func() bool {
		conn, err := pq.Open(pooledURL)
		return err == nil && conn.Close() == nil
	})
	return pooledURL
}

func TestTwoRelaysAndMigrationsThroughPgBouncer(t *testing.T) {
	t.Parallel()
	pooledURL, s := pooled(t, testdb.OwnServer(t, "fsync=off")), newSink(t)
	s.fail(errTooBig, "a1")
	var stores [2]*outbox.Store
	var stops [2]func()
	var migrations sync.WaitGroup
	for i := range stores {
		store, err := connect.Open(pooledURL, outbox.Config{})
		require.NoError(t, err)
		t.Cleanup(func() { _ = store.Close() })
		stores[i] = store
		_, stops[i] = start(t, store, batchesOf(20), to(s))
		migrations.Go(func() { assert.NoError(t, store.Migrate(t.Context())) })
	}
	migrations.Wait()
	store := stores[0]
	write(t, store, "aa")
	waitForHeld(t, store, "a1 rejected", "a2 behind")
	s.heal()
	requestRetry(t, store, 0)

	for i := range stores { // so that each leads at some time
		written := outcome(t, func(ctx context.Context) error { return writeAtRandom(ctx, store, uint64(i), 15, func(string) {}) })
		stops[i]()
		require.NoError(t, stores[i].Migrate(t.Context()))
		require.NoError(t, written())
		all := len(testdb.ReadAll(t, store))
		testdb.WaitFor(t, "every message", func() bool { return s.distinct() == all })
		start(t, stores[i], batchesOf(20), to(s))
	}
	require.Equal(t, s.distinct(), len(s.names()))
}

func TestSleepingRoutesAreWokenByTheSQLFunction(t *testing.T) {
	t.Parallel()
	store, first, second := postgres(t), newSink(t), newSink(t)
	config := quick()
	config.PollInterval = time.Hour
	start(t, store, config, to(first), relay.Route{Name: "second", Sink: second})
	// A reader asks to be woken for four times its sleep, so this is one of 16 s or more.
	var nextPoll string
	testdb.WaitFor(t, "a long sleep", func() bool {
		asked := column[int64](t, store, `SELECT last_value - {now} FROM postrider.wake_until`)[0]
		nextPoll = fmt.Sprint(column[int64](t, store, `SELECT last_value FROM postrider.wake_until`)[0] - 50e6)
		return asked > 30e6
	})
	exec(t, store, `SELECT postrider.append('acme', 'ticket', 'a', NULL, 'noted', '{}')`)
	first.waitFor(t, "a1")
	second.waitFor(t, "a1")
	require.True(t, routeHas(t, store, `{now} < `+nextPoll), "they woke before their next poll")
}

func TestLostListenerDelaysAMessageByAPollAtMost(t *testing.T) {
	t.Parallel()
	direct := testdb.PostgresURL(t)
	proxy := testbroker.NewProxy(t, direct)
	store, err := connect.Open(direct, outbox.Config{ListenURL: proxy.URL})
	require.NoError(t, err)
	t.Cleanup(func() { _ = store.Close() })
	require.NoError(t, store.Migrate(t.Context()))
	s := newSink(t)
	config := quick()
	config.PollInterval = 0 // the default
	start(t, store, config, to(s))
	const listeners = ` FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'LISTEN%'`
	var killed []int
	testdb.WaitFor(t, "a listener to kill", func() bool {
		killed = column[int](t, store, `SELECT CASE WHEN pg_terminate_backend(pid) THEN pid END`+listeners)
		return len(killed) > 0
	})
	write(t, store, "a")
	s.waitFor(t, "a1")

	testdb.WaitFor(t, "a new listener", func() bool { return len(column[int](t, store, `SELECT pid`+listeners+` AND pid <> $1`, killed[0])) > 0 })
	proxy.BlackHole() // now only a poll can find the message
	write(t, store, "a")
	s.waitFor(t, "a2")
}

func TestRetriesFireOnTimeAcrossTimeZones(t *testing.T) {
	const zone = "America/Los_Angeles"
	t.Parallel()
	if os.Getenv("TZ") != zone { // a process reads its zone once
		_ = testdb.PostgresURL(t)
		child := osexec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), "TZ="+zone)
		output, err := child.CombinedOutput()
		require.NoError(t, err, "%s", output)
		return
	}
	_, offset := time.Now().Zone()
	require.Negative(t, offset)
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		databaseURL := newURL()
		if parsed, _ := url.Parse(databaseURL); parsed.Scheme != "sqlite" {
			query := parsed.Query()
			query.Set("timezone", "Asia/Bangkok")
			parsed.RawQuery = query.Encode()
			databaseURL = parsed.String()
		}
		store, s := testdb.Open(t, databaseURL), newSink(t)
		occurred := time.Date(2026, 3, 8, 1, 59, 59, 123456789, time.Local)
		testdb.Append(t, store, stream("a"), outbox.Raw{Type: "noted", OccurredAt: occurred})
		s.fail(errTooBig)
		start(t, store, quick(), to(s))
		waitForHeld(t, store, "a1 rejected")

		s.heal()
		asked := time.Now()
		requestRetry(t, store, time.Second)
		s.waitFor(t, "a1") // hours before a retry that is late by a zone
		require.Greater(t, time.Since(asked), 990*time.Millisecond)
		require.Equal(t, occurred.Truncate(time.Microsecond).UTC(), s.messages()[0].OccurredAt)
	})
}
