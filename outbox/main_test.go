package outbox_test

import (
	"database/sql"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

func TestMain(m *testing.M) { testdb.Main(m) }

func order(id int) outbox.Stream {
	return outbox.Stream{Tenant: "acme", Type: "order", ID: strconv.Itoa(id)}
}

// named is an event that a test knows by its type.
func named(name string) outbox.Raw { return outbox.Raw{Type: name} }

func many(n int, event outbox.Raw) (events []outbox.Event) {
	for range n {
		events = append(events, event)
	}
	return events
}

func names(messages []outbox.Message) []string {
	found := []string{}
	for _, m := range messages {
		found = append(found, m.Type)
	}
	return found
}

func postgres(t testing.TB) *outbox.Store { return testdb.Open(t, testdb.PostgresURL(t)) }

func begin(t testing.TB, store *outbox.Store, statements ...string) *sql.Tx {
	t.Helper()
	tx, err := store.DB().BeginTx(t.Context(), nil)
	require.NoError(t, err)
	t.Cleanup(func() { _ = tx.Rollback() })
	run(t, tx, statements...)
	return tx
}

type execer interface {
	Exec(query string, args ...any) (sql.Result, error)
}

func run(t testing.TB, on execer, statements ...string) {
	t.Helper()
	for _, statement := range statements {
		_, err := on.Exec(statement)
		require.NoError(t, err, statement)
	}
}

func add(t testing.TB, store *outbox.Store, tx *sql.Tx, stream outbox.Stream, events ...outbox.Event) *sql.Tx {
	t.Helper()
	_, err := store.Append(t.Context(), tx, stream, outbox.AnyVersion, events...)
	require.NoError(t, err)
	return tx
}

// pending appends in a transaction that it leaves open.
func pending(t testing.TB, store *outbox.Store, stream outbox.Stream, events ...outbox.Event) *sql.Tx {
	t.Helper()
	return add(t, store, begin(t, store), stream, events...)
}

func value[T any](t testing.TB, store *outbox.Store, query string, args ...any) (v T) {
	t.Helper()
	require.NoError(t, store.DB().QueryRow(sqldb.Of(store).Rewrite(query), args...).Scan(&v))
	return v
}

func newReader(t testing.TB, store *outbox.Store, from outbox.Cursor, config outbox.ReaderConfig) *outbox.Reader {
	reader := store.NewReader(from, config)
	t.Cleanup(reader.Close)
	return reader
}

func next(t testing.TB, reader *outbox.Reader) outbox.Batch {
	t.Helper()
	batch, err := reader.Next(t.Context())
	require.NoError(t, err)
	return batch
}

func holesOf(cursor outbox.Cursor) (found [][2]int64) {
	for low, high := range cursor.Holes() {
		found = append(found, [2]int64{low, high})
	}
	return found
}

// saved returns the cursor as a restart would find it.
func saved(t testing.TB, cursor outbox.Cursor) (loaded outbox.Cursor) {
	data, err := cursor.MarshalBinary()
	require.NoError(t, err)
	require.NoError(t, loaded.UnmarshalBinary(data))
	return loaded
}

func waitForLockWaiter(t testing.TB, store *outbox.Store) {
	testdb.WaitFor(t, "a session to wait for a lock", func() bool {
		return value[int](t, store, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`) > 0
	})
}
