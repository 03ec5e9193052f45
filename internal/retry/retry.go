// Package retry is the one backoff policy, and the loop in which a source
// offers a batch to a sink.
package retry

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/postrider/postrider/outbox"
)

// Backoff doubles from Min to Max. It keeps no state, because attempt counts
// live in the database.
type Backoff struct{ Min, Max time.Duration }

// Outage paces retries while a database or broker is away.
var Outage = Backoff{Min: 50 * time.Millisecond, Max: 5 * time.Second}

// Delay returns the wait after the given number of failures in a row: a random
// time in the upper half of the step, or longer if cause asks for that.
func (b Backoff) Delay(failures int, cause error) time.Duration {
	step := b.Min
	for ; failures > 1 && step < b.Max; failures-- {
		step *= 2
	}
	step = min(step, b.Max)
	delay := step - rand.N(step/2+1)
	if outage, ok := errors.AsType[*outbox.UnavailableError](cause); ok {
		return max(delay, outage.RetryAfter)
	}
	return delay
}

// IsOutage reports whether err was marked by [outbox.Unavailable].
func IsOutage(err error) bool {
	_, ok := errors.AsType[*outbox.UnavailableError](err)
	return ok
}

// Sleep waits for d, and reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// Deliver offers batch to sink, and again whatever it did not accept, in the
// same order. It returns nil once all is accepted, or else ctx's error.
func Deliver(ctx context.Context, sink outbox.Sink, batch []outbox.Message) error {
	for failures := 1; len(batch) > 0; failures++ {
		var rest []outbox.Message
		var cause error
		for i, err := range sink.Publish(ctx, batch) {
			if err != nil {
				rest, cause = append(rest, batch[i]), err
			}
		}
		if batch = rest; cause != nil && !Sleep(ctx, Outage.Delay(failures, cause)) {
			return ctx.Err()
		}
	}
	return nil
}
