package watermill_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"

	watermillsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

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
	if err != nil {
		log.Fatal(err)
	}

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
	var db *sql.DB // the service's pool
	var tx *sql.Tx // the business transaction

	store, err := outbox.NewPostgres(db, outbox.Config{})
	if err != nil {
		log.Fatal(err)
	}
	schema, err := watermill.NewLogSchema(store, watermill.LogConfig{Key: watermill.KeyFromMetadata("customer_id")})
	if err != nil {
		log.Fatal(err)
	}

	// As before, but for the adapter, which was watermillsql.DefaultPostgreSQLSchema{}.
	publisher, err := watermillsql.NewPublisher(tx, watermillsql.PublisherConfig{SchemaAdapter: schema}, nil)
	if err != nil {
		log.Fatal(err)
	}
	placed := message.NewMessage("0b0c9a52-5f0e-4d0b-9a57-2f6a1c1d7e11", []byte(`{"order":"17"}`))
	placed.Metadata.Set("customer_id", "7")
	if err := publisher.Publish("orders", placed); err != nil {
		log.Fatal(err)
	}
}
