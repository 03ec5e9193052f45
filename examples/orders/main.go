// Orders is the program of docs/tutorial.md: a shop on pgx, and a sales report
// that is projected from its events.
//
//	go run ./examples/orders postgres://localhost/shop
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/relay"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: orders postgres://…")
	}
	if err := run(context.Background(), os.Args[1], os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, databaseURL string, out io.Writer) error {
	pool, err := pgxpool.New(ctx, databaseURL)
	if err != nil {
		return err
	}
	defer pool.Close()
	shop, err := OpenShop(ctx, pool)
	if err != nil {
		return err
	}
	sales, err := NewSales(ctx, shop.store)
	if err != nil {
		return err
	}

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		return sales.Run(ctx, relay.Source(shop.store, relay.Config{}, relay.Route{Name: "sales"}))
	})
	group.Go(func() error {
		defer stop()
		if err := trade(ctx, shop, sales); err != nil {
			return err
		}
		return report(ctx, pool, sales, out)
	})
	return group.Wait()
}

// trade sells two teapots and refunds one, and waits until the report knows.
func trade(ctx context.Context, shop *Shop, sales *consumer.Consumer) error {
	kept, err := shop.Place(ctx, "customer-1", "teapot", 2400)
	if err != nil {
		return err
	}
	returned, err := shop.Place(ctx, "customer-2", "teapot", 1900)
	if err != nil {
		return err
	}
	version, err := shop.Refund(ctx, returned)
	if err != nil {
		return err
	}
	if err := sales.WaitFor(ctx, orderStream(kept), 1); err != nil {
		return err
	}
	return sales.WaitFor(ctx, orderStream(returned), version)
}

// report corrects the table from history, and prints it.
func report(ctx context.Context, pool *pgxpool.Pool, sales *consumer.Consumer, out io.Writer) error {
	rebuild, err := sales.Rebuild(ctx, consumer.RebuildOptions{Accept: true})
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "events folded again: %d, rows corrected: %d\n", rebuild.Done, rebuild.Differences())

	rows, _ := pool.Query(ctx, `SELECT product, orders, cents FROM product_sales ORDER BY product`)
	products, err := pgx.CollectRows(rows, pgx.RowToStructByName[ProductSales])
	for _, p := range products {
		fmt.Fprintf(out, "%s: %d orders, %d cents\n", p.Product, p.Orders, p.Cents)
	}
	return err
}
