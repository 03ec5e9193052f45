package archive_test

import (
	"context"
	"log/slog"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/outbox/connect"
	"github.com/postrider/postrider/relay"
	"github.com/postrider/postrider/transport/sqltopic"
)

// withTopics returns a store, and a sink to SQL topics in the same database.
func withTopics(t *testing.T) (databaseURL string, store *outbox.Store, sink *sqltopic.Sink) {
	databaseURL = testdb.PostgresURL(t)
	sink, err := sqltopic.NewSink(databaseURL)
	require.NoError(t, err)
	t.Cleanup(func() { _ = sink.Close() })
	return databaseURL, testdb.Open(t, databaseURL), sink
}

func topicText(t *testing.T, store *outbox.Store, topic string) (text string) {
	require.NoError(t, store.DB().QueryRow(`SELECT string_agg(concat(encode(payload, 'escape'), metadata), ' ') FROM "watermill_`+topic+`"`).Scan(&text))
	return text
}

func TestAnErasureBlanksItsOwnRowsInSQLTopics(t *testing.T) {
	databaseURL, store, sink := withTopics(t)
	odd := note(secret)
	odd.Topic, odd.Headers = "postrider.audit", map[string]string{"about": secret + "\x00"}
	testdb.Append(t, store, order("acme", 1), odd)
	testdb.Append(t, store, order("acme", 2), note(secret), baseline(secret))
	appendUnordered(t, store, "globex", note(secret))
	testdb.Append(t, store, order("acme", 3), notes(2100)...) // more than one fetch, once they are pruned
	testdb.Append(t, store, order("acme", 3), baseline("kept"))
	drainTo(t, store, "r", sink)
	require.EqualValues(t, 2102, prune(t, store, archive.Retention{Unordered: true}).Messages)
	appendUnordered(t, store, "globex", note(secret))
	drainTo(t, store, "r", sink)

	neighbour, err := connect.Open(databaseURL, outbox.Config{Schema: "neighbour"})
	require.NoError(t, err)
	defer neighbour.Close()
	require.NoError(t, neighbour.Migrate(t.Context()))
	testdb.Append(t, neighbour, order("acme", 1), note("the neighbour's"))
	drainTo(t, neighbour, "r", sink)

	erase(t, store, order("acme", 1), order("acme", 2))
	require.Contains(t, topicText(t, store, "noted"), secret)
	_, err = archive.EraseTenant(t.Context(), store, "globex", archive.EraseConfig{})
	require.NoError(t, err)
	for _, topic := range []string{"order", "noted", "postrider.audit"} {
		require.NotContains(t, topicText(t, store, topic), secret, topic)
	}
	for _, kept := range []string{"kept", "the neighbour's", `"2100"`} {
		require.Contains(t, topicText(t, store, "order"), kept)
	}

	// A group that has yet to read a row gets what the log now has.
	source, err := sqltopic.NewSource(databaseURL, sqltopic.SourceConfig{Group: "g", Topics: []string{"postrider.audit"}})
	require.NoError(t, err)
	arrived := make(chan outbox.Message, 1)
	testdb.Background(t, func(ctx context.Context) error {
		return source.Deliver(ctx, outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
			arrived <- batch[0]
			return nil
		}))
	})
	logged, err := fetch(t.Context(), store, whole(order("acme", 1)))
	require.NoError(t, err)
	require.Equal(t, logged[0], <-arrived)
}

func TestAnErasureWaitsForWhatARouteHadAlreadyRead(t *testing.T) {
	_, store, sink := withTopics(t)
	testdb.Append(t, store, order("acme", 2), note("kept"))
	drainTo(t, store, "r", sink)
	testdb.Append(t, store, order("acme", 1), note(secret))
	read, resume := make(chan struct{}, 10), make(chan struct{})
	r, err := relay.New(store, relay.Config{Logger: slog.New(slog.DiscardHandler)}, relay.Route{Name: "r",
		Sink: outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
			read <- struct{}{}
			<-resume
			return sink.Publish(ctx, batch)
		})})
	require.NoError(t, err)
	testdb.Background(t, r.Run)
	<-read

	isBehind := func() bool {
		return strings.Contains(erase(t, store, order("acme", 1)).Unreachable[0], "route r, which is behind")
	}
	assert.True(t, isBehind())
	close(resume)
	testdb.WaitFor(t, "an erasure that the route has caught up with", func() bool { return !isBehind() })
	require.Contains(t, topicText(t, store, "order"), outbox.TombstoneType)
	require.NotContains(t, topicText(t, store, "order"), secret)
}

func TestAnImportedErasureReachesSQLTopicsToo(t *testing.T) {
	_, replica, sink := withTopics(t)
	store := testdb.Open(t, testdb.SQLiteURL(t))
	testdb.Append(t, store, order("acme", 1), note(secret))
	_, err := archive.Import(t.Context(), replica, strings.NewReader(exportAll(t, store)), archive.ImportConfig{Relay: true})
	require.NoError(t, err)
	drainTo(t, replica, "r", sink)
	erase(t, store, order("acme", 1))
	importText(t, replica, exportAll(t, store))
	require.NotContains(t, topicText(t, replica, "order"), secret)
}

func TestAnErasureTakesWatermillsOwnTablesAndListsThoseItMayNotChange(t *testing.T) {
	server := testdb.OwnServer(t, "fsync=off")
	store := testdb.Open(t, server.URL("postgres"))
	sink, err := sqltopic.NewSink(server.URL("postgres"))
	require.NoError(t, err)
	defer sink.Close()
	exec(t, store, `CREATE TABLE watermill_order ("offset" serial, uuid varchar(36) NOT NULL, payload json, metadata json, transaction_id xid8);
		CREATE USER eraser PASSWORD 'eraser'; GRANT ALL ON SCHEMA postrider TO eraser;
		GRANT ALL ON ALL TABLES IN SCHEMA postrider TO eraser; GRANT ALL ON ALL SEQUENCES IN SCHEMA postrider TO eraser`)
	testdb.Append(t, store, order("acme", 1), note(secret))
	drainTo(t, store, "r", sink)
	limited, err := url.Parse(server.URL("postgres"))
	require.NoError(t, err)
	limited.User = url.UserPassword("eraser", "eraser")
	const rows = `SELECT concat(payload, metadata) FROM watermill_order`

	require.Contains(t, strings.Join(erase(t, testdb.Open(t, limited.String()), order("acme", 1)).Unreachable, "\n"), "table watermill_order")
	require.Contains(t, column[string](t, store, rows)[0], secret)
	require.NotContains(t, strings.Join(erase(t, store, order("acme", 1)).Unreachable, "\n"), "watermill_order")
	require.NotContains(t, column[string](t, store, rows)[0], secret)
}
