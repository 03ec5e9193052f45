package outbox

import (
	"context"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
)

const (
	// maxLinger is the longest that a busy reader lets messages gather.
	maxLinger = 20 * time.Millisecond
	// askAfter is the shortest sleep that is worth asking for notifications. A
	// busy log is never quiet so long, and so its writers pay for none.
	askAfter = 10 * time.Millisecond
)

type idleState struct {
	lastCount  int
	full       bool
	sleep      time.Duration
	askedUntil time.Time
	woken      chan struct{}
}

func (s *idleState) observe(batch Batch) {
	s.lastCount, s.full = len(batch.Messages), batch.Full
	if s.lastCount > 0 {
		s.sleep = min(time.Duration(s.lastCount)*time.Millisecond, maxLinger)
	}
}

// Wait returns when Next is worth calling again, or with ctx's error.
//
// After a full batch that is at once. After a smaller one it lingers, so that a
// busy log is read in batches. After an empty one it sleeps four times longer
// each time, up to PollInterval, unless an append wakes it. The short sleeps
// catch a transaction that appended before the reader asked to be woken.
func (r *Reader) Wait(ctx context.Context) error {
	idle := &r.idle
	if idle.full {
		return ctx.Err()
	}
	var woken chan struct{}
	if idle.lastCount == 0 {
		idle.sleep = min(max(4*idle.sleep, time.Millisecond), r.config.PollInterval)
		if idle.sleep >= askAfter && r.store.config.ListenURL != "" {
			r.askToBeWoken(ctx)
		}
		woken = idle.woken
	}
	select {
	case <-ctx.Done():
	case <-woken:
	case <-time.After(idle.sleep):
	}
	return ctx.Err()
}

// askToBeWoken moves the time until which appends notify. It is never moved
// back, since other readers may be asleep; it lapses once all of them are busy.
func (r *Reader) askToBeWoken(ctx context.Context) {
	idle := &r.idle
	if idle.woken == nil {
		idle.woken = r.store.waker.subscribe(r.store.config.ListenURL, r.db.Schema+"_appended")
	}
	if time.Until(idle.askedUntil) >= idle.sleep {
		return
	}
	span := 4 * idle.sleep
	idle.askedUntil = time.Now().Add(span)
	// This is only a hint. If the database is away, the next read reports it.
	_ = r.db.Update(ctx, func(tx *sqldb.Tx) error {
		_, err := tx.Exec(`SELECT setval('postrider.wake_until', greatest(last_value, {now} + $1)) FROM postrider.wake_until`,
			span.Microseconds())
		return err
	})
}

// Close releases the reader's share of the listening connection.
func (r *Reader) Close() {
	if r.idle.woken != nil {
		r.store.waker.unsubscribe(r.idle.woken)
		r.idle.woken = nil
	}
}
