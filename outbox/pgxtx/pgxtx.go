// Package pgxtx puts the outbox on pgx: [NewStore] takes a pool, and [From] a transaction.
package pgxtx

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// From adapts tx for [outbox.Store.Append]. A pool or connection is not a pgx.Tx.
func From(tx pgx.Tx) outbox.Tx { return adapter{tx} }

type adapter struct{ tx pgx.Tx }

func (a adapter) Commit() error   { return a.tx.Commit(context.Background()) }
func (a adapter) Rollback() error { return a.tx.Rollback(context.Background()) }

func (a adapter) QueryRows(ctx context.Context, query string, args ...any) (sqldb.Rows, error) {
	result, err := a.tx.Query(ctx, query, args...)
	return rows{result}, err
}

type rows struct{ pgx.Rows }

func (r rows) Close() error {
	r.Rows.Close()
	return nil
}
