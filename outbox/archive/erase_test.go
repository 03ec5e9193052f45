package archive_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/aggregate"
	"github.com/postrider/postrider/outbox/archive"
)

const secret = "a-private-matter"

func erase(t testing.TB, store *outbox.Store, streams ...outbox.Stream) archive.Erasure {
	t.Helper()
	done, err := archive.EraseStreams(t.Context(), store, streams, archive.EraseConfig{})
	require.NoError(t, err)
	return done
}

// contents returns every column that can hold a message's content.
func contents(t testing.TB, store *outbox.Store) string {
	var all []string
	for table, columns := range map[string]string{"messages": "payload headers", "snapshots": "payload", "held": "payload envelope error", "routes": "error", "rebuilds": "quoted_comparison error"} {
		for name := range strings.FieldsSeq(columns) {
			all = append(all, column[string](t, store, `SELECT `+name+` FROM postrider.`+table)...)
		}
	}
	return strings.Join(all, "\n")
}

// quoting rejects every message that has the secret, and quotes it.
var quoting = outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
	results := make([]error, len(batch))
	for i, m := range batch {
		if strings.Contains(string(m.Payload), secret) {
			results[i] = outbox.Permanent(fmt.Errorf("cannot take %s", m.Payload))
		}
	}
	return results
})

func TestErasingAStreamLeavesOnlyEnvelopesAndATombstone(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		elsewhere := note(secret)
		elsewhere.Topic = "audit"
		testdb.Append(t, store, order("acme", 1), note(secret), elsewhere)
		testdb.Append(t, store, order("globex", 1), note("another's"))
		takeSnapshot(t, store, order("acme", 1))
		takeSnapshot(t, store, order("globex", 1))
		drainTo(t, store, "r", quoting)
		exec(t, store, `UPDATE postrider.routes SET error = $1`, secret)
		exec(t, store, `INSERT INTO postrider.rebuilds (consumer, id, state, options, revision, types, fill, accepted, started_at, updated_at, error, quoted_comparison)
			VALUES ('c', '', '', '', 0, '', false, false, 0, 0, $1, $1)`, secret)
		require.Contains(t, column[string](t, store, `SELECT error FROM postrider.held ORDER BY version`)[0], secret)
		before := testdb.ReadAll(t, store)

		done := erase(t, store, order("acme", 1), order("acme", 404))
		require.Equal(t, archive.Erasure{Streams: 1, Messages: 2, Unknown: []outbox.Stream{order("acme", 404)}, Unreachable: done.Unreachable}, done)
		require.Contains(t, done.Unreachable[0], "route r")
		require.NotContains(t, contents(t, store), secret)
		require.Equal(t, []string{"globex"}, column[string](t, store, `SELECT tenant FROM postrider.snapshots`))

		after := testdb.ReadAll(t, store)
		for i := range 2 {
			before[i].Payload, before[i].Headers, before[i].Erased = []byte{}, nil, true
		}
		require.Equal(t, before, after[:3])
		require.Len(t, after, 5)
		for i, topic := range []string{"audit", "order"} {
			m := after[3+i]
			require.Equal(t, []any{outbox.TombstoneType, int64(3 + i), topic, true}, []any{m.Type, m.Version, m.Topic, m.Erased})
		}
		require.Equal(t, []int64{1, 2, 3, 4}, versions(drain(t, store, "r")), "the rejected message no longer holds the stream")
		_, err := texts(t, store).Load(t.Context(), "acme", "1")
		require.ErrorIs(t, err, aggregate.ErrErased)

		require.Zero(t, erase(t, store, order("acme", 1)).Messages)
		require.Equal(t, after, testdb.ReadAll(t, store))
	})
}

func TestErasingATenantReachesAllOfItAndNoOther(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		config := orders(t, store, 450) // more than a batch of streams
		_, err := archive.Backfill(t.Context(), store, config)
		require.NoError(t, err)
		testdb.Append(t, store, order("acme", 450), note(secret))
		appendUnordered(t, store, "acme", note(secret))
		appendUnordered(t, store, "acme2", note("kept"))
		testdb.Append(t, store, order("acme2", 1), note("kept"))
		drainTo(t, store, "r", quoting)

		done, err := archive.EraseTenant(t.Context(), store, "acme", archive.EraseConfig{})
		require.NoError(t, err)
		require.Equal(t, [2]int64{450, 452}, [2]int64{done.Streams, done.Messages})
		require.NotContains(t, contents(t, store), secret)
		for _, m := range testdb.ReadAll(t, store) {
			require.Equal(t, m.Stream.Tenant == "acme", m.Erased)
		}

		exec(t, store, `INSERT INTO orders VALUES (451, 0)`)
		config.Name = "again"
		progress, err := archive.Backfill(t.Context(), store, config)
		require.NoError(t, err)
		require.Zero(t, progress.Appended)

		_, err = archive.EraseTenant(t.Context(), store, "", archive.EraseConfig{})
		require.ErrorContains(t, err, "tenant is empty")
	})
}

func TestAnImportOrBackfillNeverBringsErasedDataBack(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		store, elsewhere := testdb.Open(t, newURL()), testdb.Open(t, newURL())
		testdb.Append(t, store, order("acme", 1), note(secret), note(secret))
		takeSnapshot(t, store, order("acme", 1))
		old := exportAll(t, store)
		erase(t, store, order("acme", 1))
		require.Equal(t, archive.Imported{Erased: 3}, importText(t, store, old))
		prune(t, store, archive.Retention{})
		require.Equal(t, archive.Imported{Erased: 3}, importText(t, store, old))
		progress, err := archive.Backfill(t.Context(), store, orders(t, store, 1))
		require.NoError(t, err)
		require.Zero(t, progress.Appended)

		// Nor what the store never had of an erased tenant.
		testdb.Append(t, elsewhere, order("globex", 1), note(secret))
		takeSnapshot(t, elsewhere, order("globex", 1))
		appendUnordered(t, elsewhere, "globex", note(secret))
		_, err = archive.EraseTenant(t.Context(), store, "globex", archive.EraseConfig{})
		require.NoError(t, err)
		require.EqualValues(t, 3, importText(t, store, exportAll(t, elsewhere)).Erased)
		require.NotContains(t, contents(t, store), secret)
	})
}

func TestAnErasureTravelsWithAnExport(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		store, replica := testdb.Open(t, newURL()), testdb.Open(t, newURL())
		testdb.Append(t, store, order("acme", 1), note(secret))
		takeSnapshot(t, store, order("acme", 1))
		_, err := archive.Import(t.Context(), replica, strings.NewReader(exportAll(t, store)), archive.ImportConfig{Relay: true})
		require.NoError(t, err)
		drain(t, replica, "r")

		erase(t, store, order("acme", 1))
		importText(t, replica, exportAll(t, store))
		require.NotContains(t, contents(t, replica), secret)
		require.Equal(t, []int64{2}, versions(drain(t, replica, "r")), "those who were sent the data get the tombstone")
	})
}

func TestTheCallersRowsAreErasedInTheSameTransaction(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		orders(t, store, 1)
		testdb.Append(t, store, order("acme", 1), note(secret))
		failure := errors.New("broken")
		config := archive.EraseConfig{Also: func(ctx context.Context, tx *sql.Tx, streams []outbox.Stream) error {
			_, err := tx.ExecContext(ctx, `DELETE FROM orders WHERE id = CAST($1 AS bigint)`, streams[0].ID)
			return errors.Join(err, failure)
		}}
		_, err := archive.EraseStreams(t.Context(), store, []outbox.Stream{order("acme", 1)}, config)
		require.ErrorIs(t, err, failure)
		require.Contains(t, contents(t, store), secret)

		failure = nil
		_, err = archive.EraseStreams(t.Context(), store, []outbox.Stream{order("acme", 1)}, config)
		require.NoError(t, err)
		require.NotContains(t, contents(t, store), secret)
		require.Empty(t, column[int](t, store, `SELECT id FROM orders`))
	})
}

func waitForBlockedSession(t *testing.T, store *outbox.Store) {
	testdb.WaitFor(t, "a session to wait for a lock", func() bool {
		return len(column[int](t, store, `SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`)) > 0
	})
}

func TestAnErasureWaitsForAnAppendUnderWay(t *testing.T) {
	store := testdb.Open(t, testdb.PostgresURL(t))
	testdb.Append(t, store, order("acme", 1), note(secret))
	tx, err := store.DB().BeginTx(t.Context(), nil)
	require.NoError(t, err)
	defer tx.Rollback()
	_, err = store.Append(t.Context(), tx, order("acme", 1), 1, note(secret))
	require.NoError(t, err)
	var group errgroup.Group
	group.Go(func() error {
		_, err := archive.EraseStreams(t.Context(), store, []outbox.Stream{order("acme", 1)}, archive.EraseConfig{})
		return err
	})
	waitForBlockedSession(t, store)
	require.NoError(t, errors.Join(tx.Commit(), group.Wait()))
	require.NotContains(t, contents(t, store), secret)
	require.Equal(t, []int64{1, 2, 3}, versions(testdb.ReadAll(t, store)))
}

func TestErasingATenantWaitsForAnImportUnderWay(t *testing.T) {
	store := testdb.Open(t, testdb.PostgresURL(t))
	reader, writer := io.Pipe()
	defer writer.Close()
	var group errgroup.Group
	group.Go(func() error {
		_, err := archive.Import(t.Context(), store, reader, archive.ImportConfig{})
		return err
	})
	for version := 1; version <= outbox.DefaultBatchSize+3; version++ { // the first batch is written, and not committed
		_, err := io.WriteString(writer, eventLine(fmt.Sprint(version), version, `,"payload":"`+secret+`"`))
		require.NoError(t, err)
	}
	group.Go(func() error {
		_, err := archive.EraseTenant(t.Context(), store, "acme", archive.EraseConfig{})
		return err
	})
	waitForBlockedSession(t, store)
	require.NoError(t, errors.Join(writer.Close(), group.Wait()))
	require.NotContains(t, contents(t, store), secret)
}

func TestAnErasureCatchesAStreamThatBeginsMeanwhile(t *testing.T) {
	store := testdb.Open(t, testdb.PostgresURL(t))
	var backfill sync.Once
	config := archive.EraseConfig{Also: func(context.Context, *sql.Tx, []outbox.Stream) error {
		// As when deleting the row has waited for a batch that gave it a baseline.
		backfill.Do(func() { testdb.Append(t, store, order("acme", 1), baseline(secret)) })
		return nil
	}}
	done, err := archive.EraseStreams(t.Context(), store, []outbox.Stream{order("acme", 1)}, config)
	require.NoError(t, err)
	require.NotContains(t, contents(t, store), secret)
	require.Empty(t, done.Unknown)
}

func TestALaterSnapshotDoesNotBringErasedEventsBack(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		store, elsewhere := testdb.Open(t, newURL()), testdb.Open(t, newURL())
		_, err := archive.EraseTenant(t.Context(), store, "acme", archive.EraseConfig{})
		require.NoError(t, err)
		before, since := note(secret), note("new")
		before.OccurredAt, since.OccurredAt = time.Now().Add(-time.Hour), time.Now().Add(time.Hour)
		testdb.Append(t, elsewhere, order("acme", 1), before, since)
		takeSnapshot(t, elsewhere, order("acme", 1))
		whole := exportAll(t, elsewhere)
		exec(t, elsewhere, `UPDATE postrider.messages SET stored_at = 0 WHERE version = 1`)
		_, err = archive.Prune(t.Context(), elsewhere, archive.Retention{OlderThan: time.Hour})
		require.NoError(t, err)

		for _, file := range []string{whole, whole, exportAll(t, elsewhere)} {
			importText(t, store, file)
			require.NotContains(t, contents(t, store), secret)
			require.Contains(t, contents(t, store), "new")
		}
	})
}

func TestATenantsErasureTravelsToEveryTopicAndToMessagesWithNoStream(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		store, replica := testdb.Open(t, newURL()), testdb.Open(t, newURL())
		audited := note("audited")
		audited.Topic = "audit"
		testdb.Append(t, store, order("acme", 1), note("plain"), audited)
		appendUnordered(t, store, "acme", note(secret))
		_, err := archive.Import(t.Context(), replica, strings.NewReader(exportAll(t, store)), archive.ImportConfig{Relay: true})
		require.NoError(t, err)
		drainTo(t, replica, "r", quoting)

		_, err = archive.EraseTenant(t.Context(), store, "acme", archive.EraseConfig{})
		require.NoError(t, err)
		importText(t, replica, exportAll(t, store))
		require.NotContains(t, contents(t, replica), secret)
		sent := drain(t, replica, "r")
		require.Subset(t, versions(sent), []int64{3, 4})
		require.Len(t, tenantTombstones(sent), 1)
	})
}

// tenantTombstones returns the tenant and topic of each.
func tenantTombstones(messages []outbox.Message) (found []string) {
	for _, m := range messages {
		if m.Erased && m.Type == outbox.TombstoneType && !m.HasStream() {
			found = append(found, m.Stream.Tenant+" "+m.Topic)
		}
	}
	return found
}

// refusing returns a consumer that keeps every note as a dead letter.
func refusing(t *testing.T, store *outbox.Store) *consumer.Consumer {
	c, err := consumer.New(store, consumer.Config{Name: "c", Logger: slog.New(slog.DiscardHandler), Handlers: []consumer.Handler{
		consumer.HandleRaw("noted", func(context.Context, *consumer.Tx, outbox.Message) error {
			return outbox.Permanent(errors.New("refused"))
		}),
	}})
	require.NoError(t, err)
	require.NoError(t, c.Migrate(t.Context()))
	return c
}

func TestATenantsTombstoneReachesAConsumerInAnotherDatabase(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		store, elsewhere := testdb.Open(t, newURL()), testdb.Open(t, newURL())
		audited := note(secret)
		audited.Topic = "audit"
		appendUnordered(t, store, "acme", note(secret), note(secret), audited)
		appendUnordered(t, store, "globex", note("kept"))
		c := refusing(t, elsewhere)
		drainTo(t, store, "r", c)
		require.Contains(t, contents(t, elsewhere), secret)

		for range 2 {
			_, err := archive.EraseTenant(t.Context(), store, "acme", archive.EraseConfig{})
			require.NoError(t, err)
			require.Equal(t, []string{"acme audit", "acme noted"}, tenantTombstones(testdb.ReadAll(t, store)))
		}
		drainTo(t, store, "r", c)
		require.NotContains(t, contents(t, elsewhere), secret)
		require.Contains(t, contents(t, elsewhere), "kept")
	})
}

func TestAnErasureBlanksUnreadableMessagesThatNameWhatItErased(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		spaced := outbox.Stream{Tenant: "acme", Type: "order", ID: "no 1"}
		testdb.Append(t, store, spaced, note(secret))
		testdb.Append(t, store, order("acme", 2), note("kept"))
		sent := testdb.ReadAll(t, store)
		damaged := func(m outbox.Message, lost ...string) outbox.Message {
			headers := map[string]string{}
			wire.HTTP.Encode(&m, func(name, value string) { headers[name] = value })
			maps.DeleteFunc(headers, func(name, _ string) bool { return slices.Contains(lost, name) })
			return wire.Decode(m.Topic, maps.All(headers), m.Payload)
		}
		invalid, namesake := sent[0], sent[1]
		invalid.Version, namesake.Version, namesake.ID = -1, -1, invalid.ID+"~2"
		c := refusing(t, store)
		require.NoError(t, errors.Join(c.Publish(t.Context(), []outbox.Message{
			damaged(sent[0], "ce-id"), damaged(sent[0], "ce-subject"), invalid, damaged(sent[1], "ce-id"), damaged(sent[1], "ce-subject"), namesake,
		})...))

		done := erase(t, store, spaced)
		require.NotContains(t, contents(t, store), secret)
		require.Contains(t, strings.Join(done.Unreachable, "\n"), "consumer:c holds 3 messages whose envelope is unreadable")
		require.NoError(t, c.Drain(t.Context()))
		require.Equal(t, slices.Repeat([]string{string(sent[1].Payload)}, 3), column[string](t, store, `SELECT payload FROM postrider.held`))
	})
}
