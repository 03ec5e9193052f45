package sqltopic_test

import (
	"bytes"
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	watermillsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/sqltopic"
)

func TestMain(m *testing.M) {
	testdb.ExamplesNeed(testdb.Program("initdb"))
	testdb.Main(m)
}

func event(topic, stream string, version int64) outbox.Message {
	return outbox.Message{ID: fmt.Sprint(stream, version), Stream: outbox.Stream{Type: "ticket", ID: stream}, Version: version,
		Type: "ticket.opened.v1", Topic: topic, ContentType: outbox.ContentTypeJSON, Payload: []byte(`{ }`)}
}

// A recorder is a sink that keeps the batches it gets.
type recorder struct {
	mu      sync.Mutex
	batches [][]outbox.Message
}

func (r *recorder) Publish(_ context.Context, batch []outbox.Message) []error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.batches = append(r.batches, slices.Clone(batch))
	return nil
}

func (r *recorder) await(t *testing.T, n int) (all []outbox.Message) {
	t.Helper()
	testdb.WaitFor(t, fmt.Sprint(n, " messages"), func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		all = slices.Concat(r.batches...)
		return len(all) >= n
	})
	return all
}

func ids(messages []outbox.Message) (ids []string) {
	for _, m := range messages {
		ids = append(ids, m.ID)
	}
	return ids
}

type fixture struct {
	*testing.T
	url  string
	db   *sql.DB
	sink *sqltopic.Sink
}

func newFixture(t *testing.T, url string) fixture {
	db, err := sql.Open("postgres", url)
	require.NoError(t, err)
	sink, err := sqltopic.NewSink(url)
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = db.Close(), sink.Close() })
	return fixture{t, url, db, sink}
}

func (f fixture) publish(batch ...outbox.Message) {
	f.Helper()
	require.Nil(f, f.sink.Publish(f.Context(), batch))
}

func (f fixture) deliver(sink outbox.Sink, config sqltopic.SourceConfig) (stop func()) {
	config.Group, config.PollInterval = "group", cmp.Or(config.PollInterval, 10*time.Millisecond)
	if config.Topics == nil {
		config.Topics = []string{"t"}
	}
	source, err := sqltopic.NewSource(f.url, config)
	require.NoError(f, err)
	return testdb.Background(f, func(ctx context.Context) error { return source.Deliver(ctx, sink) })
}

func (f fixture) exec(query string) {
	f.Helper()
	_, err := f.db.ExecContext(f.Context(), query)
	require.NoError(f, err)
}

func (f fixture) waitUntil(condition string) {
	f.Helper()
	testdb.WaitFor(f, condition, func() (met bool) {
		return f.db.QueryRowContext(f.Context(), "SELECT "+condition+" FROM postrider_topic_offsets").Scan(&met) == nil && met
	})
}

// beginStock has Watermill's publisher write to topic t, and leaves its transaction open.
func (f fixture) beginStock(uuid string) *sql.Tx {
	tx, err := f.db.BeginTx(f.Context(), nil)
	require.NoError(f, err)
	publisher, err := watermillsql.NewPublisher(tx, watermillsql.PublisherConfig{SchemaAdapter: watermillsql.DefaultPostgreSQLSchema{}}, nil)
	require.NoError(f, err)
	require.NoError(f, publisher.Publish("t", message.NewMessage(uuid, []byte("{}"))))
	return tx
}

func TestOpenTransactionsHoldUpNothingAndLoseNothing(t *testing.T) {
	f, got := newFixture(t, testdb.PostgresURL(t)), &recorder{}
	f.publish(event("t", "a", 1))
	late, rolledBack := f.beginStock("late"), f.beginStock("rolled back")
	f.publish(event("t", "a", 2))
	require.NoError(t, rolledBack.Rollback())

	stop := f.deliver(got, sqltopic.SourceConfig{})
	f.waitUntil("highest = 4")
	stop()
	f.deliver(got, sqltopic.SourceConfig{})
	f.publish(event("t", "a", 3))
	f.waitUntil("highest = 5")

	require.NoError(t, late.Commit())
	f.waitUntil("holes = '[]'")
	assert.Equal(t, []string{"a1", "a2", "a3", "late"}, ids(got.await(t, 4)))
}

func TestASinkWakesASourceThatHasStoppedLooking(t *testing.T) {
	url, _, _ := strings.Cut(testdb.OwnServer(t, "fsync=off").URL("postgres"), "?") // a local server needs no sslmode
	f, got := newFixture(t, url+"?sslmode=disable"), &recorder{}
	f.url = url
	f.deliver(got, sqltopic.SourceConfig{Topics: []string{"other", "help desk"}, PollInterval: time.Hour})
	f.waitUntil(`count(*) = 2 AND (SELECT bool_or(query LIKE 'LISTEN%') AND max(state_change) < now() - interval '0.5 s'
		FROM pg_stat_activity WHERE backend_type = 'client backend' AND query NOT LIKE '%pg_stat_activity%')`)
	f.publish(event("help desk", "a", 1))
	assert.Equal(t, []string{"a1"}, ids(got.await(t, 1)))
}

func TestOneLookFindsWhatOtherPublishersWroteToAnyTopic(t *testing.T) {
	f, got := newFixture(t, testdb.PostgresURL(t)), &recorder{}
	var topics []string
	var inserts string
	for i := range 45 { // a look for each would outlast the wait
		topics = append(topics, fmt.Sprint("t", i))
		inserts += fmt.Sprintf(`INSERT INTO watermill_t%d (uuid, payload, transaction_id) VALUES ('%[1]d', '', pg_current_xact_id());`, i)
	}
	f.deliver(got, sqltopic.SourceConfig{Topics: topics, PollInterval: 3 * time.Second})
	f.waitUntil(`count(*) = 45 AND (SELECT max(state_change) < now() - interval '0.5 s' FROM pg_stat_activity
		WHERE datname = current_database() AND query NOT LIKE '%pg_stat_activity%')`)
	f.exec(inserts)
	assert.Len(t, got.await(t, len(topics)), len(topics))
}

func TestPreparedTransactionIsWaitedFor(t *testing.T) {
	f, got := newFixture(t, testdb.OwnServer(t, "fsync=off", "max_prepared_transactions=1").URL("postgres")), &recorder{}
	f.publish(event("t", "a", 1))
	tx := f.beginStock("prepared")
	f.deliver(got, sqltopic.SourceConfig{})
	for version := int64(2); version <= 7; version++ {
		if version == 4 {
			_, err := tx.ExecContext(t.Context(), "PREPARE TRANSACTION 'p'; BEGIN")
			require.NoError(t, err)
		}
		f.publish(event("t", "a", version))
		got.await(t, int(version))
	}
	f.exec("COMMIT PREPARED 'p'")
	f.waitUntil("holes = '[]'")
	assert.Contains(t, ids(got.await(t, 7)), "prepared")
}

func TestAGroupGoesOnAfterARestoreIntoAFreshCluster(t *testing.T) {
	f, got := newFixture(t, testdb.PostgresURL(t)), &recorder{}
	f.exec(`DO $$ BEGIN FOR i IN 1..2000 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$`)
	f.publish(event("t", "a", 1))
	stop := f.deliver(got, sqltopic.SourceConfig{})
	f.waitUntil("highest = 1")
	stop()
	f.publish(event("t", "a", 2))

	fresh := testdb.OwnServer(t, "fsync=off")
	_, err := fresh.Run("pg_dump", "--no-owner", "--file", fresh.Dir+"/dump", f.url)
	require.NoError(t, err)
	_, err = fresh.Run("psql", "--no-psqlrc", "--file", fresh.Dir+"/dump", fresh.URL("postgres"))
	require.NoError(t, err)
	restored := newFixture(t, fresh.URL("postgres"))
	restored.publish(event("t", "a", 3))
	restored.deliver(got, sqltopic.SourceConfig{})
	assert.Equal(t, []string{"a1", "a2", "a3"}, ids(got.await(t, 3)))
}

func TestManyWritersAndReadersKeepEachWritersOrder(t *testing.T) {
	const writers, each = 6, 60
	f, got := newFixture(t, testdb.PostgresURL(t)), &recorder{}
	f.deliver(got, sqltopic.SourceConfig{BatchSize: 3})
	f.deliver(got, sqltopic.SourceConfig{BatchSize: 1})
	f.waitUntil("true")
	var running sync.WaitGroup
	for w := range writers {
		running.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(w)))
			for n := 0; n < each; {
				tx := f.beginStock(fmt.Sprint(w, " ", n))
				_, err := tx.ExecContext(t.Context(), "SELECT pg_sleep($1)", random.Float64()/100)
				if assert.NoError(t, err) && random.IntN(4) > 0 {
					assert.NoError(t, tx.Commit())
					n++
				}
				_ = tx.Rollback()
			}
		})
	}
	running.Wait()
	f.waitUntil(`holes = '[]' AND highest = (SELECT max("offset") FROM watermill_t)`)
	var next [writers]int
	for _, m := range got.await(t, 1) {
		w := m.ID[0] - '0'
		require.Equal(t, fmt.Sprint(w, " ", next[w]), m.ID)
		next[w]++
	}
	assert.Equal(t, slices.Repeat([]int{each}, writers), next[:])
}

func TestTopicNamesStayText(t *testing.T) {
	long := strings.Repeat("x", 80)
	topics := []string{`a"; DROP TABLE b; --`, "it's", "postrider.events", "$$", "a$1", "{set}", "Case", "case", "offsets_case", "tickets é", long + "1", long + "2"}
	f := newFixture(t, testdb.PostgresURL(t))
	var sent []outbox.Message
	for _, topic := range topics {
		sent = append(sent, event(topic, topic, 1))
	}
	f.publish(sent...)
	got := &recorder{}
	f.deliver(got, sqltopic.SourceConfig{Topics: topics})
	f.waitUntil(fmt.Sprint("min(highest) = 1 AND count(*) = ", len(topics)))
	assert.ElementsMatch(t, sent, got.await(t, len(sent)))
}

func TestBatchesAreBoundedInRowsAndBytes(t *testing.T) {
	f, got := newFixture(t, testdb.PostgresURL(t)), &recorder{}
	var sent []outbox.Message
	for version := range int64(2506) {
		sent = append(sent, event("t", "a", version+1))
		if version < 6 {
			sent[version].Payload = bytes.Repeat([]byte{0}, 5000)
		}
	}
	f.publish(sent...)
	stop := f.deliver(got, sqltopic.SourceConfig{BatchBytes: 10_000})
	assert.Equal(t, sent, got.await(t, len(sent)))
	stop()
	var sizes []int
	for _, batch := range got.batches {
		sizes = append(sizes, len(batch))
	}
	assert.Equal(t, []int{2, 2, 2, 2000, 500}, sizes)
}

func TestTablesCanBeCreatedFromManyPlacesAtOnce(t *testing.T) {
	f := newFixture(t, testdb.PostgresURL(t))
	var running sync.WaitGroup
	for i := range 16 {
		running.Go(func() {
			for _, topic := range []string{"a", "b", "c", "d"} {
				subscriber, err := watermillsql.NewSubscriber(f.db, watermillsql.SubscriberConfig{
					SchemaAdapter: sqltopic.Schema(), OffsetsAdapter: sqltopic.Offsets()}, nil)
				assert.NoError(t, err)
				if i%2 == 0 {
					assert.NoError(t, subscriber.SubscribeInitialize(topic))
				} else {
					assert.Nil(t, f.sink.Publish(t.Context(), []outbox.Message{event(topic, "a", 1)}))
				}
			}
		})
	}
	running.Wait()
}

func TestWatermillsSubscriberReadsWhatTheSinkWrites(t *testing.T) {
	f := newFixture(t, testdb.PostgresURL(t))
	sent := event("tickets é", "a", 1)
	sent.Payload, sent.Headers = []byte{0, 0xff, '\\'}, map[string]string{"trace": "1"}
	f.publish(sent)
	subscriber, err := watermillsql.NewSubscriber(f.db, watermillsql.SubscriberConfig{PollInterval: 10 * time.Millisecond,
		SchemaAdapter: sqltopic.Schema(), OffsetsAdapter: sqltopic.Offsets(), InitializeSchema: true}, nil)
	require.NoError(t, err)
	defer subscriber.Close()
	messages, err := subscriber.Subscribe(t.Context(), sqltopic.WatermillTopic(sent.Topic))
	require.NoError(t, err)
	got := <-messages
	got.Ack()
	assert.Equal(t, []any{sent.ID, sent.Payload, "1", sent.Type}, []any{got.UUID, []byte(got.Payload), got.Metadata["trace"], got.Metadata["ce_type"]})
}

func TestATableThatWatermillMade(t *testing.T) {
	f, got := newFixture(t, testdb.PostgresURL(t)), &recorder{}
	f.exec(watermillsql.DefaultPostgreSQLSchema{}.SchemaInitializingQueries("t")[0].Query)
	batch := []outbox.Message{event("t", "a", 1), event("t", "a", 2), event("t", "a", 3), event("t", "b", 1)}
	batch[1].Payload = []byte("not JSON")
	results := f.sink.Publish(t.Context(), batch)
	require.Len(t, results, 4)
	assert.NoError(t, results[0])
	assert.True(t, outbox.IsPermanent(results[1]), "%v", results[1])
	assert.ErrorContains(t, results[2], "an earlier message")
	assert.NoError(t, results[3])
	f.exec(`INSERT INTO watermill_t (uuid, metadata, transaction_id) VALUES ('bare', NULL, '1'), ('odd', '{"n": 1}', '1')`)

	f.deliver(got, sqltopic.SourceConfig{})
	all := got.await(t, 4)
	assert.Equal(t, []outbox.Message{batch[0], batch[3]}, all[:2])
	assert.Empty(t, all[2].Defect)
	assert.Contains(t, all[3].Defect, "not a JSON object of strings")
	assert.Equal(t, `{"n": 1}`, all[3].Headers["metadata"])
	f.waitUntil(`EXISTS (SELECT FROM pg_indexes WHERE tablename = 'watermill_t' AND indexdef LIKE '%("offset")')`)
}

func TestBadSettingsAreNamed(t *testing.T) {
	for want, config := range map[string]sqltopic.SourceConfig{
		"Group":        {Topics: []string{"t"}},
		"Topics":       {Group: "g"},
		"BatchSize":    {Group: "g", Topics: []string{"t"}, BatchSize: -1},
		"BatchBytes":   {Group: "g", Topics: []string{"t"}, BatchBytes: -1},
		"PollInterval": {Group: "g", Topics: []string{"t"}, PollInterval: -1},
		"postgres://":  {Group: "g", Topics: []string{"t"}},
	} {
		_, err := sqltopic.NewSource(testdb.SQLiteURL(t), config)
		assert.ErrorContains(t, err, want)
	}
}
