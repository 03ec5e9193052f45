package relay

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// A term is one spell of leading a route. Its lease's cursor is past only what
// the sink has accepted or the database holds.
type term struct {
	*runner
	lease

	// Once running ends no new work starts. Once working ends, work is abandoned.
	// The cause of running is why the term ended.
	running, working context.Context
	stop             context.CancelCauseFunc
	stopWork         context.CancelFunc
	lapse            *time.Timer

	accepted int64 // messages that the sink has accepted in this term
	counted  int64 // those of them that routes.sent includes
	sendTook time.Duration
	// probed has the ids of messages that were accepted ahead of their batch.
	probed map[string]bool

	cursorMoved bool // since savedAt
	savedAt     time.Time

	holding   bool // whether anything may be held
	heldMoved bool // whether the last retry released any, so that more may be due
	noneDueAt time.Time
}

// lead forwards messages for as long as the lease is kept, and says why it stopped.
func (r *runner) lead(ctx context.Context, l lease) error {
	t := &term{runner: r, lease: l, probed: map[string]bool{}}
	t.running, t.stop = context.WithCancelCause(ctx)
	t.working, t.stopWork = outlive(t.running, r.config.ShutdownTimeout)
	t.lapse = time.AfterFunc(r.config.Lease, t.lapsed)
	defer t.lapse.Stop()

	var helpers sync.WaitGroup
	helpers.Go(t.keepLease)
	err := t.checkLog()
	if err == nil {
		r.log.Info("leading", "epoch", l.epoch, "position", l.cursor.Position())
		batches := make(chan outbox.Batch)
		helpers.Go(func() { t.readAhead(l.cursor, batches) })
		t.forward(batches)
	}
	t.abandon(err)
	helpers.Wait()

	cause := context.Cause(t.running)
	t.resign(ctx, cause)
	r.log.Info("stepped down", "epoch", l.epoch, "position", t.cursor.Position(), "cause", cause)
	return cause
}

// abandon ends the term without waiting for the batch in flight.
func (t *term) abandon(cause error) {
	t.stop(cause)
	t.stopWork()
}

// outlive returns a context that ends some time after its parent.
func outlive(parent context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(parent))
	forget := context.AfterFunc(parent, func() {
		retry.Sleep(ctx, grace)
		cancel()
	})
	return ctx, func() {
		forget()
		cancel()
	}
}

// write runs a fenced transaction until it commits, or the term is abandoned.
func (t *term) write(fn func(*sqldb.Tx) error) bool {
	return t.persist(t.working, partSave, func() error { return t.fenced(t.working, fn) })
}

// persist retries a use of the database until it succeeds, or the term is over.
func (t *term) persist(ctx context.Context, part int, try func() error) bool {
	for failures := 1; ; failures++ {
		err := try()
		t.abandonIfLogChanged(err)
		if err != nil && ctx.Err() != nil {
			return false
		}
		t.health.report(part, err)
		if err == nil || !retry.Sleep(ctx, t.backoff.Delay(failures, nil)) {
			return err == nil
		}
	}
}

// abandonIfLogChanged ends the term on an error that no retry of a read can mend.
func (t *term) abandonIfLogChanged(err error) {
	switch {
	case errors.Is(err, outbox.ErrLogRewound):
		t.abandon(err) // the next term starts from the saved cursor, and checks that
	case errors.Is(err, outbox.ErrPruned):
		t.abandon(outbox.Permanent(fmt.Errorf("%w; to go on without it, let the route cross pruned history or move it past that position", err)))
	}
}
