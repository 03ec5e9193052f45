package main

import (
	"context"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
)

// The report has its own view of each event, with only the fields that it needs.
type sale struct {
	Product string `json:"product"`
	Cents   int64  `json:"cents"`
}

func (sale) EventType() string { return "order.placed.v1" }

type refund sale

func (refund) EventType() string { return "order.refunded.v1" }

// ProductSales is a row of the report.
type ProductSales struct {
	Product string `db:"product" postrider:"key"`
	Orders  int64  `db:"orders"`
	Cents   int64  `db:"cents"`
}

var productSales = consumer.SharedTable[ProductSales]("product_sales")

var salesHandlers = []consumer.Handler{
	productSales.ProjectShared(
		func(_ outbox.Message, e sale) ProductSales { return ProductSales{Product: e.Product} },
		func(row *ProductSales, _ outbox.Message, e sale) error {
			row.Orders++
			row.Cents += e.Cents
			return nil
		}),
	productSales.ProjectShared(
		func(_ outbox.Message, e refund) ProductSales { return ProductSales{Product: e.Product} },
		func(row *ProductSales, _ outbox.Message, e refund) error {
			row.Cents -= e.Cents
			return nil
		}),
}

// NewSales returns the report's consumer, and creates its table if that is missing.
func NewSales(ctx context.Context, store *outbox.Store) (*consumer.Consumer, error) {
	sales, err := consumer.New(store, consumer.Config{Name: "sales", Handlers: salesHandlers, Archive: store})
	if err != nil {
		return nil, err
	}
	return sales, sales.Migrate(ctx)
}
