package main

import (
	"context"
	"fmt"
	"strconv"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/pgxtx"
)

type OrderPlaced struct {
	Customer string `json:"customer"`
	Product  string `json:"product"`
	Cents    int64  `json:"cents"`
}

func (OrderPlaced) EventType() string { return "order.placed.v1" }

type OrderRefunded struct {
	Product string `json:"product"`
	Cents   int64  `json:"cents"`
}

func (OrderRefunded) EventType() string { return "order.refunded.v1" }

const ordersTable = `CREATE TABLE IF NOT EXISTS orders (
	id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
	customer text NOT NULL,
	product  text NOT NULL,
	cents    bigint NOT NULL CHECK (cents > 0),
	refunded boolean NOT NULL DEFAULT false
)`

// A Shop takes the commands.
type Shop struct {
	pool  *pgxpool.Pool
	store *outbox.Store
}

// OpenShop creates the tables that are missing.
func OpenShop(ctx context.Context, pool *pgxpool.Pool) (*Shop, error) {
	store, err := pgxtx.NewStore(pool, outbox.Config{})
	if err != nil {
		return nil, err
	}
	if err := store.Migrate(ctx); err != nil {
		return nil, err
	}
	_, err = pool.Exec(ctx, ordersTable)
	return &Shop{pool, store}, err
}

func orderStream(id int64) outbox.Stream {
	return outbox.Stream{Type: "order", ID: strconv.FormatInt(id, 10)}
}

// Place commits an order and its event, or neither.
func (s *Shop) Place(ctx context.Context, customer, product string, cents int64) (id int64, err error) {
	err = pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		const insert = `INSERT INTO orders (customer, product, cents) VALUES ($1, $2, $3) RETURNING id`
		if err := tx.QueryRow(ctx, insert, customer, product, cents).Scan(&id); err != nil {
			return err
		}
		_, err := s.store.Append(ctx, pgxtx.From(tx), orderStream(id), outbox.NewStream, OrderPlaced{customer, product, cents})
		return err
	})
	return id, err
}

// Refund returns the order's new version.
func (s *Shop) Refund(ctx context.Context, id int64) (version int64, err error) {
	err = pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		const update = `UPDATE orders SET refunded = true WHERE id = $1 AND NOT refunded RETURNING product, cents`
		var event OrderRefunded
		if err := tx.QueryRow(ctx, update, id).Scan(&event.Product, &event.Cents); err != nil {
			return fmt.Errorf("refund order %d: %w", id, err)
		}
		version, err = s.store.Append(ctx, pgxtx.From(tx), orderStream(id), outbox.AnyVersion, event)
		return err
	})
	return version, err
}
