package pgxtx

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/postrider/postrider/outbox"
)

const reconnectAfter = time.Second

// NewStore returns a store on pool. It does not connect or migrate, and closing
// it leaves the pool open.
//
// Idle readers hear of new messages on one connection beyond the pool's limit.
// Behind PgBouncer in transaction mode, set config.ListenURL to the server itself.
func NewStore(pool *pgxpool.Pool, config outbox.Config) (*outbox.Store, error) {
	if pool == nil {
		return nil, errors.New("pgxtx: the pool is nil")
	}
	if config.Listen == nil {
		config.Listen = func(ctx context.Context, channel string, wake func()) {
			for ctx.Err() == nil {
				listen(ctx, pool, channel, wake)
				select {
				case <-ctx.Done():
				case <-time.After(reconnectAfter):
				}
			}
		}
	}
	return outbox.NewPostgres(stdlib.OpenDBFromPool(pool), config)
}

// listen returns when its connection fails. Readers also poll, and report an outage themselves.
func listen(ctx context.Context, pool *pgxpool.Pool, channel string, wake func()) {
	pooled, err := pool.Acquire(ctx)
	if err != nil {
		return
	}
	conn := pooled.Hijack()
	defer conn.Close(ctx)
	_, err = conn.Exec(ctx, "LISTEN "+pgx.Identifier{channel}.Sanitize())
	for err == nil {
		if _, err = conn.WaitForNotification(ctx); err == nil {
			wake()
		}
	}
}
