package reporting_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/contracttest"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

func TestTheReportFollowsEachEvent(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		for _, m := range r.ticket("acme", "assign start resolve reopen reassign start resolve close reopen start resolve close") {
			r.deliver(m)
			r.requireSettled(m)
		}
	})
}

func TestARepeatIsAppliedOnce(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		m := r.ticket("acme", "assign reassign")
		r.deliver(m[0], m[0])
		r.requireSettled(m[0])
		r.deliver(m[1], m[2], m[1])
		r.requireSettled(m[2])

		n := r.ticket("acme", "assign reassign")
		contracttest.Deliver(t, r, n[0], n[0], n[1], n[2], n[1], m[0])
		r.requireSettled(m[2], n[2])
		require.Equal(t, consumer.Stats{Applied: 6, Duplicates: 5}, r.Stats())
	})
}

func TestTimestampsNeverDecideOrder(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		var lasts []outbox.Message
		for _, r.step = range []time.Duration{0, -7 * time.Hour} {
			for _, reversed := range []bool{false, true} {
				messages := r.ticket("acme", wholeLife)
				for i, m := range messages {
					messages[i].OccurredAt = r.states[m.ID].UpdatedAt
				}
				if lasts = append(lasts, last(messages)); reversed {
					slices.Reverse(messages)
				}
				r.deliver(messages...)
				r.requireSettled(lasts...)
			}
		}
	})
}

func TestAGapHoldsOnlyItsOwnTicket(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		m, other := r.ticket("acme", "assign start resolve close"), r.ticket("acme", "assign")
		r.deliver(m[0], m[3], m[4], other[0], other[1])
		r.requireReport(m[0], other[1])
		require.Equal(t, []string{"1.4 gap", "1.5 behind"}, r.held())
		r.requireGap("acme/ticket/1", 2, 3)

		r.deliver(m[1])
		r.requireReport(m[1], other[1])
		r.requireGap("acme/ticket/1", 3, 3)

		r.deliver(m[2])
		r.requireSettled(m[4], other[1])
	})
}

func (r *rig) requireGap(stream string, from, to int64) admin.Gap {
	r.t.Helper()
	gaps := r.gaps()
	require.Len(r.t, gaps, 1)
	require.Equal(r.t, []any{stream, from, to}, []any{gaps[0].Stream, gaps[0].From, gaps[0].To})
	return gaps[0]
}

// A tickets database that was restored from a backup reuses ids and versions.
func TestAnotherEventAtAnAppliedVersionIsADeadLetter(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		m, restored := r.ticket("acme", "assign start"), newDesk(t, r.newURL()).ticket("acme", "reassign")
		r.deliver(m[0], m[1], restored[1])
		r.requireReport(m[1])
		dead := r.heldWhere(admin.Filter{Dead: true})
		require.Len(t, dead, 1)
		require.Equal(t, restored[1].ID, dead[0].ID)
		require.Contains(t, dead[0].Error, "diverged")

		r.deliver(m[2])
		_, err := r.admin.Discard(t.Context(), admin.Filter{IDs: []string{restored[1].ID}}, "from the restored copy")
		require.NoError(t, err)
		require.NoError(t, r.Drain(t.Context()))
		r.requireSettled(m[2])
	})
}

func TestALaterEventWaitsForTheEarlierOne(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		m := r.ticket("acme", "assign reassign")
		r.deliver(m[0], m[2], m[2])
		r.requireReport(m[0])
		r.deliver(m[1])
		r.requireSettled(m[2])
	})
}

func TestNothingShowsUntilADelayedOpenedArrives(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		m := r.ticket("acme", wholeLife)
		r.deliver(m[1:]...)
		r.requireReport()
		r.requireGap("acme/ticket/1", 1, 1)

		contracttest.Deliver(t, r.process(nil), m[0]) // what is held outlives its process
		r.requireSettled(last(m))
	})
}

func TestAnOpenedThatTheBrokerLostIsFetchedFromTheArchive(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		m := r.ticket("acme", wholeLife)
		r.deliver(m[1:]...)
		r.run(r.process(func(c *consumer.Config) { c.Archive = r.store }))
		r.await(last(m))
		r.deliver(m[0])
		r.requireSettled(last(m))
	})
}

func TestLostLastEventsAreFoundByComparingHeads(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		m, unseen := r.ticket("acme", "assign start"), r.ticket("globex", "assign")
		r.deliver(m[0])
		r.run(r.process(func(c *consumer.Config) { c.Archive, c.CompareInterval = r.store, time.Millisecond }))
		r.await(last(m))
		r.await(last(unseen))
		r.requireReport(last(m), last(unseen))
	})
}

func TestAnOpenedThatTheArchiveLacksStaysAVisibleGap(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		m, other := r.ticket("acme", "assign start"), r.ticket("acme", "assign")
		_, err := sqldb.Of(r.store).Exec(t.Context(), `DELETE FROM postrider.messages WHERE id = $1`, m[0].ID)
		require.NoError(t, err)
		r.deliver(m[1], m[2], other[1])
		stop := r.run(r.process(func(c *consumer.Config) { c.Archive = r.store }))
		r.await(other[1])
		testdb.WaitFor(t, "several attempts", func() bool { return r.gaps()[0].Attempts >= 5 })
		stop()

		require.Contains(t, r.requireGap("acme/ticket/1", 1, 1).Error, "pruned")
		require.Equal(t, []string{"1.2 gap", "1.3 behind"}, r.held())
		r.requireReport(other[1])

		r.deliver(m[0])
		r.requireSettled(m[2], other[1])
	})
}

func TestTheSameTicketIDInTwoTenantsIsTwoTickets(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		elsewhere := newDesk(t, r.newURL())
		elsewhere.states = r.states
		acme, globex := r.ticket("acme", "assign start resolve close"), elsewhere.ticket("globex", "reassign start")
		require.Equal(t, acme[0].Stream.ID, globex[0].Stream.ID)

		contracttest.Deliver(t, r, acme[0], globex[1], acme[1])
		r.requireReport(acme[1])
		contracttest.Deliver(t, r, globex[0], acme[2], globex[2], acme[3], acme[4])
		r.requireSettled(last(acme), last(globex))
	})
}

// In each round both start at once on a ticket that has no row yet.
func TestTwoConsumersRaceOnOneTicket(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		other, random := r.process(nil), rand.New(rand.NewPCG(1, 2))
		var lasts []outbox.Message
		for round := range 12 {
			m := r.ticket("acme", "assign start resolve close")
			lasts = append(lasts, last(m))
			shuffled := slices.Clone(m)
			random.Shuffle(len(m), func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
			shares := [][2][]outbox.Message{{m, m}, {{m[0], m[2], m[4]}, {m[1], m[3]}}, {m, shuffled}}[round%3]

			var group errgroup.Group
			for i, sink := range []outbox.Sink{r, other} {
				group.Go(func() error {
					for _, m := range shares[i] {
						if errs := sink.Publish(t.Context(), []outbox.Message{m}); errs != nil {
							return fmt.Errorf("version %d: %w", m.Version, errs[0])
						}
					}
					return nil
				})
			}
			require.NoError(t, group.Wait())
		}
		require.NoError(t, r.Drain(t.Context()))
		r.requireSettled(lasts...)
		require.EqualValues(t, 12*5, r.Stats().Applied+other.Stats().Applied)
	})
}

// The old build has never heard of Reopened.
func TestOldAndNewBuildsTogetherLoseNoEventOfANewType(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		old := r.process(func(c *consumer.Config) {
			c.Handlers = slices.DeleteFunc(c.Handlers, func(h consumer.Handler) bool { return h.EventType() == "ticket.reopened.v1" })
		})
		r.run(old)
		m, plain := r.ticket("acme", "assign start resolve close reopen start"), r.ticket("acme", "assign start")
		contracttest.Deliver(t, old, slices.Concat(m, plain)...)
		require.NoError(t, old.Drain(t.Context()))
		r.requireReport(m[4], last(plain))
		require.Equal(t, []string{"1.6 unhandled", "1.7 behind"}, r.held())

		r.run(r.Reports)
		lasts, random := []outbox.Message{last(m), last(plain)}, rand.New(rand.NewPCG(3, 4))
		for range 8 {
			life := r.ticket("acme", wholeLife)
			lasts = append(lasts, last(life))
			for _, m := range life {
				contracttest.Deliver(t, []outbox.Sink{old, old, r}[random.IntN(3)], m)
			}
		}
		for _, m := range lasts {
			r.await(m)
		}
		r.requireSettled(lasts...)
	})
}
