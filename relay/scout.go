package relay

import (
	"math/rand/v2"
	"slices"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

const (
	maxProbes       = 8
	maxScoutedLanes = 200_000
	maxScoutedReads = 50 // for one probe
)

// A scout tells an outage from a stuck stream when a whole batch fails. It reads
// past the batch and sends a few messages whose streams have nothing waiting
// before them, so the order of every stream is kept.
type scout struct {
	*term
	from   outbox.Cursor
	reader *outbox.Reader
	passed map[string]bool // lanes with a message that it has read and not sent
}

func (s *scout) reset() {
	if s.reader != nil {
		s.reader.Close()
	}
	s.reader, s.passed = nil, nil
}

func (s *scout) probe(troubles map[string]*trouble) {
	probes := pickProbes(s.candidates(troubles))
	results := s.send(probes)
	for i := range probes {
		if results == nil || results[i] == nil {
			s.probed[probes[i].ID] = true
		}
	}
}

// candidates reads on until it meets streams that it has not met before. At the
// log's end it starts over, so that in time every stream gets its chance.
func (s *scout) candidates(troubles map[string]*trouble) (found []outbox.Message) {
	if s.reader == nil {
		s.reader, s.passed = s.newReader(s.from, s.config.BatchSize), map[string]bool{}
	}
	var lanes []string
	for reads := 0; s.reader != nil && len(found) == 0 && reads < maxScoutedReads; reads++ {
		batch, err := s.reader.Next(s.running)
		for _, m := range batch.Messages {
			if lane := held.Lane(&m); s.selects(&m) && !s.probed[m.ID] && !s.passed[lane] && troubles[lane] == nil {
				s.passed[lane] = true
				found, lanes = append(found, m), append(lanes, lane)
			} else if troubles[lane] != nil {
				s.passed[lane] = true
			}
		}
		if err != nil || !batch.Full || len(s.passed) > maxScoutedLanes {
			s.reset()
		}
	}
	if len(found) == 0 || !s.holding {
		return found
	}
	var heads map[string][]held.Entry
	if s.db.View(s.running, func(tx *sqldb.Tx) (err error) {
		heads, err = s.owner.Peek(tx, lanes, 1)
		return err
	}) != nil {
		return nil
	}
	return slices.DeleteFunc(found, func(m outbox.Message) bool { return heads[held.Lane(&m)] != nil })
}

// pickProbes takes a random few, and prefers distinct topics, since a
// destination can be missing for just one.
func pickProbes(candidates []outbox.Message) []outbox.Message {
	rand.Shuffle(len(candidates), func(i, j int) { candidates[i], candidates[j] = candidates[j], candidates[i] })
	topics := map[string]bool{}
	var distinct, others []outbox.Message
	for _, m := range candidates {
		if topics[m.Topic] {
			others = append(others, m)
		} else {
			topics[m.Topic], distinct = true, append(distinct, m)
		}
	}
	return append(distinct, others...)[:min(len(candidates), maxProbes)]
}
