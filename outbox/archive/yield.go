package archive

import (
	"context"
	"errors"
	"time"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

var errOvertaken = errors.New("another transaction appended to one of the streams meanwhile")

// yielding runs work in a transaction that gives way to live writers: it waits
// for a lock for less than the time after which PostgreSQL would pick the victim
// of a deadlock, and then starts again. work is told how often it has had to.
// prelude is SQL that PostgreSQL runs before the transaction takes a snapshot.
func yielding(ctx context.Context, db sqldb.DB, prelude string, work func(tx *sqldb.Tx, retries int) error) error {
	backoff := retry.Backoff{Min: 2 * time.Millisecond, Max: time.Second}
	for retries := 0; ; retries++ {
		err := db.Update(ctx, func(tx *sqldb.Tx) error {
			if tx.IsPostgres() {
				if _, err := tx.Exec(`SET LOCAL lock_timeout = '250ms';` + prelude); err != nil {
					return err
				}
			}
			if err := tx.Guard(time.Minute); err != nil {
				return err
			}
			return work(tx, retries)
		})
		if !sqldb.IsContention(err) && !errors.Is(err, errOvertaken) {
			return err
		}
		if !retry.Sleep(ctx, backoff.Delay(retries+1, nil)) {
			return errors.Join(ctx.Err(), err)
		}
	}
}

// breather is the pause that lets other writers in after a batch. On SQLite they
// poll for the one write lock, and would seldom find it free.
func breather(store *outbox.Store, batchStarted time.Time) time.Duration {
	if store.Dialect() == outbox.SQLite {
		return min(time.Since(batchStarted), 100*time.Millisecond)
	}
	return 0
}
