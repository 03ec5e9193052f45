package contracttest

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
)

// PostgresVariable can hold a server's URL. Every store that would be on SQLite
// is then on that server.
const PostgresVariable = "POSTRIDER_CONTRACT_POSTGRES"

// NewStore returns a migrated store in a database of its own, which is removed
// when the test ends. Create your tables in its DB. It is a SQLite file unless
// [PostgresVariable] is set.
func NewStore(t testing.TB) *outbox.Store {
	t.Helper()
	return NewStoreOn(t, "")
}

// NewStoreOn is [NewStore] on a PostgreSQL server. The URL's user needs the
// CREATEDB right, and the database that it names is left alone. An empty URL
// means the same as NewStore.
func NewStoreOn(t testing.TB, postgresURL string) *outbox.Store {
	t.Helper()
	store, remove, err := createStore(t.Context(), postgresURL)
	if err != nil {
		t.Fatalf("contracttest: %v", err)
	}
	removeAtEnd(t, remove)
	return store
}

// NewPostgres returns the URL of a new, empty database, which is dropped when the
// test ends. It is for commands that open a pool of their own, as with pgx or
// GORM. serverURL is as for [NewStoreOn]; if it is empty, [PostgresVariable] must be set.
func NewPostgres(t testing.TB, serverURL string) string {
	t.Helper()
	serverURL = strings.TrimSpace(cmp.Or(serverURL, os.Getenv(PostgresVariable)))
	if serverURL == "" {
		t.Fatalf("contracttest: this test needs PostgreSQL; set %s to a server's URL", PostgresVariable)
	}
	databaseURL, drop, err := createPostgres(serverURL)
	if err != nil {
		t.Fatalf("contracttest: create a database: %v", err)
	}
	removeAtEnd(t, drop)
	return databaseURL
}

func removeAtEnd(t testing.TB, remove func() error) {
	t.Cleanup(func() {
		if err := remove(); err != nil {
			t.Errorf("contracttest: %v", err)
		}
	})
}

func createStore(ctx context.Context, postgresURL string) (store *outbox.Store, remove func() error, err error) {
	create := createPostgres
	if postgresURL == "" {
		if postgresURL = os.Getenv(PostgresVariable); postgresURL == "" {
			create = createSQLite
		}
	}
	databaseURL, drop, err := create(strings.TrimSpace(postgresURL))
	if err != nil {
		return nil, nil, fmt.Errorf("create a database: %w", err)
	}
	if store, err = connect.Open(databaseURL, outbox.Config{}); err != nil {
		return nil, nil, errors.Join(err, drop())
	}
	remove = func() error { return errors.Join(store.Close(), drop()) }
	if store.Dialect() == outbox.SQLite {
		// Nothing here need outlast a crash, and the pool's first connection does most of the work.
		_, err = store.DB().ExecContext(ctx, `PRAGMA synchronous = OFF`)
	}
	if err = cmp.Or(err, store.Migrate(ctx)); err != nil {
		return nil, nil, errors.Join(err, remove())
	}
	return store, remove, nil
}

func createSQLite(string) (databaseURL string, drop func() error, err error) {
	dir, err := os.MkdirTemp("", "contracttest")
	return "sqlite:" + filepath.Join(dir, "test.db"), func() error { return os.RemoveAll(dir) }, err
}

// createPostgres makes a database, since a schema would not isolate tables
// whose names are qualified.
func createPostgres(serverURL string) (databaseURL string, drop func() error, err error) {
	parsed, err := url.Parse(serverURL)
	if err != nil || !strings.HasPrefix(parsed.Scheme, "postgres") {
		return "", nil, errors.New(`the server's URL must be a well-formed "postgres://…"`) // err would repeat the password
	}
	run := func(statement string) error {
		server, err := connect.Open(serverURL, outbox.Config{})
		if err != nil {
			return err
		}
		defer server.Close()
		_, err = server.DB().ExecContext(context.Background(), statement)
		return err
	}
	name := "contracttest_" + strings.ToLower(rand.Text())
	query := parsed.Query()
	query.Del("dbname") // it would override the path
	parsed.Path, parsed.RawQuery = "/"+name, query.Encode()
	return parsed.String(), func() error { return run("DROP DATABASE " + name + " WITH (FORCE)") }, run("CREATE DATABASE " + name)
}
