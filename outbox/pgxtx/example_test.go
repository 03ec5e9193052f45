package pgxtx_test

import (
	"context"
	"log"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/pgxtx"
)

// This needs a server. The program in examples/orders is a whole one, with tests.
func Example() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, "postgres://localhost/shop")
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()
	store, err := pgxtx.NewStore(pool, outbox.Config{})
	if err != nil {
		log.Fatal(err)
	}
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `UPDATE orders SET paid = true WHERE id = 42`); err != nil {
			return err
		}
		paid := outbox.Raw{Type: "order.paid.v1", Payload: []byte(`{}`)}
		_, err := store.Append(ctx, pgxtx.From(tx), outbox.Stream{Type: "order", ID: "42"}, outbox.AnyVersion, paid)
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
}
