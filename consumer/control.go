package consumer

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/retry"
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
	err := sqldb.Of(store).WithTimeout(0).Update(ctx, func(tx *sqldb.Tx) error {
		if err := tx.Lock(string(held.Consumer(name))); err != nil {
			return err
		}
		changed, err := tx.Exec(`UPDATE postrider.consumers SET paused = $2 WHERE name = $1`, name, paused)
		if err == nil && changed == 0 {
			return ErrNoConsumer
		}
		return err
	})
	return ofConsumer(name, err)
}

func ofConsumer(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("consumer %q: %w", name, err)
}

// WaitFor returns once any process has applied a version of a stream, so that a
// caller can read its own write. If ctx ends first, the error says where the stream stands.
func (c *Consumer) WaitFor(ctx context.Context, stream outbox.Stream, version int64) error {
	var applied int64
	var reason string
	for tries := 1; ; tries++ {
		err := c.db.View(ctx, func(tx *sqldb.Tx) error {
			return tx.Row(`SELECT coalesce((SELECT version FROM postrider.applied WHERE consumer = $1 AND lane = $3), 0),
				coalesce((SELECT ', held as ' || reason FROM postrider.held WHERE owner = $2 AND lane = $3 ORDER BY version, id LIMIT 1), '')`,
				c.config.Name, string(c.owner), stream.String()).Scan(&applied, &reason)
		})
		if ctx.Err() == nil && (err != nil || applied >= version) {
			return c.named(err)
		}
		if !retry.Sleep(ctx, retry.Backoff{Min: 2 * time.Millisecond, Max: 100 * time.Millisecond}.Delay(tries, nil)) {
			return c.named(fmt.Errorf("stream %q is at version %d of %d%s: %w", stream, applied, version, reason, ctx.Err()))
		}
	}
}
