package watermill_test

import (
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"testing"

	watermillsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/watermill"
)

func newMessage(uuid, payload string, metadata ...string) *message.Message {
	m := message.NewMessage(uuid, []byte(payload))
	for i := 0; i < len(metadata); i += 2 {
		m.Metadata.Set(metadata[i], metadata[i+1])
	}
	return m
}

func logPublisher(t *testing.T, store *outbox.Store, db watermillsql.ContextExecutor) message.Publisher {
	t.Helper()
	schema, err := watermill.NewLogSchema(store, watermill.LogConfig{Key: watermill.KeyFromMetadata("key")})
	require.NoError(t, err)
	publisher, err := watermillsql.NewPublisher(db, watermillsql.PublisherConfig{SchemaAdapter: schema}, nil)
	require.NoError(t, err)
	return publisher
}

func begin(t *testing.T, db *sql.DB, isolation sql.IsolationLevel) *sql.Tx {
	t.Helper()
	tx, err := db.BeginTx(t.Context(), &sql.TxOptions{Isolation: isolation})
	require.NoError(t, err)
	t.Cleanup(func() { _ = tx.Rollback() })
	return tx
}

// requireUnchanged checks what a Watermill subscriber would get for m.
func requireUnchanged(t *testing.T, sent *message.Message, m outbox.Message) {
	t.Helper()
	got := watermill.Encode(m)
	require.Equal(t, sent.UUID, got.UUID)
	require.Equal(t, string(sent.Payload), string(got.Payload))
	require.Subset(t, got.Metadata, sent.Metadata)
	require.Equal(t, m, watermill.Decode(m.Topic, got), "and our own consumers get the same message")
}

func TestLogSchemaKeepsWhatWasPublished(t *testing.T) {
	for _, driver := range []string{"postgres", "pgx"} {
		for _, enveloped := range []bool{false, true} {
			t.Run(fmt.Sprint(driver, " enveloped=", enveloped), func(t *testing.T) {
				url := testdb.PostgresURL(t)
				store := testdb.Open(t, url)
				db, err := sql.Open(driver, url)
				require.NoError(t, err)
				defer db.Close()
				publish := func(tx *sql.Tx, messages ...*message.Message) {
					publisher := logPublisher(t, store, tx)
					if enveloped {
						publisher = forwarder.NewPublisher(publisher, forwarder.PublisherConfig{})
					}
					require.NoError(t, publisher.Publish("orders", messages...))
				}
				sent := []*message.Message{
					newMessage("u1", `{ "a" : 1 }`, "key", "k/1", "name", "OrderPlaced", "odd", "'\"\\ {,} NULL\r\né", "empty", ""),
					newMessage("u2", "\x00\xff", "key", "k/1"),
					newMessage("NULL", "<a/>", "key", "0", "Content-Type", "text/xml"),
					message.NewMessage("u4", nil),
				}
				tx := begin(t, db, sql.LevelDefault)
				publish(tx, newMessage("rolled back", "{}", "key", "k/1"))
				require.NoError(t, tx.Rollback())
				tx = begin(t, db, sql.LevelDefault)
				publish(tx)
				publish(tx, sent...)
				require.NoError(t, tx.Commit())

				var summary []string
				for i, m := range testdb.ReadAll(t, store) {
					requireUnchanged(t, sent[i], m)
					summary = append(summary, fmt.Sprintln(m.ID, m.Topic, m.Type, m.Stream, m.Version, m.PartitionKey(), m.ContentType))
				}
				assert.Equal(t, []string{
					"u1 orders OrderPlaced /orders/k%2F1 1 k/1 application/json\n",
					"u2 orders orders /orders/k%2F1 2 k/1 application/octet-stream\n",
					"NULL orders orders /orders/key:0 1 0 text/xml\n",
					"u4 orders orders // 0  application/octet-stream\n",
				}, summary)
			})
		}
	}
}

func TestLogSchemaTakesRepeatedAndEmptyUUIDs(t *testing.T) {
	store := testdb.Open(t, testdb.PostgresURL(t))
	same, empty, long := newMessage("same", "1", "key", "k"), newMessage("", "2"), newMessage(strings.Repeat("u", 300), "3")

	// This snapshot is older than the first use of the UUID.
	old := begin(t, store.DB(), sql.LevelRepeatableRead)
	_, err := old.ExecContext(t.Context(), "SELECT 1")
	require.NoError(t, err)
	require.NoError(t, logPublisher(t, store, store.DB()).Publish("orders", same, same, empty, empty, long))
	require.NoError(t, logPublisher(t, store, old).Publish("audit", same))
	require.NoError(t, old.Commit())

	sent, stored := []*message.Message{same, same, empty, empty, long, same}, testdb.ReadAll(t, store)
	require.Len(t, stored, len(sent))
	var versions []int64
	for i, m := range stored {
		requireUnchanged(t, sent[i], m)
		versions = append(versions, m.Version)
	}
	assert.Equal(t, []int64{1, 2, 0, 0, 0, 1}, versions)
}

func TestLogSchemaRefusesWhatItCannotKeep(t *testing.T) {
	store := testdb.Open(t, testdb.PostgresURL(t))
	publisher := logPublisher(t, store, store.DB())
	for want, m := range map[string]*message.Message{
		"payload: 1048577 bytes": newMessage("u", strings.Repeat("x", 1<<20+1)),
		"256 bytes, over":        newMessage("u", "", "key", strings.Repeat("k", 256)),
		"headers: ":              newMessage("u", "", "h", strings.Repeat("x", 20_000)),
		`metadata "h"`:           newMessage("u", "", "h", "\xff"),
		"no NUL":                 newMessage("u\x00", ""),
	} {
		err := publisher.Publish("orders", newMessage("good", "{}"), m)
		assert.ErrorContains(t, err, want)
	}
	assert.ErrorContains(t, publisher.Publish("", newMessage("u", "")), "the topic is empty")
	assert.ErrorContains(t, publisher.Publish("forwarder_topic", newMessage("u", "plain")), "this is not one")
	assert.ErrorContains(t, publisher.Publish("forwarder_topic", newMessage("u", "{}")), "no destination_topic")
	assert.Empty(t, testdb.ReadAll(t, store))

	noKey := errors.New("no key")
	schema, err := watermill.NewLogSchema(store, watermill.LogConfig{Key: func(string, *message.Message) (string, error) { return "", noKey }})
	require.NoError(t, err)
	_, err = schema.InsertQuery("orders", message.Messages{newMessage("u", "")})
	assert.ErrorIs(t, err, noKey)
	_, err = store.DB().ExecContext(t.Context(), schema.SelectQuery("orders", "", nil).Query)
	assert.ErrorContains(t, err, "run a relay")

	_, err = watermill.NewLogSchema(testdb.Open(t, testdb.SQLiteURL(t)), watermill.LogConfig{})
	assert.ErrorContains(t, err, "PostgreSQL")
}

func FuzzForwarderEnvelope(f *testing.F) {
	store, err := outbox.NewPostgres(new(sql.DB), outbox.Config{})
	require.NoError(f, err)
	schema, err := watermill.NewLogSchema(store, watermill.LogConfig{Key: watermill.KeyFromMetadata("key")})
	require.NoError(f, err)
	empty, err := schema.InsertQuery("t", nil)
	require.NoError(f, err)
	f.Add([]byte(`{"destination_topic":"t'","uuid":"u","payload":"AA==","metadata":{"key":"0"}}`))
	f.Add([]byte(`{"destination_topic":"t","metadata":null}`))
	f.Fuzz(func(t *testing.T, envelope []byte) {
		if query, err := schema.InsertQuery("forwarder_topic", message.Messages{message.NewMessage("u", envelope)}); err == nil {
			require.Equal(t, empty.Query, query.Query, "nothing of a message enters the statement's text")
		}
	})
}
