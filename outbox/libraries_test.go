package outbox_test

import (
	"database/sql"
	"errors"
	"reflect"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"
	gormpostgres "gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/outbox/gormtx"
	"github.com/postrider/postrider/outbox/pgxtx"
)

// testLibrary takes a function that commits if work returns nil, and rolls back otherwise.
func testLibrary(t *testing.T, store *outbox.Store, transact func(work func(outbox.Tx) error) error) {
	changedMind := errors.New("changed its mind")
	require.ErrorIs(t, transact(func(tx outbox.Tx) error {
		_, err := store.Append(t.Context(), tx, order(1), outbox.NewStream, named("lost"))
		require.NoError(t, err)
		return changedMind
	}), changedMind)
	require.NoError(t, transact(func(tx outbox.Tx) error {
		_, err := store.Append(t.Context(), tx, order(1), outbox.NewStream, awkward, named("empty"))
		require.NoError(t, err)
		_, err = store.Append(t.Context(), tx, order(1), 1, named("lost"))
		require.ErrorAs(t, err, new(*outbox.ConflictError))
		version, err := store.Append(t.Context(), tx, order(1), outbox.AnyVersion, named("next"))
		require.EqualValues(t, 3, version)
		return errors.Join(err, store.AppendUnordered(t.Context(), tx, "", named("alone")))
	}))
	require.ErrorContains(t, transact(func(tx outbox.Tx) error { return store.AppendUnordered(t.Context(), tx, "", awkward) }), "constraint")
	log := testdb.ReadAll(t, store)
	require.Equal(t, []string{awkward.Type, "empty", "next", "alone"}, names(log))
	requireAwkward(t, log[0])
}

func finish(tx outbox.Tx, work func(outbox.Tx) error) error {
	if err := work(tx); err != nil {
		return errors.Join(err, tx.Rollback())
	}
	return tx.Commit()
}

func TestSqlx(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		db := sqlx.NewDb(store.DB(), string(store.Dialect()))
		testLibrary(t, store, func(work func(outbox.Tx) error) error { return finish(db.MustBegin(), work) })
	})
}

func TestPgx(t *testing.T) {
	for _, mode := range []string{"cache_statement", "describe_exec", "exec", "simple_protocol"} {
		t.Run(mode, func(t *testing.T) {
			url := testdb.PostgresURL(t)
			pool, err := pgxpool.New(t.Context(), url+"&default_query_exec_mode="+mode)
			require.NoError(t, err)
			defer pool.Close()
			testLibrary(t, testdb.Open(t, url), func(work func(outbox.Tx) error) error {
				tx, err := pool.Begin(t.Context())
				require.NoError(t, err)
				return finish(pgxtx.From(tx), work)
			})
		})
	}
}

func TestAStoreOnAPgxPool(t *testing.T) {
	pool, err := pgxpool.New(t.Context(), testdb.PostgresURL(t))
	require.NoError(t, err)
	defer pool.Close()
	store, err := pgxtx.NewStore(pool, outbox.Config{})
	require.NoError(t, err)
	defer store.Close()
	require.NoError(t, store.Migrate(t.Context()))
	testLibrary(t, store, func(work func(outbox.Tx) error) error { return finish(begin(t, store), work) })

	require.Equal(t, [][]string{{awkward.Type, "empty", "next"}}, fetchNames(t, store, outbox.Span{Stream: order(1)}))
	_, err = archive.EraseTenant(t.Context(), store, "acme", archive.EraseConfig{})
	require.NoError(t, err)
	heads, err := store.Heads(t.Context(), outbox.Selection{Tenants: []string{"acme"}}, outbox.Stream{})
	require.NoError(t, err)
	require.Equal(t, heads[0].Version, heads[0].Erased)
}

func TestGORM(t *testing.T) {
	for name, prepared := range map[string]bool{"plain": false, "prepared": true} {
		t.Run(name, func(t *testing.T) {
			url := testdb.PostgresURL(t)
			store := testdb.Open(t, url)
			db, err := gorm.Open(gormpostgres.Open(url), &gorm.Config{PrepareStmt: prepared, Logger: logger.Discard})
			require.NoError(t, err)
			pool, err := db.DB()
			require.NoError(t, err)
			defer pool.Close()
			testLibrary(t, store, func(work func(outbox.Tx) error) error {
				return db.Transaction(func(tx *gorm.DB) error { return work(gormtx.From(tx.WithContext(t.Context()))) })
			})

			refuse := func(db *gorm.DB) error {
				_, err := store.Append(t.Context(), gormtx.From(db), order(2), outbox.NewStream, named("lost"))
				require.ErrorIs(t, err, outbox.ErrNotTransaction)
				return nil
			}
			require.NoError(t, errors.Join(refuse(db), refuse(db.Session(&gorm.Session{PrepareStmt: true})), db.Connection(refuse)))
		})
	}
}

func TestAPoolIsNotATransaction(t *testing.T) {
	for _, pool := range []any{&sql.DB{}, &sql.Conn{}, &sqlx.DB{}, &gorm.DB{}} {
		require.NotImplements(t, (*outbox.Tx)(nil), pool)
	}
	for _, pool := range []any{&pgxpool.Pool{}, &pgx.Conn{}} {
		require.False(t, reflect.TypeOf(pool).Implements(reflect.TypeFor[pgx.Tx]()))
	}
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		require.ErrorIs(t, store.AppendUnordered(t.Context(), nil, "", named("lost")), outbox.ErrNotTransaction)
	})
}
