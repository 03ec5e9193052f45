package sqldb

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"math"
	"time"
)

// Tx runs translated statements in one transaction, under the context that
// began it. Every statement of ours runs in a transaction: outside one, lib/pq
// is unsafe behind a transaction pooler and may run a statement twice.
type Tx struct {
	DB
	SQL *sql.Tx

	ctx      context.Context
	abort    context.CancelCauseFunc
	watchdog *time.Timer
}

var errNoAnswer = errors.New("the database did not answer in time")

// Update runs fn in a READ COMMITTED transaction, and commits if it returns nil.
func (db DB) Update(ctx context.Context, fn func(*Tx) error) error {
	return db.run(ctx, sql.TxOptions{Isolation: sql.LevelReadCommitted}, fn)
}

// View is Update for a transaction that only reads.
func (db DB) View(ctx context.Context, fn func(*Tx) error) error {
	return db.run(ctx, sql.TxOptions{Isolation: sql.LevelReadCommitted, ReadOnly: true}, fn)
}

// Snapshot is View with one snapshot for all of its statements.
func (db DB) Snapshot(ctx context.Context, fn func(*Tx) error) error {
	return db.run(ctx, sql.TxOptions{Isolation: sql.LevelRepeatableRead, ReadOnly: true}, fn)
}

// Survey is Snapshot for statements that the planner may take for costly. It keeps
// PostgreSQL from compiling them, which takes far longer than running them.
func (db DB) Survey(ctx context.Context, fn func(*Tx) error) error {
	return db.Snapshot(ctx, func(tx *Tx) error {
		if tx.IsPostgres() {
			if _, err := tx.Exec(`SET LOCAL jit = off`); err != nil {
				return err
			}
		}
		return fn(tx)
	})
}

// Exec runs one statement in a transaction of its own and counts the rows it changed.
func (db DB) Exec(ctx context.Context, query string, args ...any) (changed int64, err error) {
	err = db.Update(ctx, func(tx *Tx) (err error) {
		changed, err = tx.Exec(query, args...)
		return err
	})
	return changed, err
}

func (db DB) run(parent context.Context, options sql.TxOptions, fn func(*Tx) error) (err error) {
	ctx, abort := context.WithCancelCause(parent)
	defer abort(nil)
	tx := &Tx{DB: db, ctx: ctx, abort: abort}
	tx.watchdog = time.AfterFunc(math.MaxInt64, func() { abort(errNoAnswer) })
	defer func() {
		tx.watchdog.Stop()
		if err != nil && errors.Is(context.Cause(ctx), errNoAnswer) {
			err = errNoAnswer
		}
	}()

	conn, err := tx.begin(&options)
	if err != nil {
		return err
	}
	defer func() {
		tx.watch()
		_ = tx.SQL.Rollback() // does nothing after a commit
		release(conn, err)
	}()
	if err = fn(tx); err != nil {
		return err
	}
	tx.watch()
	return tx.SQL.Commit()
}

func (tx *Tx) begin(options *sql.TxOptions) (*sql.Conn, error) {
	if !tx.IsPostgres() {
		options.Isolation = sql.LevelDefault // which is serializable
	}
	tx.watch()
	// After a server restart, each pooled connection fails once.
	for stale := tx.Pool.Stats().Idle; ; stale-- {
		conn, err := tx.Pool.Conn(tx.ctx)
		if err != nil {
			return nil, err
		}
		if tx.SQL, err = conn.BeginTx(tx.ctx, options); err == nil {
			return conn, nil
		}
		release(conn, err)
		if stale <= 0 || !errors.Is(err, driver.ErrBadConn) {
			return nil, err
		}
	}
}

// release drops a connection to a demoted primary, so that the next one can
// find the new primary.
func release(conn *sql.Conn, err error) {
	if isReadOnly(err) {
		_ = conn.Raw(func(any) error { return driver.ErrBadConn })
	}
	_ = conn.Close()
}

func (tx *Tx) watch() {
	if tx.Timeout > 0 {
		tx.watchdog.Reset(tx.Timeout)
	}
}

// Abort ends the transaction from any goroutine, even during a statement.
func (tx *Tx) Abort() { tx.abort(nil) }

// Exec runs a statement and counts the rows it changed.
func (tx *Tx) Exec(query string, args ...any) (int64, error) {
	tx.watch()
	defer tx.watchdog.Stop()
	query, args = tx.Bind(query, args...)
	result, err := tx.SQL.ExecContext(tx.ctx, query, args...)
	if err != nil {
		return 0, Explain(err)
	}
	return result.RowsAffected()
}

// Query calls each for every row of a statement's result.
func (tx *Tx) Query(each func(*sql.Rows) error, query string, args ...any) error {
	tx.watch()
	defer tx.watchdog.Stop()
	query, args = tx.Bind(query, args...)
	rows, err := tx.SQL.QueryContext(tx.ctx, query, args...)
	if err != nil {
		return Explain(err)
	}
	defer rows.Close()
	for rows.Next() {
		if err := each(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}

// Row is a statement that has yet to run and that returns one row.
type Row struct {
	tx    *Tx
	query string
	args  []any
}

// Row prepares to read one row.
func (tx *Tx) Row(query string, args ...any) Row { return Row{tx, query, args} }

// Scan runs the statement. It returns sql.ErrNoRows if there is no row.
func (r Row) Scan(dest ...any) error {
	found := false
	err := r.tx.Query(func(rows *sql.Rows) error {
		found = true
		return rows.Scan(dest...)
	}, r.query, r.args...)
	if err == nil && !found {
		return sql.ErrNoRows
	}
	return err
}

// Column returns the values of a statement's only column.
func (tx *Tx) Column[T any](query string, args ...any) ([]T, error) {
	var values []T
	err := tx.Query(func(rows *sql.Rows) error {
		var value T
		err := rows.Scan(&value)
		values = append(values, value)
		return err
	}, query, args...)
	return values, err
}

// Guard prepares a transaction that takes locks and whose commit will be relied
// on: the commit is flushed, and if this process freezes for longer than idle,
// the server ends the transaction and frees the locks.
func (tx *Tx) Guard(idle time.Duration) error {
	if !tx.IsPostgres() {
		return nil
	}
	// With no arguments, this costs one round trip.
	_, err := tx.Exec(fmt.Sprintf(`SELECT set_config('idle_in_transaction_session_timeout', '%d', true),
		set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_custom_plan', true),
		CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'local', true) END`,
		min(idle.Milliseconds(), math.MaxInt32)))
	return err
}

// Lock waits for the named lock and keeps it until the transaction ends. SQLite
// has one writer, and so needs none.
func (tx *Tx) Lock(name string) error { return tx.lock("pg_advisory_xact_lock", name) }

// LockShared is Lock for any number of holders, who exclude only those of Lock.
func (tx *Tx) LockShared(name string) error { return tx.lock("pg_advisory_xact_lock_shared", name) }

func (tx *Tx) lock(function, name string) error {
	if !tx.IsPostgres() {
		return nil
	}
	_, err := tx.Exec(fmt.Sprintf("SELECT %s(%d)", function, tx.LockKey(name)))
	return err
}
