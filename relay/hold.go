package relay

import (
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// heldPoll is how often a route that holds something looks for what is due.
const heldPoll = 500 * time.Millisecond

// holdFailed returns the hold for a lane's first message after one more failure.
// Only a rejection waits for an operator, and an outage is not counted.
func (t *term) holdFailed(m *outbox.Message, err error, attempts int) held.Hold {
	hold := held.Hold{Message: m, Reason: held.Retry, Err: err, Attempts: attempts + 1}
	switch {
	case outbox.IsPermanent(err):
		hold.Reason, hold.Delay = held.Rejected, held.Never
	case errors.Is(err, errOutOfTime):
		hold.Attempts = attempts
	case retry.IsOutage(err):
		hold.Attempts, hold.Delay = 0, retry.Backoff{Min: t.backoff.Max, Max: t.backoff.Max}.Delay(1, err)
	default:
		hold.Delay = t.backoff.Delay(hold.Attempts, err)
	}
	return hold
}

// queueBehindHeld holds the messages that follow a held one, and returns the others.
func (t *term) queueBehindHeld(messages []outbox.Message) (free []outbox.Message, ok bool) {
	if !t.holding || len(messages) == 0 {
		return messages, true
	}
	lanes := make([]string, len(messages))
	for i := range messages {
		lanes[i] = held.Lane(&messages[i])
	}
	ok = t.write(func(tx *sqldb.Tx) error {
		heads, err := t.owner.Peek(tx, slices.Compact(slices.Sorted(slices.Values(lanes))), 1)
		if err != nil {
			return err
		}
		free = make([]outbox.Message, 0, len(messages))
		var behind []held.Hold
		for i := range messages {
			// A version below the head's was accepted before, and is being replayed.
			if head := heads[lanes[i]]; head != nil && head[0].Message.Version <= messages[i].Version {
				behind = append(behind, held.Hold{Message: &messages[i], Reason: held.Behind, Delay: held.Never})
			} else {
				free = append(free, messages[i])
			}
		}
		return t.owner.Put(tx, behind)
	})
	return free, ok
}

// retryHeld gives one batch of due messages a try, unless it found none within
// heldPoll of now. It reports whether any lane moved, so that more may be due.
func (t *term) retryHeld(lastFoundNone time.Time) bool {
	if !t.holding || t.running.Err() != nil || time.Since(lastFoundNone) < heldPoll {
		return false
	}
	var entries []held.Entry
	if !t.persist(t.running, partSave, func() error {
		return t.db.Update(t.running, func(tx *sqldb.Tx) error {
			lanes, err := t.owner.Due(tx, nil, t.config.BatchSize)
			if err == nil {
				entries, err = t.owner.Load(tx, lanes, t.config.BatchSize, t.config.BatchBytes)
			}
			return err
		})
	}) || len(entries) == 0 {
		t.checkedAt = time.Now()
		return false
	}

	turn := t.tryEntries(entries)
	if t.working.Err() != nil {
		return false
	}
	holding := true
	written := t.write(func(tx *sqldb.Tx) (err error) {
		if err = errors.Join(held.Release(tx, turn.released), t.owner.RecordDiscards(tx, turn.discards), t.owner.Put(tx, turn.holds)); err != nil {
			return err
		}
		if _, err = t.owner.Wake(tx, slices.Collect(maps.Keys(turn.moved))); err != nil {
			return err
		}
		holding, err = t.owner.Any(tx)
		return err
	})
	t.holding = holding || !written
	return written && len(turn.moved) > 0
}

type heldTurn struct {
	released []int64
	discards []held.Discard
	holds    []held.Hold
	moved    map[string]bool
}

func (t *term) tryEntries(entries []held.Entry) heldTurn {
	blocked := map[string]bool{}
	var messages []outbox.Message
	entries = slices.DeleteFunc(entries, func(e held.Entry) bool {
		blocked[e.Lane] = blocked[e.Lane] || !e.Ready
		if !blocked[e.Lane] && e.Discard == "" {
			messages = append(messages, e.Message)
		}
		return blocked[e.Lane]
	})
	results := t.send(messages)

	turn := heldTurn{moved: map[string]bool{}}
	clear(blocked)
	for i := range entries {
		e := &entries[i]
		var err error
		if e.Discard == "" && results != nil {
			err, results = results[0], results[1:]
		}
		switch {
		case blocked[e.Lane]:
		case err != nil:
			blocked[e.Lane] = true
			turn.holds = append(turn.holds, t.holdFailed(&e.Message, err, e.Attempts))
		default:
			turn.released, turn.moved[e.Lane] = append(turn.released, e.Seq), true
			if e.Discard != "" {
				turn.discards = append(turn.discards, e.Discarded())
			}
		}
	}
	return turn
}
