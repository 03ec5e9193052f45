package relay

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

const (
	// heldPoll is how often a route that holds something looks for what is due.
	heldPoll = 500 * time.Millisecond
	// restFactor times the length of a failed try must pass before the next, so
	// that a message on which the sink hangs leaves most of the time to others.
	restFactor = 4
	// holdBytes keeps a write of held messages well within a lease, which cannot
	// be renewed meanwhile. An envelope takes about envelopeBytes.
	holdBytes, envelopeBytes = 256 << 10, 400
)

// holdFailed returns the hold for a lane's first message after one more failure.
// Only a rejection waits for an operator, and an outage is not counted.
func (t *term) holdFailed(m *outbox.Message, err error, attempts int) held.Hold {
	hold := held.Hold{Message: m, Reason: held.Retry, Err: err, Attempts: attempts}
	switch {
	case errors.Is(err, errOutOfTime):
	case outbox.IsPermanent(err):
		hold.Reason, hold.Attempts, hold.Delay = held.Rejected, attempts+1, held.Never
	case retry.IsOutage(err):
		hold.Delay = max(retry.Backoff{Min: t.backoff.Max, Max: t.backoff.Max}.Delay(1, err), restFactor*t.sendTook)
	default:
		hold.Attempts, hold.Delay = attempts+1, max(t.backoff.Delay(attempts+1, err), restFactor*t.sendTook)
	}
	return hold
}

// hold stores messages ahead of the cursor. If their batch is read again after a
// crash, they are found to be held already.
func (t *term) hold(holds []held.Hold) bool {
	for len(holds) > 0 {
		n := 0
		for size := 0; n < len(holds) && size < holdBytes; n++ {
			size += len(holds[n].Message.Payload) + envelopeBytes
		}
		t.holding = true
		if !t.write(func(tx *sqldb.Tx) error { return t.put(tx, holds[:n]) }) {
			return false
		}
		holds = holds[n:]
	}
	return true
}

// put also blanks what a tombstone follows, which may have been read just before
// it was erased and held just after.
func (t *term) put(tx *sqldb.Tx, holds []held.Hold) error {
	var tombstones []*outbox.Message
	erased := map[string]bool{}
	for _, h := range holds {
		if h.Message.Erased && h.Reason == held.Behind {
			tombstones, erased[held.Lane(h.Message)] = append(tombstones, h.Message), true
		}
	}
	if err := t.owner.Erase(tx, tombstones); err != nil {
		return err
	}
	if _, err := t.owner.Wake(tx, slices.Collect(maps.Keys(erased))); err != nil {
		return err
	}
	return t.owner.Put(tx, holds)
}

// splitHeld returns the messages that may be sent, and holds for those that
// follow a held one. It reports false if the term ended first.
func (t *term) splitHeld(messages []outbox.Message) (free []outbox.Message, behind []held.Hold, ok bool) {
	if !t.holding || len(messages) == 0 {
		return messages, nil, true
	}
	var heads map[string][]held.Entry
	if !t.write(func(tx *sqldb.Tx) (err error) {
		heads, err = t.owner.Peek(tx, slices.Collect(maps.Keys(lanesOf(messages))), 1)
		return err
	}) {
		return nil, nil, false
	}
	for i := range messages {
		// A version below the head's was accepted before, and is being replayed.
		if head := heads[held.Lane(&messages[i])]; head != nil && head[0].Message.Version <= messages[i].Version {
			behind = append(behind, held.Hold{Message: &messages[i], Reason: held.Behind, Delay: held.Never})
		} else {
			free = append(free, messages[i])
		}
	}
	return free, behind, true
}

// retryHeld gives one batch of due messages a try, unless it has lately found
// none. It reports whether the sink accepted any.
func (t *term) retryHeld() (accepted bool) {
	if t.heldMoved = false; !t.holding || t.running.Err() != nil || time.Since(t.noneDueAt) < heldPoll {
		return false
	}
	var entries []held.Entry
	if !t.write(func(tx *sqldb.Tx) error {
		lanes, err := t.owner.Due(tx, nil, t.config.BatchSize)
		if err == nil {
			entries, err = t.owner.Load(tx, lanes, t.config.BatchSize, t.config.BatchBytes)
		}
		return err
	}) || len(entries) == 0 {
		t.noneDueAt = time.Now()
		return false
	}

	acceptedBefore := t.accepted
	turn := t.tryEntries(entries)
	var holding bool
	if t.write(func(tx *sqldb.Tx) (err error) {
		if err = cmp.Or(held.Release(tx, turn.released), t.owner.RecordDiscards(tx, turn.discards), t.owner.Put(tx, turn.holds)); err != nil {
			return err
		}
		if _, err = t.owner.Wake(tx, slices.Collect(maps.Keys(turn.moved))); err != nil {
			return err
		}
		holding, err = t.owner.Any(tx)
		return err
	}) {
		t.holding, t.heldMoved = holding, len(turn.moved) > 0
	}
	return t.accepted > acceptedBefore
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
