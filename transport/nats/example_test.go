package nats_test

import (
	"context"
	"fmt"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/nats"
)

// A program gives the sink to a relay.Route, and the source to a consumer's Run.
func Example() {
	server, err := testbroker.Start(testbroker.NATS)
	if err != nil {
		panic(err)
	}
	defer server.Close()
	url := server.URL() // such as nats://localhost:4222

	sink, err := nats.NewSink(url)
	if err != nil {
		panic(err)
	}
	defer sink.Close()
	source, err := nats.NewSource(url, nats.SourceConfig{Group: "reporting", Topics: []string{"ticket"}})
	if err != nil {
		panic(err)
	}

	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	batch := []outbox.Message{{ID: "1", Type: "ticket.opened.v1", Topic: "ticket", Payload: []byte(`{"title":"No sound"}`)}}
	if failures := sink.Publish(ctx, batch); failures != nil {
		panic(failures[0])
	}
	_ = source.Deliver(ctx, outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
		fmt.Printf("%s %s\n", batch[0].Type, batch[0].Payload)
		stop()
		return nil
	}))
	// Output: ticket.opened.v1 {"title":"No sound"}
}
