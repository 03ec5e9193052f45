package consumer

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sync/semaphore"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
)

const (
	// claimMargin is the time to record an effect's result before another process may repeat it.
	claimMargin = 10 * time.Second
	// recordGrace is how long a stopping consumer tries to record finished effects.
	recordGrace = 5 * time.Second
	// effectWindow is how many held messages are read at least, as some may need no effect.
	effectWindow = 16
	// effectPoll is how often a consumer with effects in flight looks for more, and
	// linger is how long a result waits for others to be recorded with.
	effectPoll, linger = 100 * time.Millisecond, 2 * time.Millisecond
	// claimsPerSlot times MaxEffects is the most effects that are claimed and not yet
	// recorded, and so the most that a crash repeats or delays.
	claimsPerSlot = 4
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

// runEffects keeps up to MaxEffects going until none is due or running. One round
// claims a batch of them, one from each lane, and another records their results.
// The batch is larger than MaxEffects only while effects prove to be quick.
func (c *Consumer) runEffects(ctx context.Context) (err error) {
	slots := semaphore.NewWeighted(int64(c.config.MaxEffects))
	finished := make(chan *item, claimsPerSlot*c.config.MaxEffects)
	var quick atomic.Int64
	for claimed := 0; ; {
		var batch []*item
		anyDue := false
		if room := min(c.config.MaxEffects+2*int(quick.Swap(0)), cap(finished)) - claimed; room > 0 {
			batch, anyDue, err = c.claimEffects(ctx, room)
		}
		for _, it := range batch {
			free := slots.TryAcquire(1)
			go func() {
				it.ran, it.settled, it.failure = true, false, errHandedBack
				if free || acquireBy(ctx, slots, it.claimedAt.Add(held.StartWithin)) {
					it.failure = c.runEffect(ctx, it)
					slots.Release(1)
				}
				if time.Since(it.claimedAt) < held.StartWithin/3 {
					quick.Add(1)
				}
				finished <- it
			}()
		}
		switch claimed += len(batch); {
		case anyDue && len(batch) == 0 && len(finished) == 0: // those needed no effect, and more may follow
		case claimed == 0:
			return err
		default:
			done := gather(finished, claimed)
			claimed -= len(done)
			c.recordEffects(ctx, done)
		}
	}
}

func acquireBy(ctx context.Context, slots *semaphore.Weighted, deadline time.Time) bool {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	return slots.Acquire(ctx, 1) == nil
}

// gather returns up to limit items that have finished, or do so shortly.
func gather(finished chan *item, limit int) (done []*item) {
	for wait := time.After(effectPoll); len(done) < limit; {
		select {
		case it := <-finished:
			if done = append(done, it); len(done) == 1 {
				wait = time.After(linger)
			}
		case <-wait:
			limit = len(done) + len(finished)
		}
	}
	return done
}

// claimEffects also reports whether any lane was due.
func (c *Consumer) claimEffects(ctx context.Context, limit int) (claimed []*item, anyDue bool, err error) {
	items, err := c.loadDue(ctx, limit, effectWindow)
	if err != nil || len(items) == 0 {
		return nil, false, err
	}
	for _, it := range items {
		it.mayRun = true
	}
	_, err = c.settle(ctx, items)
	return slices.DeleteFunc(items, func(it *item) bool { return !it.settled || it.claimedAt.IsZero() }), err == nil, err
}

func (c *Consumer) runEffect(ctx context.Context, it *item) error {
	key := uuid.NewSHA1(uuid.NameSpaceURL, []byte("postrider:"+c.config.Name+":"+it.ID)).String()
	call := it.calls[0]
	err := c.timed(ctx, it.Message, func(ctx context.Context) error { return call.effect(ctx, key, it.Message, call.event) })
	if err != nil && ctx.Err() != nil {
		return errHandedBack
	}
	return err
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
		_, err := c.settle(work, done)
		c.report(ctx, "record effects", err)
		if done = slices.DeleteFunc(done, func(it *item) bool { return it.settled }); len(done) == 0 || !retry.Sleep(work, retry.Outage.Delay(failures, nil)) {
			return
		}
	}
}

var errNoTime = outbox.Permanent(errors.New("the message has no time, so it cannot be placed before or after the consumer's Start"))

// queueEffect holds an item whose effect is next. A claim lasts until the effect
// must have ended, and so runs out by itself if this process dies.
func (r *round) queueEffect(l *lane, it *item, entry *held.Entry) {
	hold := held.Hold{Reason: held.Queued, Attempts: attemptsOf(entry)}
	switch {
	case it.OccurredAt.IsZero() && !r.effectsStart().IsZero():
		hold = r.holdFailed(errNoTime, 0)
	case it.mayRun:
		it.claim, it.claimedAt = r.now+(r.config.HandlerTimeout+claimMargin).Microseconds(), time.Now()
		hold.Reason, hold.Claim = held.Running, it.claim
	}
	r.hold(l, it, entry, hold)
}
