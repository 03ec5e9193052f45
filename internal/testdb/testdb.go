// Package testdb gives tests real databases that they start themselves.
package testdb

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
)

const (
	// URLVariable names a server on which tests create their databases, in place
	// of starting one.
	URLVariable = "POSTRIDER_TEST_POSTGRES"
	// RequireVariable makes a missing server a failure and not a skip, if it is set.
	RequireVariable = "POSTRIDER_TEST_REQUIRE_SERVERS"
)

var (
	shared    *Server
	sharedURL = sync.OnceValues(func() (_ string, err error) {
		if given := os.Getenv(URLVariable); given != "" {
			return given, nil
		}
		if shared, err = StartServer("fsync=off"); err != nil {
			return "", err
		}
		return shared.URL("postgres"), nil
	})
)

// Main is the TestMain of every package that uses the shared PostgreSQL. It
// stops the server at the end.
func Main(m *testing.M) {
	code := m.Run()
	if shared != nil {
		shared.Close()
	}
	os.Exit(code)
}

// Missing skips a test whose server is not installed, or fails it where
// RequireVariable is set.
func Missing(t testing.TB, reason string) {
	t.Helper()
	if os.Getenv(RequireVariable) != "" {
		t.Fatalf("%s is set, and %s", RequireVariable, reason)
	}
	t.Skip("no server: " + reason)
}

func requireStarted(t testing.TB, err error) {
	t.Helper()
	if errors.Is(err, ErrNotInstalled) {
		Missing(t, err.Error())
	}
	require.NoError(t, err)
}

// OwnServer starts a cluster for a test that stops it, needs settings of its
// own, or must not see the transactions of other tests.
func OwnServer(t testing.TB, settings ...string) *Server {
	t.Helper()
	server, err := StartServer(settings...)
	requireStarted(t, err)
	t.Cleanup(server.Close)
	return server
}

// PostgresURL returns the URL of a new, empty database on the shared server.
func PostgresURL(t testing.TB) string {
	t.Helper()
	serverURL, err := sharedURL()
	requireStarted(t, err)
	run := func(statement string) {
		db, err := sql.Open("postgres", serverURL)
		require.NoError(t, err)
		defer db.Close()
		_, err = db.ExecContext(context.Background(), statement)
		require.NoError(t, err)
	}
	name := "test_" + strings.ToLower(rand.Text())
	run("CREATE DATABASE " + name)
	if shared == nil {
		t.Cleanup(func() { run("DROP DATABASE " + name + " WITH (FORCE)") })
	}
	parsed, err := url.Parse(serverURL)
	require.NoError(t, err)
	parsed.Path = name
	return parsed.String()
}

// SQLiteURL returns the URL of a new, empty database file.
func SQLiteURL(t testing.TB) string { return "sqlite:" + filepath.Join(t.TempDir(), "test.db") }

// Open opens and migrates a store, and closes it when the test ends.
func Open(t testing.TB, databaseURL string) *outbox.Store {
	t.Helper()
	store, err := connect.Open(databaseURL, outbox.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { _ = store.Close() })
	require.NoError(t, store.Migrate(t.Context()))
	return store
}

// EachURL runs test once for each dialect. newURL makes an empty database of it.
func EachURL(t *testing.T, test func(t *testing.T, newURL func() string)) {
	t.Helper()
	t.Run("sqlite", func(t *testing.T) { test(t, func() string { return SQLiteURL(t) }) })
	t.Run("postgres", func(t *testing.T) { test(t, func() string { return PostgresURL(t) }) })
}

// Each runs test once for each dialect, on a new migrated store.
func Each(t *testing.T, test func(t *testing.T, store *outbox.Store)) {
	t.Helper()
	EachURL(t, func(t *testing.T, newURL func() string) { test(t, Open(t, newURL())) })
}

// Append commits events at a stream's next version, and returns the last version.
func Append(t testing.TB, store *outbox.Store, stream outbox.Stream, events ...outbox.Event) int64 {
	t.Helper()
	tx, err := store.DB().BeginTx(t.Context(), nil)
	require.NoError(t, err)
	defer tx.Rollback()
	version, err := store.Append(t.Context(), tx, stream, outbox.AnyVersion, events...)
	require.NoError(t, err)
	require.NoError(t, tx.Commit())
	return version
}

// ReadAll returns every committed message, in position order.
func ReadAll(t testing.TB, store *outbox.Store) []outbox.Message {
	t.Helper()
	reader := store.NewReader(outbox.Cursor{}, outbox.ReaderConfig{})
	defer reader.Close()
	var messages []outbox.Message
	for {
		batch, err := reader.Next(t.Context())
		require.NoError(t, err)
		if messages = append(messages, batch.Messages...); !batch.Full {
			return messages
		}
	}
}

// WaitFor waits until done reports true. The limit is far above any healthy run.
func WaitFor(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}

// Background runs run until stop is called or the test ends, and fails the test
// if it returns an error.
func Background(t testing.TB, run func(context.Context) error) (stop func()) {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := run(ctx); err != nil {
			t.Errorf("in the background: %v", err)
		}
	}()
	stop = func() {
		cancel()
		<-done
	}
	t.Cleanup(stop)
	return stop
}
