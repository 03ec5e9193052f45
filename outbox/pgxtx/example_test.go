package pgxtx_test

import (
	"context"
	"fmt"
	"log"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/pgxtx"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func Example() {
	ctx := context.Background()
	server, err := testdb.StartServer()
	check(err)
	defer server.Close()
	url := server.URL("postgres") // such as postgres://localhost/shop

	pool, err := pgxpool.New(ctx, url)
	check(err)
	defer pool.Close()
	store, err := pgxtx.NewStore(pool, outbox.Config{})
	check(err)
	check(store.Migrate(ctx))
	_, err = pool.Exec(ctx, `CREATE TABLE orders (id bigint PRIMARY KEY)`)
	check(err)

	order := outbox.Stream{Tenant: "acme", Type: "order", ID: "42"}
	placed := outbox.Raw{Type: "order.placed.v1", Payload: []byte(`{}`)}
	check(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `INSERT INTO orders VALUES (42)`); err != nil {
			return err
		}
		_, err := store.Append(ctx, pgxtx.From(tx), order, outbox.NewStream, placed)
		return err
	}))

	check(store.Fetch(ctx, []outbox.Span{{Stream: order}}, func(batch []outbox.Message) error {
		fmt.Println(batch[0].Stream, batch[0].Version, batch[0].Type)
		return nil
	}))
	// Output: acme/order/42 1 order.placed.v1
}
