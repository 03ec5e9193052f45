package consumer_test

import (
	"errors"
	"fmt"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

// A rebuild corrects a row that was changed by hand.
func ExampleConsumer_Rebuild() {
	ctx, store, done := exampleStore()
	defer done()
	add := consumer.StreamTable[Balance]("balances", "account").Project(func(row *Balance, _ outbox.Message, e Deposited) error {
		row.Cents += e.Cents
		return nil
	})
	c, err := consumer.New(store, consumer.Config{Name: "balances", Handlers: []consumer.Handler{add}, Archive: store})
	must(err)
	must(c.Migrate(ctx))

	tx, err := store.DB().BeginTx(ctx, nil)
	must(err)
	_, err = store.Append(ctx, tx, outbox.Stream{Type: "account", ID: "42"}, outbox.NewStream, Deposited{500})
	must(err)
	must(tx.Commit())
	r, err := relay.New(store, relay.Config{}, relay.Route{Name: "balances", Sink: c})
	must(err)
	must(r.Drain(ctx))
	_, err = store.DB().ExecContext(ctx, `UPDATE balances SET cents = 0`)
	must(err)

	result, err := c.Rebuild(ctx, consumer.RebuildOptions{})
	if errors.Is(err, consumer.ErrDifferences) {
		// Look at result.Tables, and then:
		result, err = c.Rebuild(ctx, consumer.RebuildOptions{Accept: true})
	}
	must(err)

	var cents int64
	must(store.DB().QueryRowContext(ctx, `SELECT cents FROM balances`).Scan(&cents))
	fmt.Println(result.Differences(), "row corrected to", cents)
	// Output: 1 row corrected to 500
}
