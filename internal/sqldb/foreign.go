package sqldb

import (
	"context"
	"database/sql"
	"errors"
)

// ErrNotTransaction reports a pool or connection given in place of a transaction.
var ErrNotTransaction = errors.New("this is not a transaction, so its events could outlive a rolled-back change")

// Rows is what database/sql's rows and pgx's have in common.
type Rows interface {
	Next() bool
	Scan(dest ...any) error
	Err() error
	Close() error
}

// A Querier is a caller's transaction, from whatever library.
type Querier interface {
	QueryRows(ctx context.Context, query string, args ...any) (Rows, error)
}

type standardTx interface {
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

// QueryIn runs a statement in a caller's transaction, and calls each for every row.
func (db DB) QueryIn(ctx context.Context, tx interface{ Commit() error }, each func(Rows) error, query string, args ...any) error {
	query, args = db.Bind(query, args...)
	var rows Rows
	var err error
	switch tx := tx.(type) {
	case Querier:
		rows, err = tx.QueryRows(ctx, query, args...)
	case standardTx:
		rows, err = tx.QueryContext(ctx, query, args...) //nolint:rowserrcheck // checked below, through the interface
	default:
		err = ErrNotTransaction
	}
	if err != nil {
		return Explain(err)
	}
	defer rows.Close()
	for rows.Next() {
		if err := each(rows); err != nil {
			return err
		}
	}
	return Explain(rows.Err())
}

// Into returns a row callback that scans into dest.
func Into(dest ...any) func(Rows) error {
	return func(rows Rows) error { return rows.Scan(dest...) }
}
