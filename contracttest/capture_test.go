package contracttest_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/contracttest"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

// eachServer runs test with the URL that means SQLite, and with PostgreSQL's.
func eachServer(t *testing.T, test func(t *testing.T, postgresURL string)) {
	t.Run("sqlite", func(t *testing.T) { test(t, "") })
	t.Run("postgres", func(t *testing.T) { test(t, testdb.PostgresURL(t)) })
}

func TestContractCaptureSeesOnlyItsOwnCommits(t *testing.T) {
	eachServer(t, func(t *testing.T, postgresURL string) {
		for i := range 3 {
			t.Run(fmt.Sprint(i), func(t *testing.T) {
				t.Parallel()
				store := contracttest.NewStoreOn(t, postgresURL)
				_, err := store.DB().Exec(`CREATE TABLE orders (id integer)`)
				require.NoError(t, err)
				testdb.Append(t, store, order("7"), raw("earlier", "{}"))

				contracttest.ExpectNone(t, contracttest.Capture(t, store, func() error {
					tx, err := store.DB().Begin()
					require.NoError(t, err)
					_, err = store.Append(t.Context(), tx, order("7"), 1, raw("rolled.back", "{}"))
					return errors.Join(err, tx.Rollback())
				}))

				payload := fmt.Sprintf(`{ "n" : %d }`, i)
				messages := contracttest.Capture(t, store, func() error {
					testdb.Append(t, store, order("7"), raw("a", payload), raw("b", "{}"))
					return nil
				})
				contracttest.Expect(t, messages, "a", "b")
				require.Equal(t, payload, string(messages[0].Payload))
				require.EqualValues(t, 2, messages[0].Version)
			})
		}
	})
}

func TestContractStoreOnPostgresIsRemoved(t *testing.T) {
	serverURL := testdb.PostgresURL(t)
	var name string
	t.Run("test", func(t *testing.T) {
		t.Setenv(contracttest.PostgresVariable, serverURL)
		require.NoError(t, contracttest.NewStore(t).DB().QueryRow(`SELECT current_database()`).Scan(&name))
	})
	var left int
	require.NoError(t, testdb.Open(t, serverURL).DB().QueryRow(`SELECT count(*) FROM pg_database WHERE datname = $1`, name).Scan(&left))
	require.Zero(t, left)
	fails(t, func(t testing.TB) { contracttest.NewStoreOn(t, "sqlite:x.db") }, "postgres://")
	t.Setenv(contracttest.PostgresVariable, "")
	fails(t, func(t testing.TB) { contracttest.NewPostgres(t, "") }, contracttest.PostgresVariable)
}

func TestContractAssertionsNameTheEvent(t *testing.T) {
	messages := capture(t, raw("a", "{}"), raw("c", "{}"))
	fails(t, func(t testing.TB) { contracttest.Expect(t, messages, "a", "b", "c") }, `event 2, "b", was not appended`)
	fails(t, func(t testing.TB) { contracttest.Expect(t, messages, "c", "a") }, `event 1 is "a", not "c"`)
	fails(t, func(t testing.TB) { contracttest.ExpectNone(t, messages) }, `event 1, "a", was not expected`)
	fails(t, func(t testing.TB) {
		contracttest.Capture(t, contracttest.NewStore(t), func() error { return errors.New("refused") })
	}, "the commands failed: refused")
}

func TestContractDeliverKeepsEveryByte(t *testing.T) {
	messages := capture(t, outbox.Raw{Type: "é b", Payload: []byte{0, 255}, ContentType: "a/b", Headers: map[string]string{"x y": " \n"}})
	var got []outbox.Message
	contracttest.Deliver(t, outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error { got = batch; return nil }), messages...)
	require.Equal(t, messages, got)

	refusing := outbox.SinkFunc(func(context.Context, []outbox.Message) []error { return []error{errors.New("full")} })
	fails(t, func(t testing.TB) { contracttest.Deliver(t, refusing, messages...) }, `event "é b"`, "was not accepted: full")
}
