package relay

import (
	"maps"
	"math/rand/v2"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/outbox"
)

const (
	maxProbes       = 8
	maxScoutedLanes = 200_000
	maxScoutingTime = time.Second // for one probe
)

// A scout tells an outage from a stuck stream when a whole batch fails. It reads
// past the batch and sends a few messages whose streams have nothing waiting
// before them, so the order of every stream is kept.
type scout struct {
	*term
	from     outbox.Cursor
	reader   *outbox.Reader
	passed   map[string]bool // lanes with a message that it has read, and perhaps not sent
	foundAny bool
}

func (s *scout) reset() {
	if s.reader != nil {
		s.reader.Close()
	}
	s.reader, s.passed = nil, nil
}

// probe reports whether the sink accepted a message of a lane that is not stuck.
func (s *scout) probe(stuck map[string]bool) (accepted bool) {
	// A candidate that follows a held message is left for its own batch to hold.
	candidates, _, _ := s.splitHeld(s.candidates(stuck))
	probes := pickProbes(candidates)
	s.foundAny = s.foundAny || len(probes) > 0
	results := s.send(probes)
	for i := range probes {
		if results == nil || results[i] == nil {
			s.probed[probes[i].ID], accepted = true, true
		}
	}
	return accepted
}

// candidates reads on until it meets streams that it has not met before. At the
// log's end it starts over, so that in time every stream gets its chance.
func (s *scout) candidates(stuck map[string]bool) (found []outbox.Message) {
	if s.reader == nil {
		s.reader, s.passed = s.newReader(s.from, s.config.BatchSize), map[string]bool{}
	}
	maps.Copy(s.passed, stuck)
	for began := time.Now(); len(found) == 0 && time.Since(began) < maxScoutingTime; {
		batch, err := s.reader.Next(s.running)
		s.abandonIfLogChanged(err)
		for i := range batch.Messages {
			if m := &batch.Messages[i]; s.selects(m) && !s.probed[m.ID] && !s.passed[held.Lane(m)] {
				s.passed[held.Lane(m)], found = true, append(found, *m)
			}
		}
		if !batch.Full || len(s.passed) > maxScoutedLanes {
			if len(s.passed) > len(stuck) {
				s.reset()
			}
			break
		}
	}
	return found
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
