package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// runTransactional calls the transactional handlers, and stops at the first failure.
func (r *round) runTransactional(ctx context.Context) error {
	tx := &Tx{tx: r.tx.SQL}
	for _, it := range r.applying {
		for _, call := range it.calls {
			if call.inTx == nil {
				continue
			}
			err := r.timed(ctx, it.Message, func(ctx context.Context) error {
				defer tx.closeResults()
				// Past the time-out even success is a failure, since a statement may have been cut short.
				return cmp.Or(call.inTx(ctx, tx, it.Message, call.event), ctx.Err())
			})
			if err != nil {
				return r.blameHandler(ctx, it, err)
			}
		}
	}
	r.handled = r.transactional && len(r.applying) > 0
	return nil
}

// blameHandler charges err to the message, unless it is not the message's doing.
func (r *round) blameHandler(ctx context.Context, it *item, err error) error {
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, errTimeout), errors.Is(err, errPanic), errors.Is(err, context.DeadlineExceeded), outbox.IsPermanent(err):
		r.tx.Abort() // the handler may still be using it
	// In the next two cases an earlier handler may have done it, and swallowed its error.
	case sqldb.IsAborted(err):
		return badData{err}
	case sqldb.IsUnavailable(err) || sqldb.State(err) == "" && r.connectionLost():
		return badData{outbox.Unavailable(err, 0)}
	}
	it.failure = err
	return errBlamed
}

// connectionLost asks the connection itself. Drivers report a broken one as plain
// network errors, which a handler could also get elsewhere.
func (r *round) connectionLost() bool {
	_, err := r.tx.Exec(`SELECT 1`)
	return err != nil && !sqldb.IsAborted(err)
}

// suspectHandlers looks at an error that came after the handlers had returned
// nil. One of them may have broken the transaction and kept quiet, and must not
// hold up the whole batch for ever.
func (r *round) suspectHandlers(err error) error {
	switch {
	case !r.handled || refusesData(err) || sqldb.IsContention(err) || errors.Is(err, errRace):
		return err
	case sqldb.IsAborted(err):
		return badData{fmt.Errorf("a statement failed, and the handler did not return its error: %w", err)}
	}
	return badData{outbox.Unavailable(err, 0)} // a real outage looks the same, so no attempt is charged
}
