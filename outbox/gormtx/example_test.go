package gormtx_test

import (
	"context"
	"fmt"
	"log"

	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/gormtx"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

type Order struct{ ID int64 }

func ExampleFrom() {
	ctx := context.Background()
	server, err := testdb.StartServer()
	check(err)
	defer server.Close()
	url := server.URL("postgres") // such as postgres://localhost/shop

	db, err := gorm.Open(postgres.Open(url))
	check(err)
	pool, err := db.DB()
	check(err)
	defer pool.Close()
	store, err := outbox.NewPostgres(pool, outbox.Config{})
	check(err)
	check(store.Migrate(ctx))
	check(db.AutoMigrate(&Order{}))

	order := outbox.Stream{Tenant: "acme", Type: "order", ID: "42"}
	placed := outbox.Raw{Type: "order.placed.v1", Payload: []byte(`{}`)}
	check(db.WithContext(ctx).Transaction(func(tx *gorm.DB) error {
		if err := tx.Create(&Order{ID: 42}).Error; err != nil {
			return err
		}
		_, err := store.Append(ctx, gormtx.From(tx), order, outbox.NewStream, placed)
		return err
	}))

	check(store.Fetch(ctx, []outbox.Span{{Stream: order}}, func(batch []outbox.Message) error {
		fmt.Println(batch[0].Stream, batch[0].Version, batch[0].Type)
		return nil
	}))
	// Output: acme/order/42 1 order.placed.v1
}
