package gormtx_test

import (
	"context"
	"log"

	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/gormtx"
)

// This needs a server.
func ExampleFrom() {
	ctx := context.Background()
	db, err := gorm.Open(postgres.Open("postgres://localhost/shop"))
	if err != nil {
		log.Fatal(err)
	}
	pool, err := db.DB()
	if err != nil {
		log.Fatal(err)
	}
	store, err := outbox.NewPostgres(pool, outbox.Config{})
	if err != nil {
		log.Fatal(err)
	}
	err = db.WithContext(ctx).Transaction(func(tx *gorm.DB) error {
		if err := tx.Table("orders").Where("id = 42").Update("paid", true).Error; err != nil {
			return err
		}
		paid := outbox.Raw{Type: "order.paid.v1", Payload: []byte(`{}`)}
		_, err := store.Append(ctx, gormtx.From(tx), outbox.Stream{Type: "order", ID: "42"}, outbox.AnyVersion, paid)
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
}
