package admin_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
)

func Example() {
	ctx := context.Background()
	dir := must(os.MkdirTemp("", "example"))
	defer os.RemoveAll(dir)
	store := must(connect.Open("sqlite:"+filepath.Join(dir, "billing.db"), outbox.Config{}))
	defer store.Close()

	// A consumer gives up on a message.
	c := must(consumer.New(store, consumer.Config{Name: "billing", Logger: quiet, Handlers: []consumer.Handler{
		consumer.HandleRaw("order.placed", func(context.Context, *consumer.Tx, outbox.Message) error {
			return outbox.Permanent(errors.New("no price list for CHF"))
		}),
	}}))
	if err := c.Migrate(ctx); err != nil {
		panic(err)
	}
	c.Publish(ctx, []outbox.Message{{ID: "1", Type: "order.placed"}})

	// An operator finds out why, and has it tried again.
	ops := must(admin.New(admin.Database{Store: store})).As("on-call")
	for _, cause := range must(ops.Causes(ctx, admin.Filter{Dead: true}, 10)) {
		retried := must(ops.Retry(ctx, admin.Filter{Cause: cause.ID}, 50))
		fmt.Printf("%s: %s; retrying %d\n", cause.Owner, cause.Error, retried)
	}
	// Output: consumer:billing: no price list for CHF; retrying 1
}
