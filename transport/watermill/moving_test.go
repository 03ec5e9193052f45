package watermill_test

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"testing"
	"time"

	watermilllog "github.com/ThreeDotsLabs/watermill"
	watermillkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	watermillsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/cloudevents/sdk-go/v2/event"
	cloudevents "github.com/cloudevents/sdk-go/v2/protocol/http"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
	"github.com/postrider/postrider/transport/kafka"
	"github.com/postrider/postrider/transport/watermill"
)

var quiet = watermilllog.NopLogger{}

func drain(t *testing.T, store *outbox.Store, sink outbox.Sink) {
	t.Helper()
	r, err := relay.New(store, relay.Config{}, relay.Route{Name: "main", Sink: sink})
	require.NoError(t, err)
	require.NoError(t, r.Drain(t.Context()))
}

// route runs a Router with one handler, on a Pub/Sub whose Publish waits for it.
func route(t *testing.T, topic string, handler message.NoPublishHandlerFunc) message.Publisher {
	t.Helper()
	pubSub := gochannel.NewGoChannel(gochannel.Config{BlockPublishUntilSubscriberAck: true}, quiet)
	router, err := message.NewRouter(message.RouterConfig{}, quiet)
	require.NoError(t, err)
	router.AddConsumerHandler("handler", topic, pubSub, handler)
	testdb.Background(t, router.Run)
	<-router.Running()
	return pubSub
}

func TestCutOverFromTheForwarder(t *testing.T) {
	store := testdb.Open(t, testdb.PostgresURL(t))
	handled := make(chan *message.Message, 10)
	broker := route(t, "orders", func(m *message.Message) error {
		handled <- m
		return nil
	})
	var sent []*message.Message
	publish := func(publisher message.Publisher) {
		for range 3 {
			sent = append(sent, newMessage(watermilllog.NewUUID(), "{}", "key", "customer 7", "n", fmt.Sprint(len(sent))))
			require.NoError(t, forwarder.NewPublisher(publisher, forwarder.PublisherConfig{}).Publish("orders", sent[len(sent)-1]))
		}
	}
	manual, err := os.ReadFile("../../docs/watermill.md")
	require.NoError(t, err)
	query := string(regexp.MustCompile("```sql([^`]*)").FindSubmatch(manual)[1])
	backlog := func() (n int) {
		require.NoError(t, store.DB().QueryRowContext(t.Context(), query).Scan(&n))
		return n
	}

	subscriber, err := watermillsql.NewSubscriber(store.DB(), watermillsql.SubscriberConfig{PollInterval: 10 * time.Millisecond,
		SchemaAdapter: watermillsql.DefaultPostgreSQLSchema{}, OffsetsAdapter: watermillsql.DefaultPostgreSQLOffsetsAdapter{}, InitializeSchema: true}, quiet)
	require.NoError(t, err)
	require.NoError(t, subscriber.SubscribeInitialize("forwarder_topic"))
	oldPublisher, err := watermillsql.NewPublisher(store.DB(), watermillsql.PublisherConfig{SchemaAdapter: watermillsql.DefaultPostgreSQLSchema{}}, quiet)
	require.NoError(t, err)
	publish(oldPublisher)

	// The service changes over before the forwarder has recorded any offset.
	publish(logPublisher(t, store, store.DB()))
	require.Equal(t, 3, backlog())
	f, err := forwarder.NewForwarder(subscriber, broker, quiet, forwarder.Config{})
	require.NoError(t, err)
	stopForwarder := testdb.Background(t, f.Run)
	testdb.WaitFor(t, "the forwarder to catch up", func() bool { return backlog() == 0 })
	stopForwarder()
	drain(t, store, watermill.NewSink(broker))

	require.Len(t, handled, len(sent))
	for _, want := range sent {
		got := <-handled
		assert.Equal(t, []any{want.UUID, want.Payload}, []any{got.UUID, got.Payload})
		assert.Subset(t, got.Metadata, want.Metadata)
	}
}

func TestAKeyKeepsItsKafkaPartition(t *testing.T) {
	server, store := testbroker.Get(t, testbroker.Kafka), testdb.Open(t, testdb.PostgresURL(t))
	sink, err := kafka.NewSink(server.URL() + "?partitioner=sarama&partitions=7")
	require.NoError(t, err)
	defer sink.Close()
	marshaler := watermillkafka.NewWithPartitioningMarshaler(watermill.KeyFromMetadata("key"))
	const keys = 20
	publish := func(publisher message.Publisher) {
		for key := range keys {
			require.NoError(t, publisher.Publish("orders", newMessage("one UUID", "{}", "key", fmt.Sprint(key))))
		}
	}

	publish(logPublisher(t, store, store.DB()))
	drain(t, store, sink)
	stock, err := watermillkafka.NewPublisher(watermillkafka.PublisherConfig{Brokers: []string{server.Addr()}, Marshaler: marshaler}, quiet)
	require.NoError(t, err)
	defer stock.Close()
	publish(stock)

	config := watermillkafka.DefaultSaramaSubscriberConfig()
	config.Consumer.Offsets.Initial = -2 // the oldest
	subscriber, err := watermillkafka.NewSubscriber(watermillkafka.SubscriberConfig{
		Brokers: []string{server.Addr()}, Unmarshaler: marshaler, OverwriteSaramaConfig: config}, quiet)
	require.NoError(t, err)
	defer subscriber.Close()
	messages, err := subscriber.Subscribe(t.Context(), "orders")
	require.NoError(t, err)
	byKey, used := map[string][]int32{}, map[int32]bool{}
	for range 2 * keys {
		m := <-messages
		partition, _ := watermillkafka.MessagePartitionFromCtx(m.Context())
		byKey[m.Metadata["key"]], used[partition] = append(byKey[m.Metadata["key"]], partition), true
		assert.Equal(t, "one UUID", m.UUID)
		m.Ack()
	}
	assert.Greater(t, len(used), 3)
	for key, partitions := range byKey {
		assert.Equal(t, []int32{partitions[0], partitions[0]}, partitions, key)
	}
}

type OrderPlaced struct {
	Order string `json:"order"`
}

func (OrderPlaced) EventType() string { return "OrderPlaced" }

func TestAnUngatedConsumerTakesOtherProducersMessagesInARouter(t *testing.T) {
	store := testdb.Open(t, testdb.SQLiteURL(t))
	var applied []string
	c, err := consumer.New(store, consumer.Config{Name: "orders", Ungated: true, Handlers: []consumer.Handler{
		consumer.Handle(func(_ context.Context, _ *consumer.Tx, _ outbox.Message, e OrderPlaced) error {
			applied = append(applied, e.Order)
			return nil
		}),
		consumer.HandleRaw("orders", func(_ context.Context, _ *consumer.Tx, m outbox.Message) error {
			applied = append(applied, string(m.Payload))
			return nil
		}),
	}})
	require.NoError(t, err)
	broker := route(t, "orders", watermill.Handler(c))

	fromCQRS, err := cqrs.JSONMarshaler{GenerateName: cqrs.StructName}.Marshal(OrderPlaced{Order: "cqrs"})
	require.NoError(t, err)
	// The two CloudEvents share an id, which is unique only within a source.
	sent := []*message.Message{newMessage("u1", "plain"), fromCQRS, cloudEvent(t, "/shop"), cloudEvent(t, "/till")}
	require.NoError(t, broker.Publish("orders", sent...))
	require.NoError(t, broker.Publish("orders", append(sent, newMessage("", "no id"))...))

	assert.Equal(t, []string{"plain", "cqrs", "/shop", "/till"}, applied)
	stats := c.Stats()
	assert.Equal(t, []int64{4, 4, 1}, []int64{stats.Applied, stats.Duplicates, stats.Dead})

	require.NoError(t, store.Close())
	assert.Error(t, watermill.Handler(c)(newMessage("u2", "")), "what the consumer could not keep is not acknowledged")
}

// cloudEvent returns what the CloudEvents SDK sends in binary mode.
func cloudEvent(t *testing.T, source string) *message.Message {
	e := event.New()
	e.SetID("1")
	e.SetSource(source)
	e.SetType("OrderPlaced")
	require.NoError(t, e.SetData(event.ApplicationJSON, OrderPlaced{Order: source}))
	request, err := cloudevents.NewHTTPRequestFromEvent(t.Context(), "/", e)
	require.NoError(t, err)
	m := message.NewMessage("", e.Data())
	for name := range request.Header {
		m.Metadata.Set(name, request.Header.Get(name))
	}
	return m
}
