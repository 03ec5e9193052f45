//go:build unix

package faults

import (
	"flag"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/e2e"
)

var (
	seed   = flag.Uint64("seed", 1, "the seed of the faults and the writers")
	faults = flag.Int("faults", 66, "how many faults TestFaults deals; the default is each one of the deck")
	events = flag.Int("events", 20000, "how many events TestFaults commits among them")
	trace  = flag.Bool("trace-faults", false, "log each fault")
)

func TestFaults(t *testing.T) {
	t.Parallel()
	require.True(t, *faults > 0 && *events >= *faults, "-faults must be at least 1, and -events at least -faults")
	s := newSystem(t, nil)
	s.stage()
	s.storm(*faults, *events)
	requireUpheld(t, s.judge())
}

// stage brings about what chance might not.
func (s *system) stage() {
	for _, m := range s.reporters {
		m.kill()
	}
	s.rewindUnderAFrozenLeader()
	s.deliverTheFirstEventLast()
	s.jamTwoStreams()
}

// rewindUnderAFrozenLeader has the broker lose its data, and an operator rewind
// the route. The leader wakes with a cursor that is now too far on, and if it can
// save that, the events are never sent again. This comes first, because a later
// rewind would send again whatever a relay had lost.
func (s *system) rewindUnderAFrozenLeader() {
	leader, standby := s.relays[0], s.relays[1]
	standby.kill()
	s.commit(s.fresh(5))
	s.awaitRelayed()
	leader.freeze()
	require.NoError(s.t, s.js.DeleteStream(s.t.Context(), "ticket"))
	s.createStream()
	e2e.Run(s.t, nil, "postrider", "route", "rewind", "default", "0", "--db", s.ticketsServer.URL("postgres"))
	leader.thaw()
	s.awaitRelayed()
	standby.revive()
}

// deliverTheFirstEventLast joins reporting's group, and sits on a ticket's first
// event until reporting has taken the later ones.
func (s *system) deliverTheFirstEventLast() {
	events := s.fresh(5)
	s.commit(events)
	s.awaitRelayed()
	var first jetstream.Msg // those before it come again by themselves
	for group := s.createGroup(); first == nil || first.Headers().Get("ce-id") != events[0].ID; {
		var err error
		first, err = group.Next()
		require.NoError(s.t, err)
	}
	for _, m := range s.reporters {
		m.revive()
	}
	s.await("reporting to take the rest", func() (any, bool) {
		require.NoError(s.t, first.InProgress())
		left := s.unacknowledged()
		return left, left == 0 || left == 1
	})
	require.NoError(s.t, first.Nak())
}

// jamTwoStreams writes an event that the broker refuses and one that reporting
// refuses, each with more behind it.
func (s *system) jamTwoStreams() {
	large, malformed := s.fresh(4), s.fresh(4)
	large[1].Payload += strings.Repeat(" ", 1<<20-len(large[1].Payload))
	malformed[1].Payload = `{"assignee": 42, "at": "` + "\x00\xff" + `"}`
	s.book.Unsendable, s.book.Unreadable = large[1].ID, malformed[1].ID
	s.commit(large)
	s.commit(malformed)
}
