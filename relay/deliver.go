package relay

import (
	"errors"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
)

// holdAfter is how often a message must fail before its stream may be held.
const holdAfter = 3

// deliver sends a batch until each message is accepted or held. It reports false
// if the term ended first.
//
// While the batch moves, or nothing at all gets through, it is retried in place.
// A stream is held only on evidence that the sink works for others, and a scout
// looks further down the log for that evidence.
func (t *term) deliver(batch []outbox.Message, after outbox.Cursor) bool {
	scout := scout{term: t, from: after}
	defer scout.reset()
	// tries is how often in a row the first message of every pending lane has failed.
	for pending, tries, vouched := batch, 0, false; ; {
		acceptedBefore := t.accepted
		results := t.send(pending)
		if results == nil {
			return true
		}
		if tries++; t.accepted > acceptedBefore {
			tries = 1
		}
		// With no later stream to ask, the rest of the batch has to answer.
		othersWent := tries >= holdAfter && !scout.foundAny && len(lanesOf(pending)) < len(lanesOf(batch))
		failed := t.triage(pending, results, tries, func(err error) bool {
			return tries >= holdAfter && vouched || othersWent && !retry.IsOutage(err)
		})
		if t.working.Err() != nil || !t.hold(failed.holds) {
			return false
		}
		if pending, vouched = failed.again, false; failed.cause == nil {
			continue
		}
		t.health.report(partSink, failed.cause)
		if !t.save() || !retry.Sleep(t.running, failed.wait) {
			return false
		}
		if tries >= holdAfter-1 {
			vouched = t.retryHeld() || scout.probe(lanesOf(pending))
		}
	}
}

// failures is what one send left over.
type failures struct {
	holds []held.Hold
	again []outbox.Message
	// cause is why again must wait. It is nil if the sink merely ran out of time.
	cause error
	wait  time.Duration
}

// triage decides for each lane, by its first failure, whether it is held or sent again.
func (t *term) triage(sent []outbox.Message, results []error, tries int, singledOut func(error) bool) (f failures) {
	holding := map[string]bool{}
	for i, err := range results {
		switch m := &sent[i]; {
		case err == nil:
		case holding[held.Lane(m)]:
			f.holds = append(f.holds, held.Hold{Message: m, Reason: held.Behind, Delay: held.Never})
		case errors.Is(err, errNotReached), errors.Is(err, errOutOfTime):
			f.again = append(f.again, *m)
		case outbox.IsPermanent(err) || singledOut(err):
			charged := tries - 1
			if outbox.IsPermanent(err) || retry.IsOutage(err) {
				charged = 0
			}
			holding[held.Lane(m)], f.holds = true, append(f.holds, t.holdFailed(m, err, charged))
			t.log.Warn("holding a stream", "stream", held.Lane(m), "version", m.Version, "id", m.ID, "type", m.Type, "error", err)
		default:
			f.again = append(f.again, *m)
			f.cause, f.wait = err, max(f.wait, t.backoff.Delay(tries, err))
		}
	}
	return f
}

func lanesOf(messages []outbox.Message) map[string]bool {
	lanes := map[string]bool{}
	for i := range messages {
		lanes[held.Lane(&messages[i])] = true
	}
	return lanes
}
