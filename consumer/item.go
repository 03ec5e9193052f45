package consumer

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/outbox"
)

// An item is a message on its way through the consumer.
type item struct {
	*outbox.Message
	laneKey string
	calls   []call

	stored bool  // it was read from the held table
	seq    int64 // its row there
	opens  bool  // it is a baseline, and what came before it is gone
	// failure, if set, is why it is to be held when its turn comes.
	failure error
	// mayRun allows a round to claim its effect, and ran says that the claim is over.
	mayRun, ran bool
	claim       int64 // as in held.Hold
	claimedAt   time.Time
	settled     bool
}

func newItems(batch []outbox.Message) []*item {
	block, items := make([]item, len(batch)), make([]*item, len(batch))
	for i := range batch {
		m := &batch[i]
		if err := m.Validate(); err != nil || m.Defect != "" {
			m = defective(m, err)
		}
		block[i], items[i] = item{Message: m, laneKey: held.Lane(m)}, &block[i]
	}
	return items
}

// defective returns a form of m that can be held. It has no stream, since nobody
// can tell where m belongs, and an id of its own, since a sound copy may follow.
func defective(m *outbox.Message, invalid error) *outbox.Message {
	envelope, _ := json.Marshal(m)
	sum := sha256.Sum256(append(envelope, m.Payload...))
	name := func(s string) string { return held.Text(fmt.Sprintf("%.50s", s)) }
	safe := &outbox.Message{ID: fmt.Sprintf("%s~%x", name(m.ID), sum[:12]), Stream: outbox.Stream{Tenant: m.Stream.Tenant},
		Type: cmp.Or(name(m.Type), "unknown"), Topic: m.Topic, ContentType: m.ContentType, Headers: m.Headers,
		Position: m.Position, Payload: m.Payload, Defect: m.Defect}
	if m.Defect == "" {
		safe.Defect = fmt.Sprintf("%v (stream %.300q, version %d)", invalid, m.Stream, m.Version)
	}
	return safe
}

// isOutdated reports whether the item's row has been claimed by another process
// since the item was read, or erased before its bytes were used. Even an effect
// that has run must then give way, or its stream would go on beside the repeat.
func (it *item) isOutdated(row *held.Entry) bool {
	return row.Claim != 0 && row.Claim != it.claim || row.Message.Erased && !it.Erased && !it.ran
}

func (it *item) bind(r *routing) {
	switch {
	case it.failure != nil || it.ran:
	case it.Defect != "":
		it.failure = outbox.Permanent(errors.New("the envelope cannot be read: " + it.Defect))
	default:
		it.calls, it.failure = r.bind(it.Message)
	}
}
