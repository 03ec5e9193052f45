package main

import (
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/contracttest"
)

func TestContractOrdersToSales(t *testing.T) {
	ctx := t.Context()
	pool, err := pgxpool.New(ctx, contracttest.NewPostgres(t, serverURL(t)))
	require.NoError(t, err)
	defer pool.Close()
	shop, err := OpenShop(ctx, pool)
	require.NoError(t, err)

	messages := contracttest.Capture(t, shop.store, func() error {
		id, err := shop.Place(ctx, "customer-1", "teapot", 2400)
		if err == nil {
			_, err = shop.Refund(ctx, id)
		}
		return err
	})
	contracttest.Expect(t, messages, "order.placed.v1", "order.refunded.v1")
	contracttest.Bind(t, messages, salesHandlers...)
	contracttest.Matrix{NewConsumer: NewSales}.Run(t, messages)
}
