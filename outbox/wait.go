package outbox

import (
	"context"
	"time"
)

const (
	// maxLinger is the longest that a busy reader lets messages gather.
	maxLinger = 20 * time.Millisecond
	// askAfter is the shortest sleep that is worth asking for notifications. A
	// busy log is never quiet so long, and so its writers pay for none.
	askAfter = 10 * time.Millisecond
	// busyAfter is how many messages must follow a first batch, with no empty read
	// between, to end the notifications. Until then they slow the writers.
	busyAfter = 3
)

type idleState struct {
	lastCount  int
	streak     int // messages since the first batch after an empty one
	full       bool
	sleep      time.Duration
	askedUntil time.Time
	woken      chan struct{}
}

func (s *idleState) observe(batch Batch) {
	if s.lastCount > 0 {
		s.streak += len(batch.Messages)
	}
	s.lastCount, s.full = len(batch.Messages), batch.Full
	if s.lastCount == 0 {
		s.streak = 0
		return
	}
	s.sleep = min(time.Duration(s.lastCount)*time.Millisecond, maxLinger)
}

// Wait returns when Next is worth calling again, or with ctx's error.
//
// After a full batch that is at once. After a smaller one it lingers, so that a
// busy log is read in batches. After an empty one it sleeps four times longer
// each time, up to PollInterval, unless an append wakes it. The short sleeps
// catch a transaction that appended before the reader asked to be woken.
func (r *Reader) Wait(ctx context.Context) error {
	idle := &r.idle
	if idle.streak >= busyAfter && time.Until(idle.askedUntil) > 0 {
		// Every reader sees the same log, so the others are awake too.
		idle.askedUntil = time.Time{}
		r.hint(ctx, `SELECT setval('postrider.wake_until', 1)`)
	}
	if idle.full {
		return ctx.Err()
	}
	var woken chan struct{}
	if idle.lastCount == 0 {
		idle.sleep = min(max(4*idle.sleep, time.Millisecond), r.config.PollInterval)
		if idle.sleep >= askAfter && r.store.config.Listen != nil {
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

// askToBeWoken moves the time until which appends notify, but never back,
// since other readers may be asleep.
func (r *Reader) askToBeWoken(ctx context.Context) {
	idle := &r.idle
	if idle.woken == nil {
		idle.woken = r.store.waker.subscribe(r.store.config.Listen, r.db.Schema+"_appended")
	}
	if time.Until(idle.askedUntil) >= idle.sleep {
		return
	}
	span := 4 * idle.sleep
	until := time.Now().Add(span)
	if r.hint(ctx, `SELECT setval('postrider.wake_until', greatest(last_value, {now} + $1)) FROM postrider.wake_until`, span.Microseconds()) {
		idle.askedUntil = until
	}
}

// hint may fail: polling goes on, and the next read reports an outage.
func (r *Reader) hint(ctx context.Context, statement string, args ...any) (given bool) {
	_, err := r.db.Exec(ctx, statement, args...)
	return err == nil
}

// Close releases the reader's share of the listening connection.
func (r *Reader) Close() {
	if r.idle.woken != nil {
		r.store.waker.unsubscribe(r.idle.woken)
		r.idle.woken = nil
	}
}
