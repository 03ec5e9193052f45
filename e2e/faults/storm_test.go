//go:build unix

package faults

import (
	"maps"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
)

const (
	// lease is short, so that many a short outage outlasts it.
	lease = time.Second
	// gap is the time from one fault to the next, if the writers keep their pace.
	gap = 400 * time.Millisecond
	// maxBacklog is how far the report may fall behind before faults and writers
	// wait for it. Otherwise the last events would be delivered in peace.
	maxBacklog = 30000
)

// A fault is one way to break one target, and to mend it.
type fault struct {
	kind, target string
	begin, end   func()
}

// deck returns every fault, with those of processes and servers twice, as links are many.
func (s *system) deck() (deck []fault) {
	for _, m := range s.members() {
		deck = append(deck, fault{"kill", m.name, m.kill, m.revive}, fault{"freeze", m.name, m.freeze, m.thaw})
	}
	crash := func(name string, server *testdb.Server) fault {
		return fault{"crash", name, server.Crash, func() { require.NoError(s.t, server.Start()) }}
	}
	deck = append(deck, crash("the tickets database", s.ticketsServer), crash("the reporting database", s.reportingServer),
		fault{"restart", s.broker.name, s.broker.stop, s.broker.revive})
	deck = append(deck, deck...)
	for _, l := range s.links {
		deck = append(deck,
			fault{"cut", l.Name, l.Stop, l.reopen},
			fault{"delay", l.Name, func() { l.delay(100 * time.Millisecond) }, func() { l.delay(0) }},
			fault{"black hole", l.Name, func() { l.requests.shut.Store(true); l.replies.shut.Store(true) }, l.reopen},
			// The delay leaves replies on their way, so that one to a commit can be among those lost.
			fault{"lose replies", l.Name, func() {
				l.delay(10 * time.Millisecond)
				time.Sleep(100 * time.Millisecond)
				l.replies.shut.Store(true)
			}, func() { l.delay(0); l.reopen() }})
	}
	return deck
}

// storm deals faults from a shuffled deck, evenly among the events. Faults
// overlap, but not on one target. The seed fixes their order and lengths.
func (s *system) storm(faults, events int) {
	type outage struct {
		fault
		until time.Time
	}
	outages, kinds := map[string]outage{}, map[string]int{}
	mend := func() {
		for target, o := range outages {
			if time.Now().After(o.until) {
				o.end()
				delete(outages, target)
			}
		}
	}
	before, began := s.book.committed.Load(), time.Now()
	awaitEvents := func(n int, ready func() bool) {
		s.await("the writers", func() (any, bool) {
			mend()
			written := int(s.book.committed.Load() - before)
			return written, written >= n && ready()
		})
	}

	applied := func() int { return number(s.reporting, `SELECT coalesce(sum(version), 0) FROM postrider.applied`) }
	stopWriters := s.startWriters(float64(events) / float64(faults) / gap.Seconds())
	var deck []fault
	for n := range faults {
		if len(deck) == 0 {
			deck = s.deck()
			s.random.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
		}
		f, length := deck[0], between(s.random, 50*time.Millisecond, 500*time.Millisecond)
		if deck = deck[1:]; f.kind != "crash" && s.random.IntN(3) == 0 {
			length = between(s.random, lease, 2*lease)
		}
		awaitEvents(n*events/faults, func() bool { return outages[f.target].until.IsZero() })
		if *trace {
			s.t.Logf("%s fault %d: %s, %s, for %s", time.Now().Format("15:04:05.000"), n+1, f.kind, f.target, length.Round(time.Millisecond))
		}
		f.begin()
		outages[f.target] = outage{f, time.Now().Add(length)}
		if kinds[f.kind]++; (n+1)%25 == 0 {
			s.t.Logf("%s: %d of %d faults, %d of %d events; saved position %d, applied %d", time.Since(began).Round(time.Second), n+1, faults,
				s.book.committed.Load()-before, events, number(s.store.DB(), `SELECT position FROM postrider.routes`),
				applied())
		}
		if n%10 == 9 {
			s.await("the report to catch up", func() (any, bool) {
				mend()
				backlog := int(s.book.committed.Load()) - applied()
				s.writersWait.Store(backlog > maxBacklog)
				if backlog > maxBacklog {
					time.Sleep(200 * time.Millisecond) // the sum is not cheap
				}
				return backlog, backlog <= maxBacklog
			})
		}
	}
	awaitEvents(events, func() bool { return len(outages) == 0 })
	stopWriters()
	for _, kind := range slices.Sorted(maps.Keys(kinds)) {
		s.t.Logf("%s: %d", kind, kinds[kind])
	}
}
