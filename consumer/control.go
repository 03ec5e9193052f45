package consumer

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

var (
	// ErrPaused is why a paused consumer is unavailable.
	ErrPaused = errors.New("it is paused")
	// ErrNoConsumer reports a name under which no consumer has run on this store.
	ErrNoConsumer = errors.New("there is no such consumer")
)

// Pause stops a consumer in all of its processes. Once it returns, nothing more
// is applied and no effect starts. Messages wait at their source.
func Pause(ctx context.Context, store *outbox.Store, name string) error {
	return setPaused(ctx, store, name, true)
}

// Resume undoes [Pause].
func Resume(ctx context.Context, store *outbox.Store, name string) error {
	return setPaused(ctx, store, name, false)
}

func setPaused(ctx context.Context, store *outbox.Store, name string, paused bool) error {
	owner, claims := string(held.Consumer(name)), false
	err := sqldb.Of(store).WithTimeout(0).Update(ctx, func(tx *sqldb.Tx) error {
		if err := tx.Lock(owner); err != nil {
			return err
		}
		err := tx.Row(`UPDATE postrider.consumers SET paused = $2 WHERE name = $1
			RETURNING EXISTS (SELECT 1 FROM postrider.held WHERE owner = $3 AND reason = 'running')`, name, paused, owner).Scan(&claims)
		if errors.Is(err, sql.ErrNoRows) {
			return ErrNoConsumer
		}
		return err
	})
	if err == nil && paused && claims {
		time.Sleep(held.StartWithin) // by when each claimed effect has started or never will
	}
	return ofConsumer(name, err)
}
