package rabbitmq_test

import (
	"context"
	"fmt"
	"time"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/rabbitmq"
)

// A program gives the sink to a relay.Route, and the source to a consumer's Run.
func Example() {
	server, err := testbroker.Start(testbroker.RabbitMQ)
	if err != nil {
		panic(err)
	}
	defer server.Close()
	url := server.URL() // such as amqp://user:password@localhost:5672/

	sink, err := rabbitmq.NewSink(url)
	if err != nil {
		panic(err)
	}
	defer sink.Close()
	source, err := rabbitmq.NewSource(url, rabbitmq.SourceConfig{Group: "reporting", Topics: []string{"ticket"}})
	if err != nil {
		panic(err)
	}

	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	batch := []outbox.Message{{ID: "1", Type: "ticket.opened.v1", Topic: "ticket", Payload: []byte(`{"title":"No sound"}`)}}
	go func() {
		// Until the source has bound its queue, the message is returned. A relay retries likewise.
		for ctx.Err() == nil && sink.Publish(ctx, batch) != nil {
			time.Sleep(50 * time.Millisecond)
		}
	}()
	_ = source.Deliver(ctx, outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
		fmt.Printf("%s %s\n", batch[0].Type, batch[0].Payload)
		stop()
		return nil
	}))
	// Output: ticket.opened.v1 {"title":"No sound"}
}
