package outbox

import (
	"context"
	"errors"
	"slices"
	"time"
)

// A Sink takes batches of messages. Brokers and consumers are sinks.
type Sink interface {
	// Publish returns nil if it durably accepted the whole batch. Otherwise it
	// returns one entry for each message:
	//
	//   - nil: durably accepted.
	//   - [Permanent]: the sink will never take this message.
	//   - [Unavailable]: the sink, or the message's destination, is out of service.
	//   - any other error: this message failed, and may succeed later.
	//
	// It returns soon after ctx ends, and keeps no reference to the slice. It
	// need not retry or order: unless it is an [OrderedSink], the relay gives it
	// at most one message of a stream at a time.
	Publish(ctx context.Context, batch []Message) []error
}

// An OrderedSink can take many messages of a stream in one batch.
type OrderedSink interface {
	Sink
	// KeepsOrder promises that the sink accepts each stream's messages in the
	// order given, and none that follows one it did not accept.
	KeepsOrder() bool
}

// SinkFunc makes a [Sink] of a function.
type SinkFunc func(ctx context.Context, batch []Message) []error

// Publish calls f.
func (f SinkFunc) Publish(ctx context.Context, batch []Message) []error { return f(ctx, batch) }

// A Source feeds a sink, usually from a broker.
type Source interface {
	// Deliver passes batches to sink until ctx ends, and then returns nil. It
	// acknowledges only what the sink accepted, offers the rest again, and
	// outlasts outages. An error means that it cannot work as configured.
	Deliver(ctx context.Context, sink Sink) error
}

// FailAll is the result of a Publish in which all n messages met the same error.
func FailAll(n int, err error) []error { return slices.Repeat([]error{err}, n) }

// PermanentError is a failure that no retry can mend.
type PermanentError struct{ Err error }

func (e *PermanentError) Error() string { return e.Err.Error() }
func (e *PermanentError) Unwrap() error { return e.Err }

// Permanent marks err, from a sink or a handler, as not worth a retry. The
// message is held, with the rest of its stream, until an operator acts.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return &PermanentError{Err: err}
}

// IsPermanent reports whether err was marked by [Permanent].
func IsPermanent(err error) bool {
	_, ok := errors.AsType[*PermanentError](err)
	return ok
}

// UnavailableError is an outage, which is no fault of the message.
type UnavailableError struct {
	Err error
	// RetryAfter is the least time to wait. Zero leaves it to the backoff.
	RetryAfter time.Duration
}

func (e *UnavailableError) Error() string { return e.Err.Error() }
func (e *UnavailableError) Unwrap() error { return e.Err }

// Unavailable marks err, from a sink or a handler, as an outage: the message is
// retried without limit, no sooner than retryAfter, and is charged no attempt.
func Unavailable(err error, retryAfter time.Duration) error {
	if err == nil {
		return nil
	}
	return &UnavailableError{Err: err, RetryAfter: retryAfter}
}
