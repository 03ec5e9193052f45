package consumer

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/google/uuid"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
)

const (
	// claimMargin is the time to record an effect's result before another process may repeat it.
	claimMargin = 10 * time.Second
	// recordGrace is how long a stopping consumer tries to record finished effects.
	recordGrace = 5 * time.Second
	// effectWindow is how far a lane is read for messages that need no effect.
	effectWindow = 16
	// effectPoll is how often a consumer with effects in flight looks for more.
	effectPoll = 100 * time.Millisecond
)

func (c *Consumer) effectsStart() time.Time {
	if !c.config.Start.now {
		return c.config.Start.at
	}
	return *cmp.Or(c.startedAt.Load(), &c.createdAt)
}

// passesOver reports whether m is something that no effect should run for.
func (c *Consumer) passesOver(m *outbox.Message) bool {
	return m.Baseline || m.Erased || c.beforeStart(m)
}

func (c *Consumer) beforeStart(m *outbox.Message) bool {
	return !m.OccurredAt.IsZero() && m.OccurredAt.Before(c.effectsStart())
}

// runEffects keeps up to MaxEffects going until none is due or running. Each is
// claimed in one round, and its own result is recorded in another.
func (c *Consumer) runEffects(ctx context.Context) (err error) {
	finished := make(chan *item, c.config.MaxEffects)
	for running := 0; ; {
		more := false
		if running < c.config.MaxEffects {
			var claimed []*item
			claimed, more, err = c.claimEffects(ctx, c.config.MaxEffects-running)
			running += len(claimed)
			for _, it := range claimed {
				go func() {
					c.runEffect(ctx, it)
					finished <- it
				}()
			}
		}
		if running == 0 && !more {
			return err
		}
		var done []*item
		if !more || running == c.config.MaxEffects {
			select {
			case it := <-finished:
				done = append(done, it)
			case <-time.After(effectPoll):
			}
		}
		for len(finished) > 0 {
			done = append(done, <-finished)
		}
		running -= len(done)
		c.recordEffects(ctx, done)
	}
}

// claimEffects also reports whether any lane was due.
func (c *Consumer) claimEffects(ctx context.Context, limit int) (claimed []*item, anyDue bool, err error) {
	lanes, err := c.dueLanes(ctx, limit)
	if err != nil || len(lanes) == 0 {
		return nil, false, err
	}
	items, err := c.loadHeld(ctx, lanes, len(lanes)*effectWindow)
	if err != nil || len(items) == 0 {
		return nil, false, err
	}
	for _, it := range items {
		it.mayRun = true
	}
	err = c.isolate(ctx, items, func(r *round) { claimed = append(claimed, r.claimed...) })
	return claimed, err == nil, err
}

func (c *Consumer) runEffect(ctx context.Context, it *item) {
	key := uuid.NewSHA1(uuid.NameSpaceURL, []byte("postrider:"+c.config.Name+":"+it.ID)).String()
	call := it.calls[0]
	it.failure = c.traced(ctx, it, func(ctx context.Context) error { return call.effect(ctx, key, it.Message, call.event) })
	if it.failure != nil && ctx.Err() != nil {
		it.failure = errShutdown
	}
	it.mayRun, it.ran, it.settled = false, true, false
}

// recordEffects keeps trying, since a result that is lost means an effect repeated.
func (c *Consumer) recordEffects(ctx context.Context, done []*item) {
	if len(done) == 0 {
		return
	}
	work, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		retry.Sleep(work, recordGrace)
		cancel()
	})()
	for failures := 1; ; failures++ {
		err := c.isolate(work, done, func(*round) {})
		c.report(ctx, "record effects", err)
		if done = slices.DeleteFunc(done, func(it *item) bool { return it.settled }); len(done) == 0 || !retry.Sleep(work, retry.Outage.Delay(failures, nil)) {
			return
		}
	}
}
