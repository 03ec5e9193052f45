package consumer

import (
	"context"
	"database/sql"
	"errors"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// Tx is the transaction that a batch is applied in. It is a *sql.Tx that a
// handler cannot end, since that would record messages that were never handled.
// It suits sqlc's DBTX, GORM's ConnPool and [outbox.Store.Append].
type Tx struct {
	statements
}

type statements interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
	PrepareContext(ctx context.Context, query string) (*sql.Stmt, error)
	StmtContext(ctx context.Context, stmt *sql.Stmt) *sql.Stmt
}

var errOwnedTx = errors.New("consumer: a handler cannot end the transaction; return nil to commit, or an error to roll back")

// Commit does nothing and returns an error.
func (*Tx) Commit() error { return errOwnedTx }

// Rollback does nothing and returns an error.
func (*Tx) Rollback() error { return errOwnedTx }

// runTransactional calls the transactional handlers, and stops at the first failure.
func (r *round) runTransactional(ctx context.Context) error {
	tx := &Tx{r.tx.SQL}
	for _, it := range r.applying {
		for _, call := range it.calls {
			if call.inTx == nil {
				continue
			}
			if err := r.traced(ctx, it, func(ctx context.Context) error { return call.inTx(ctx, tx, it.Message, call.event) }); err != nil {
				return r.blameHandler(ctx, it, err)
			}
		}
	}
	return nil
}

// blameHandler charges err to the message, unless it is not the message's doing.
func (r *round) blameHandler(ctx context.Context, it *item, err error) error {
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, errTimeout), errors.Is(err, errPanic), errors.Is(err, context.DeadlineExceeded), outbox.IsPermanent(err):
		r.tx.Abort() // the handler may still be using it
	case sqldb.IsAborted(err):
		return badData{err} // an earlier handler may have swallowed the real error
	case sqldb.IsUnavailable(err):
		err = outbox.Unavailable(err, 0)
	case sqldb.State(err) == "":
		// Drivers report a broken connection as plain network errors, which a handler
		// could also get elsewhere. So ask the connection itself.
		if _, lost := r.tx.Exec(`SELECT 1`); lost != nil && !sqldb.IsAborted(lost) {
			err = outbox.Unavailable(err, 0)
		}
	}
	it.failure = err
	return errBlamed
}
