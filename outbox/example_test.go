package outbox_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
)

type OrderPlaced struct {
	OrderID string `json:"order_id"`
}

func (OrderPlaced) EventType() string { return "order.placed.v1" }

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func exampleStore(ctx context.Context) (store *outbox.Store, remove func()) {
	dir, err := os.MkdirTemp("", "example")
	check(err)
	store, err = connect.Open("sqlite:"+filepath.Join(dir, "shop.db"), outbox.Config{})
	check(err)
	check(store.Migrate(ctx))
	_, err = store.DB().ExecContext(ctx, `CREATE TABLE orders (id INTEGER PRIMARY KEY)`)
	check(err)
	return store, func() {
		check(store.Close())
		check(os.RemoveAll(dir))
	}
}

func Example() {
	ctx := context.Background()
	store, remove := exampleStore(ctx)
	defer remove()

	tx, err := store.DB().BeginTx(ctx, nil)
	check(err)
	defer tx.Rollback()
	_, err = tx.ExecContext(ctx, `INSERT INTO orders (id) VALUES (42)`)
	check(err)
	stream := outbox.Stream{Tenant: "acme", Type: "order", ID: "42"}
	_, err = store.Append(ctx, tx, stream, outbox.NewStream, OrderPlaced{OrderID: "42"})
	check(err)
	check(tx.Commit())

	reader := store.NewReader(outbox.Cursor{}, outbox.ReaderConfig{})
	defer reader.Close()
	batch, err := reader.Next(ctx)
	check(err)
	for _, m := range batch.Messages {
		fmt.Println(m.Stream, m.Version, m.Type, string(m.Payload))
	}
	// Output: acme/order/42 1 order.placed.v1 {"order_id":"42"}
}

func ExampleRecorder() {
	ctx := context.Background()
	store, remove := exampleStore(ctx)
	defer remove()

	var events outbox.Recorder[int]
	events.RaiseWithID(func(id int) outbox.Event { return OrderPlaced{OrderID: strconv.Itoa(id)} })

	tx, err := store.DB().BeginTx(ctx, nil)
	check(err)
	defer tx.Rollback()
	var id int
	check(tx.QueryRowContext(ctx, `INSERT INTO orders DEFAULT VALUES RETURNING id`).Scan(&id))
	stream := outbox.Stream{Type: "order", ID: strconv.Itoa(id)}
	version, err := store.Append(ctx, tx, stream, outbox.NewStream, events.Events(id)...)
	check(err)
	check(tx.Commit())
	events.Clear()

	fmt.Println(stream, version)
	// Output: /order/1 1
}
