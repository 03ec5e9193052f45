package file_test

import (
	"context"
	"fmt"
	"log"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive/file"
)

func ExampleOpen() {
	ctx := context.Background()
	exported, err := file.Open(ctx, "testdata/orders.jsonl")
	if err != nil {
		log.Fatal(err)
	}
	defer exported.Close()

	span := outbox.Span{Stream: outbox.Stream{Tenant: "acme", Type: "order", ID: "42"}, From: 2}
	err = exported.Fetch(ctx, []outbox.Span{span}, func(batch []outbox.Message) error {
		for _, m := range batch {
			fmt.Println(m.Version, m.Type, string(m.Payload))
		}
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output: 2 order.refunded.v1 {"cents":400}
}
