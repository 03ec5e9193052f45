package consumer

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/telemetry"
	"github.com/postrider/postrider/outbox"
)

var (
	errPanic      = errors.New("the handler panicked")
	errTimeout    = errors.New("the handler timed out")
	errHandedBack = errors.New("the effect was not started, or the process stopped during it")
	errDiverged   = outbox.Permanent(errors.New("the source has diverged: another event was applied at this version"))
)

// holdFailed turns a failure into a retry or a dead letter.
func (c *Consumer) holdFailed(err error, attempts int) held.Hold {
	hold := held.Hold{Reason: held.Retry, Err: err, Attempts: attempts + 1}
	backoff := retry.Backoff{Min: c.config.MinBackoff, Max: c.config.MaxBackoff}
	hold.Delay = backoff.Delay(hold.Attempts, err)
	switch {
	case errors.Is(err, errHandedBack):
		return held.Hold{Reason: held.Queued, Attempts: attempts}
	case retry.IsOutage(err) && !outbox.IsPermanent(err):
		hold.Attempts = attempts
	case outbox.IsPermanent(err) || hold.Attempts >= c.config.MaxAttempts:
		hold.Reason, hold.Delay = held.Dead, held.Never
	}
	return hold
}

// failureClass is all that logs say of a failure, since its text may quote the payload.
func failureClass(err error) string {
	switch {
	case errors.Is(err, errDiverged):
		return "diverged"
	case outbox.IsPermanent(err):
		return "permanent"
	case retry.IsOutage(err):
		return "unavailable"
	case errors.Is(err, errPanic):
		return "panic"
	case errors.Is(err, errTimeout):
		return "timeout"
	}
	return "error"
}

// recovered runs users' code, and returns a panic as an error.
func recovered(run func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("%w: %v\n\n%s", errPanic, value, debug.Stack())
		}
	}()
	return run()
}

// lateGrace is how long a handler gets to return once its context has ended.
const lateGrace = time.Second

// timed runs a handler under the time-out, and leaves behind one that ignores it.
// The call joins the trace of the command that appended m.
func (c *Consumer) timed(ctx context.Context, m *outbox.Message, run func(context.Context) error) (err error) {
	ctx, done := telemetry.Process(ctx, c.config.Name, m)
	defer func() { done(err) }()
	ctx, cancel := context.WithTimeoutCause(ctx, c.config.HandlerTimeout, errTimeout)
	defer cancel()
	result := make(chan error, 1)
	go func() { result <- recovered(func() error { return run(ctx) }) }()
	select {
	case err = <-result:
	case <-ctx.Done():
		select {
		case err = <-result:
		case <-time.After(lateGrace):
			err = ctx.Err()
		}
	}
	if err != nil && errors.Is(context.Cause(ctx), errTimeout) {
		return fmt.Errorf("%w after %s", errTimeout, c.config.HandlerTimeout)
	}
	return err
}
