package consumer

import (
	"context"
	"fmt"
	"time"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// waitPoll is how often WaitFor looks for what other processes have applied.
var waitPoll = retry.Backoff{Min: 10 * time.Millisecond, Max: 100 * time.Millisecond}

// WaitFor returns once any process has applied a version of a stream, so that a
// caller can read its own write. If ctx ends first, the error says where the stream stands.
func (c *Consumer) WaitFor(ctx context.Context, stream outbox.Stream, version int64) error {
	w := &waiter{stream.String(), version, newSignal()}
	c.waiters.Store(w, nil)
	defer c.waiters.Delete(w)
	var applied int64
	var reason string
	for tries := 1; ; tries++ {
		err := c.db.View(ctx, func(tx *sqldb.Tx) error {
			return tx.Row(`SELECT coalesce((SELECT version FROM postrider.applied WHERE consumer = $1 AND lane = $3), 0),
				coalesce((SELECT ', held as ' || reason FROM postrider.held WHERE owner = $2 AND lane = $3 ORDER BY version, id LIMIT 1), '')`,
				c.config.Name, string(c.owner), w.lane).Scan(&applied, &reason)
		})
		if ctx.Err() == nil && (err != nil || applied >= version) {
			return c.named(err)
		}
		select {
		case <-w.applied:
			return nil
		case <-time.After(waitPoll.Delay(tries, nil)):
		case <-ctx.Done():
			return c.named(fmt.Errorf("stream %q is at version %d of %d%s: %w", stream, applied, version, reason, ctx.Err()))
		}
	}
}

// A waiter is a call of WaitFor.
type waiter struct {
	lane    string
	version int64
	applied signal
}

// tellWaiters spares those in this process the wait for their next look.
func (r *round) tellWaiters() {
	for key := range r.waiters.Range {
		w := key.(*waiter)
		if l := r.lanes[w.lane]; l != nil && l.version >= w.version {
			w.applied.send()
		}
	}
}
