package consumer

import (
	"context"
	"database/sql"
	"errors"
	"regexp"
	"strings"
	"sync"
)

// Tx is the transaction that a batch is applied in. It is a *sql.Tx that a
// handler cannot end, since that would record messages that were never handled.
// It suits sqlc's DBTX, GORM's ConnPool and [outbox.Store.Append].
type Tx struct {
	tx *sql.Tx

	mu sync.Mutex
	// closers end the results that a handler may leave open, which would make the
	// connection useless to the handlers after it.
	closers []func() error
}

var errOwnedTx = errors.New("consumer: a handler cannot end the transaction; return nil to commit, or an error to roll back")

// Commit does nothing and returns an error.
func (*Tx) Commit() error { return errOwnedTx }

// Rollback does nothing and returns an error.
func (*Tx) Rollback() error { return errOwnedTx }

var transactionControl = regexp.MustCompile(`(?i)^\s*(BEGIN|START\s+TRANSACTION|COMMIT|END|ABORT|PREPARE\s+TRANSACTION|ROLLBACK(\s+WORK|\s+TRANSACTION)?\s*(;|$))($|[\s;])`)

// check refuses a statement that would end the transaction. It catches a habit, not a will.
func check(query string) error {
	last := strings.TrimRight(query, "; \t\r\n")
	last = strings.TrimSpace(last[strings.LastIndexByte(last, ';')+1:])
	if transactionControl.MatchString(query) || strings.EqualFold(last, "COMMIT") {
		return errOwnedTx
	}
	return nil
}

// ExecContext is that of [sql.Tx].
func (tx *Tx) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	if err := check(query); err != nil {
		return nil, err
	}
	return tx.tx.ExecContext(ctx, query, args...)
}

// QueryContext is that of [sql.Tx]. The rows are closed when the handler returns.
func (tx *Tx) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	if err := check(query); err != nil {
		return nil, err
	}
	rows, err := tx.tx.QueryContext(ctx, query, args...)
	if err == nil {
		tx.closeLater(rows.Close)
	}
	return rows, err
}

// QueryRowContext is that of [sql.Tx].
func (tx *Tx) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	if check(query) != nil {
		ended, cancel := context.WithCancel(ctx) // the only way to make a Row with an error
		cancel()
		ctx = ended
	}
	row := tx.tx.QueryRowContext(ctx, query, args...)
	tx.closeLater(func() error { return row.Scan() })
	return row
}

// PrepareContext is that of [sql.Tx].
func (tx *Tx) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	if err := check(query); err != nil {
		return nil, err
	}
	return tx.tx.PrepareContext(ctx, query)
}

// StmtContext is that of [sql.Tx].
func (tx *Tx) StmtContext(ctx context.Context, stmt *sql.Stmt) *sql.Stmt {
	return tx.tx.StmtContext(ctx, stmt)
}

func (tx *Tx) closeLater(closer func() error) {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	tx.closers = append(tx.closers, closer)
}

func (tx *Tx) closeResults() {
	tx.mu.Lock()
	defer tx.mu.Unlock()
	for _, closer := range tx.closers {
		_ = closer() // an error that matters fails the transaction too
	}
	tx.closers = nil
}
