package relay

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// saveEvery bounds both the cursor writes and what a crash sends again.
const saveEvery = 100 * time.Millisecond

// A term is one spell of leading a route. Its lease's cursor is past all that
// the sink has accepted or the database holds.
type term struct {
	*runner
	lease

	// Once running ends no new work starts. Once working ends, work is abandoned.
	running, working context.Context
	stop, abandon    context.CancelCauseFunc

	unsaved   bool
	savedAt   time.Time
	accepted  int64 // messages that the sink has accepted in this term
	counted   int64 // those of them that routes.sent includes
	holding   bool  // whether anything may be held
	checkedAt time.Time
	// probed has the ids of messages that were accepted ahead of their batch.
	probed map[string]bool
}

func (r *runner) lead(ctx context.Context, l lease) error {
	t := &term{runner: r, lease: l, probed: map[string]bool{}}
	var cancelWork context.CancelCauseFunc
	t.running, t.stop = context.WithCancelCause(ctx)
	t.working, cancelWork = context.WithCancelCause(context.WithoutCancel(ctx))
	t.abandon = func(cause error) {
		t.stop(cause)
		cancelWork(cause)
	}
	var helpers sync.WaitGroup
	helpers.Go(t.keepLease)
	helpers.Go(func() {
		<-t.running.Done()
		retry.Sleep(t.working, r.config.ShutdownTimeout)
		cancelWork(nil)
	})

	var problem error
	if problem = t.checkLog(); problem == nil {
		r.log.Info("leading", "epoch", l.epoch, "position", l.cursor.Position())
		batches := make(chan outbox.Batch)
		reader := t.newReader(l.cursor, r.config.BatchSize)
		helpers.Go(func() { t.readAhead(reader, batches) })
		t.forward(batches)
	}
	t.abandon(problem)
	helpers.Wait()

	cause := context.Cause(t.running)
	if !needsOperator(cause) || errors.Is(cause, outbox.ErrLogRewound) && problem == nil {
		t.resign(ctx, problem)
	} else {
		t.resign(ctx, cause)
	}
	r.log.Info("stepped down", "epoch", l.epoch, "position", t.cursor.Position(), "cause", cause)
	if problem == nil && (errors.Is(cause, errDeposed) || errors.Is(cause, outbox.ErrLogRewound)) {
		return nil // the next term starts from the saved cursor, and checks it
	}
	return cause
}

// readAhead reads the next batch while the last is being published. It closes
// batches once it has passed a drain's goal.
func (t *term) readAhead(reader *outbox.Reader, batches chan<- outbox.Batch) {
	defer reader.Close()
	settled := t.furthest.Settled()
	for {
		var batch outbox.Batch
		if !t.persist(t.running, partRead, func() (err error) {
			batch, err = reader.Next(t.running)
			return err
		}) {
			return
		}
		t.furthest = batch.Cursor
		done := t.goal != forever && (!batch.Full || batch.Messages[len(batch.Messages)-1].Position >= t.goal)
		if len(batch.Messages) > 0 || batch.Cursor.Settled() != settled {
			settled = batch.Cursor.Settled()
			select {
			case batches <- batch:
			case <-t.running.Done():
				return
			}
		}
		if done {
			close(batches)
			return
		}
		if reader.Wait(t.running) != nil {
			return
		}
	}
}

func (t *term) forward(batches <-chan outbox.Batch) {
	for t.running.Err() == nil {
		var chores <-chan time.Time
		if t.unsaved || t.holding {
			chores = time.After(saveEvery)
		}
		select {
		case <-t.running.Done():
		case <-chores:
		case batch, more := <-batches:
			if !more {
				for t.retryHeld(time.Time{}) {
				}
				if t.save(nil) {
					t.stop(errDrained)
				}
				return
			}
			t.forwardBatch(batch)
		}
		if t.unsaved && time.Since(t.savedAt) >= saveEvery {
			t.save(nil)
		}
		for t.retryHeld(t.checkedAt) && !t.unsaved {
		}
	}
}

func (t *term) forwardBatch(batch outbox.Batch) {
	messages := batch.Messages[:0]
	for i := range batch.Messages {
		if m := &batch.Messages[i]; len(t.probed) > 0 && t.probed[m.ID] {
			delete(t.probed, m.ID)
		} else if t.selects(m) {
			messages = append(messages, *m)
		}
	}
	messages, ok := t.queueBehindHeld(messages)
	if !ok {
		return
	}
	holds, ok := t.deliver(messages, batch.Cursor)
	if !ok {
		return
	}
	before := t.cursor
	t.cursor, t.unsaved = batch.Cursor, true
	if len(holds) > 0 && !t.save(holds) {
		t.cursor = before
	}
}

// save writes the cursor, together with the messages held on the way to it.
func (t *term) save(holds []held.Hold) bool {
	saved := t.write(func(tx *sqldb.Tx) error {
		if err := t.owner.Put(tx, holds); err != nil {
			return err
		}
		return t.saveCursor(tx)
	})
	if saved {
		t.unsaved, t.savedAt, t.counted, t.holding = false, time.Now(), t.accepted, t.holding || len(holds) > 0
	}
	return saved
}

func (t *term) saveCursor(tx *sqldb.Tx) error {
	changed, err := tx.Exec(`UPDATE postrider.routes SET cursor = $2, position = $3, settled = $4, sent = sent + $5, saved_at = {now},
		rate = `+sqldb.Rate("saved_at", "$5")+` WHERE name = $1 AND $6 = coalesce((SELECT id FROM postrider.messages WHERE position = $3), '')`,
		t.Name, encode(t.cursor), t.cursor.Position(), t.cursor.Settled(), t.accepted-t.counted, t.cursor.EventID())
	if err == nil && changed == 0 {
		return outbox.ErrLogRewound
	}
	return err
}

// write runs a fenced transaction until it commits, or the term is abandoned.
func (t *term) write(fn func(*sqldb.Tx) error) bool {
	return t.persist(t.working, partSave, func() error { return t.fenced(t.working, fn) })
}

// persist retries a use of the database until it succeeds, or the term is over.
func (t *term) persist(ctx context.Context, part int, try func() error) bool {
	for failures := 1; ; failures++ {
		err := try()
		if needsOperator(err) {
			t.abandon(err)
		}
		if err != nil && ctx.Err() != nil {
			return false
		}
		t.health.report(part, err)
		if err == nil || !retry.Sleep(ctx, t.backoff.Delay(failures, nil)) {
			return err == nil
		}
	}
}
