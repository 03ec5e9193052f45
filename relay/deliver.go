package relay

import (
	"errors"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
)

// holdAfter is how often a message must fail before its stream may be held.
const holdAfter = 3

// A trouble is the failing first message of a lane.
type trouble struct {
	id       string
	err      error
	failures int
	// acceptedThen is the term's count of accepted messages when it first failed.
	acceptedThen int64
	hold         bool
}

// deliver sends a batch until each message is accepted or must be held, and
// returns the holds. It reports false if the term ended first.
//
// While nothing gets through, the sink is taken to be down and the batch is
// retried in place. A stream is held only on evidence that the sink works for
// others, and a scout looks further down the log for that evidence.
func (t *term) deliver(batch []outbox.Message, after outbox.Cursor) (holds []held.Hold, ok bool) {
	troubles := map[string]*trouble{}
	scout := scout{term: t, from: after}
	defer scout.reset()
	for pending, round := batch, 1; len(pending) > 0; round++ {
		acceptedBefore := t.accepted
		results := t.send(pending)
		if results == nil {
			break
		}
		if t.working.Err() != nil {
			return nil, false
		}
		noteTroubles(troubles, pending, results, t.accepted)
		othersWent := slices.ContainsFunc(batch, func(m outbox.Message) bool { return troubles[held.Lane(&m)] == nil })

		var left []outbox.Message
		var cause error
		var wait time.Duration
		for i, err := range results {
			m := &pending[i]
			if err == nil {
				continue
			}
			lane := troubles[held.Lane(m)]
			if lane.id == m.ID {
				singledOut := acceptedBefore > lane.acceptedThen || othersWent && !retry.IsOutage(err)
				lane.hold = outbox.IsPermanent(err) || lane.failures >= holdAfter && singledOut && !errors.Is(err, errOutOfTime)
			}
			switch {
			case lane.hold && lane.id == m.ID:
				holds = append(holds, t.holdFailed(m, err, lane.failures-1))
				t.log.Warn("holding a stream", "stream", held.Lane(m), "version", m.Version, "id", m.ID, "type", m.Type, "error", err)
			case lane.hold:
				holds = append(holds, held.Hold{Message: m, Reason: held.Behind, Delay: held.Never})
			default:
				left = append(left, *m)
				if !errors.Is(lane.err, errOutOfTime) {
					cause, wait = lane.err, max(wait, t.backoff.Delay(lane.failures, lane.err))
				}
			}
		}
		if pending = left; cause != nil {
			t.health.report(partSink, cause)
			if t.unsaved && !t.save(nil) || !retry.Sleep(t.running, wait) {
				return nil, false
			}
			if round >= holdAfter-1 {
				t.retryHeld(t.checkedAt)
				scout.probe(troubles)
			}
		}
	}
	if len(batch) > 0 {
		t.health.report(partSink, nil)
	}
	return holds, true
}

// noteTroubles updates each lane's trouble from the results of one send.
func noteTroubles(troubles map[string]*trouble, sent []outbox.Message, results []error, accepted int64) {
	for i, err := range results {
		m := &sent[i]
		lane := held.Lane(m)
		switch {
		case err == nil:
			delete(troubles, lane)
		case errors.Is(err, errNotReached):
		default:
			if troubles[lane] == nil || errors.Is(err, errOutOfTime) {
				troubles[lane] = &trouble{id: m.ID, acceptedThen: accepted}
			}
			troubles[lane].err = err
			troubles[lane].failures++
		}
	}
}
