package watermill_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"

	watermillsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/watermill"
)

// Any Watermill Pub/Sub carries messages from a sink to a source.
func Example() {
	ctx, stop := context.WithCancel(context.Background())
	pubSub := gochannel.NewGoChannel(gochannel.Config{Persistent: true}, nil)

	sink := watermill.NewSink(pubSub) // for a relay.Route
	defer sink.Close()
	source, err := watermill.NewSource(pubSub, watermill.SourceConfig{Topics: []string{"ticket"}})
	check(err)

	sink.Publish(ctx, []outbox.Message{{ID: "e1", Stream: outbox.Stream{Tenant: "acme", Type: "ticket", ID: "7"},
		Version: 1, Type: "ticket.opened.v1", Topic: "ticket", Payload: []byte(`{}`)}})
	_ = source.Deliver(ctx, outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
		fmt.Println(batch[0].Stream, batch[0].Version, batch[0].Type)
		stop()
		return nil
	}))
	// Output: acme/ticket/7 1 ticket.opened.v1
}

func ExampleNewLogSchema() {
	ctx := context.Background()
	server, err := testdb.StartServer()
	check(err)
	defer server.Close()
	db, err := sql.Open("postgres", server.URL("postgres")) // the service's pool
	check(err)
	defer db.Close()
	tx, err := db.BeginTx(ctx, nil) // the business transaction
	check(err)
	defer tx.Rollback()

	store, err := outbox.NewPostgres(db, outbox.Config{})
	check(err)
	schema, err := watermill.NewLogSchema(store, watermill.LogConfig{Key: watermill.KeyFromMetadata("customer_id")})
	check(err)

	// As before, but for the adapter, which was watermillsql.DefaultPostgreSQLSchema{}.
	publisher, err := watermillsql.NewPublisher(tx, watermillsql.PublisherConfig{SchemaAdapter: schema}, nil)
	check(err)
	check(store.Migrate(ctx))

	placed := message.NewMessage("0b0c9a52-5f0e-4d0b-9a57-2f6a1c1d7e11", []byte(`{"order":"17"}`))
	placed.Metadata.Set("customer_id", "7")
	check(publisher.Publish("orders", placed))
	check(tx.Commit())

	reader := store.NewReader(outbox.Cursor{}, outbox.ReaderConfig{})
	defer reader.Close()
	batch, err := reader.Next(ctx)
	check(err)
	m := batch.Messages[0]
	fmt.Println(m.Stream, m.Version, string(m.Payload))
	// Output: /orders/7 1 {"order":"17"}
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}
