package relay

import (
	"time"

	"github.com/postrider/postrider/outbox"
)

// growth is how much larger batches are while the sink keeps up. It spares round trips
// and collections, and a slow sink's crash repeats no more for it.
const growth = 3

// readAhead reads the next batch while the last is being published. It closes
// batches once it has passed a drain's goal.
func (t *term) readAhead(from outbox.Cursor, batches chan<- outbox.Batch) {
	reader := t.newReader(from, t.config.BatchSize)
	defer reader.Close()
	var handedAt time.Time
	var lastWasFull bool
	for settled := from.Settled(); ; {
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
		if t.config.batchesGrow {
			// Handing a batch over has waited for the one before it to be sent.
			factor := 1
			if batch.Full && lastWasFull && time.Since(handedAt) < saveEvery {
				factor = growth
			}
			reader.Resize(factor*t.config.BatchSize, factor*t.config.BatchBytes)
			handedAt, lastWasFull = time.Now(), batch.Full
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

// forward takes turns between the log and what is held, so that a backlog of
// either delays the other by one batch at most.
func (t *term) forward(batches <-chan outbox.Batch) {
	for t.running.Err() == nil {
		var chores <-chan time.Time
		if t.heldMoved {
			chores = time.After(0)
		} else if t.holding || t.unsaved() {
			chores = time.After(saveEvery)
		}
		select {
		case <-t.running.Done():
		case <-chores:
		case batch, more := <-batches:
			if !more {
				t.finishDrain()
				return
			}
			t.forwardBatch(batch)
		}
		if time.Since(t.savedAt) >= saveEvery {
			t.save()
		}
		t.retryHeld()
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
	free, behind, ok := t.splitHeld(messages)
	if ok && t.hold(behind) && t.deliver(free, batch.Cursor) {
		t.cursor, t.cursorMoved = batch.Cursor, true
		t.health.report(partSink, nil)
	}
}

func (t *term) finishDrain() {
	t.noneDueAt = time.Time{}
	for t.retryHeld(); t.heldMoved; {
		t.retryHeld()
	}
	if t.save() {
		t.stop(errDrained)
	}
}
