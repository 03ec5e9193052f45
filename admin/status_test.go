package admin_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

func TestADeadRelayShowsItsBacklog(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		testdb.Append(t, w.log, order("1"), event("a", ""))
		assert.Contains(t, w.status().Problems(time.Hour), admin.Problem{Kind: admin.DeliveryProblem, Text: "database shop has messages, and no route has ever run"})
		require.NoError(t, w.drain(relay.Route{Name: "all", Sink: accept}))
		require.NoError(t, w.drain(relay.Route{Name: "zeta", Sink: accept, Streams: outbox.Selection{Tenants: []string{"zeta"}}}))
		assert.Equal(t, &admin.Lag{}, w.status().Routes[0].Lag)

		testdb.Append(t, w.log, order("1"), event("b", ""), event("c", ""))
		testdb.Append(t, w.log, outbox.Stream{Tenant: "zeta", Type: "order", ID: "1"}, event("d", ""))
		exec(t, w.log, `UPDATE postrider.messages SET stored_at = {now} - 3600000000 WHERE id = 'b'`)
		status := w.status()
		all, zeta := status.Routes[0], status.Routes[1]
		assert.Equal(t, admin.Stopped, all.State)
		assert.Empty(t, all.Leader)
		assert.EqualValues(t, 3, all.Lag.Messages)
		assert.GreaterOrEqual(t, all.Lag.Seconds, 3600.0)
		assert.EqualValues(t, 1, zeta.Lag.Messages)
		assert.Less(t, zeta.Lag.Seconds, 3600.0)
		assert.Subset(t, status.Problems(time.Hour-time.Second), []admin.Problem{
			{Kind: admin.DeliveryProblem, Text: "route:all is stopped: no process runs it"},
			{Kind: admin.DeliveryProblem, Text: "route:all is more than 59m59s behind"}})
	})
}

func TestALateCommitBelowTheCursorIsLag(t *testing.T) {
	store := testdb.Open(t, testdb.PostgresURL(t))
	w := &world{Admin: must(admin.New(admin.Database{Store: store})), t: t, log: store}
	slow := must(store.DB().Begin())
	must(store.Append(t.Context(), slow, order("1"), outbox.NewStream, event("late", "")))
	testdb.Append(t, store, order("2"), event("early", ""))
	require.NoError(t, w.drain(relay.Route{Name: "main", Sink: accept}))
	assert.Zero(t, w.status().Routes[0].Lag.Messages)

	require.NoError(t, slow.Commit())
	assert.EqualValues(t, 1, w.status().Routes[0].Lag.Messages)
	assert.Equal(t, admin.Pending, must(w.TraceMessage(t.Context(), "late")).Messages[0].Deliveries[0].Outcome)
}

func TestRunningFailingAndPaused(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		sink := outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
			if !w.fixed.Load() {
				return outbox.FailAll(len(batch), outbox.Unavailable(errors.New("the broker is away"), 0))
			}
			return w.consumer.Publish(ctx, batch)
		})
		testdb.Append(t, w.log, order("1"), event("a", ""), event("b", ""))
		testdb.Background(t, must(relay.New(w.log, relay.Config{Logger: quiet, MaxBackoff: 50 * time.Millisecond}, relay.Route{Name: "main", Sink: sink})).Run)
		testdb.Background(t, func(ctx context.Context) error { return w.consumer.Run(ctx) })
		var status admin.Status
		until := func(what string, done func(admin.Route, admin.Consumer) bool) {
			testdb.WaitFor(t, what, func() bool {
				status = w.status()
				return len(status.Routes) == 1 && done(status.Routes[0], status.Consumers[0])
			})
		}
		until("the outage", func(r admin.Route, _ admin.Consumer) bool { return r.State == admin.Failing })
		assert.Contains(t, status.Routes[0].Error, "the broker is away")
		assert.NotEmpty(t, status.Routes[0].Leader)

		w.fixed.Store(true)
		until("delivery", func(r admin.Route, c admin.Consumer) bool {
			return r.State == admin.Running && r.Sent == 2 && r.Rate > 0 && c.State == admin.Running && c.Rate > 0
		})
		assert.Empty(t, status.Problems(time.Hour))

		require.NoError(t, w.Pause(t.Context(), billing))
		require.NoError(t, w.Pause(t.Context(), admin.RouteOwner("main")))
		until("the pause", func(r admin.Route, c admin.Consumer) bool {
			return r.State == admin.Paused && r.Leader == "" && c.State == admin.Paused
		})
		testdb.Append(t, w.log, order("1"), event("c", ""))
		assert.EqualValues(t, 1, w.status().Consumers[0].Lag.Messages)
		require.NoError(t, w.Resume(t.Context(), billing))
		require.NoError(t, w.Resume(t.Context(), admin.RouteOwner("main")))
		until("the rest", func(_ admin.Route, c admin.Consumer) bool { return c.Lag.Messages == 0 })
		assert.ElementsMatch(t, []string{"ada in books: pause consumer:billing (0) ", "ada in shop: pause route:main (0) ",
			"ada in books: resume consumer:billing (0) ", "ada in shop: resume route:main (0) "}, w.actions())
	})
}

func TestAConsumersLagNeedsItsLog(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		testdb.Append(t, w.log, order("1"), event("a", ""))
		testdb.Append(t, w.log, order("2"), event("poison", "bad"))
		w.deliver()
		testdb.Append(t, w.log, outbox.Stream{Type: "user", ID: "1"}, outbox.Raw{Type: "user.joined"})
		assert.Equal(t, &admin.Lag{}, w.status().Consumers[0].Lag, "neither held messages nor others' types are lag")

		testdb.Append(t, w.log, order("1"), event("b", ""), event("c", ""))
		require.NoError(t, w.drain(relay.Route{Name: "main", Sink: accept})) // they sit in a broker
		status := w.status()
		assert.Zero(t, status.Routes[0].Lag.Messages)
		assert.EqualValues(t, 2, status.Consumers[0].Lag.Messages)
		assert.False(t, status.Consumers[0].Lag.Estimated)

		assert.Nil(t, must(must(w.In("books")).Status(t.Context())).Consumers[0].Lag)

		require.NoError(t, w.log.Close())
		status, err := w.Status(t.Context())
		assert.ErrorContains(t, err, "database shop")
		assert.NotEmpty(t, status.Logs[0].Error)
		assert.Nil(t, status.Consumers[0].Lag)
	})
}

func TestAConsumerThatBeganAtTheEndIsNotBehind(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		testdb.Append(t, w.log, order("1"), event("old", ""))
		exec(t, w.log, `UPDATE postrider.messages SET stored_at = 1`)
		require.NoError(t, w.drain(relay.Route{Name: "main", Sink: w.consumer, StartAtEnd: true}))
		testdb.Append(t, w.log, order("2"), event("new", ""))
		w.deliver()
		assert.Equal(t, &admin.Lag{}, w.status().Consumers[0].Lag)
		assert.Equal(t, admin.Excluded, must(w.TraceMessage(t.Context(), "old")).Messages[0].Deliveries[0].Outcome)
	})
}

// withBacklog fills a log, and leaves the route "billing" at its start and the
// consumer having applied the first done messages.
func withBacklog(t testing.TB, store *outbox.Store, size, done int) *admin.Admin {
	c := must(consumer.New(store, consumer.Config{Name: "billing", Handlers: []consumer.Handler{consumer.Ignore("order.changed")}}))
	require.NoError(t, c.Drain(t.Context()))
	require.NoError(t, must(relay.New(store, relay.Config{Logger: quiet}, relay.Route{Name: "billing", Sink: c})).Drain(t.Context()))
	fill(t, store, size)
	exec(t, store, `INSERT INTO postrider.applied (consumer, lane, version)
		SELECT 'billing', 'acme/order/' || stream_id, 1 FROM postrider.messages WHERE position <= $1`, done)
	exec(t, store, `INSERT INTO postrider.inbox (consumer, id, version, applied_at)
		SELECT 'billing', id, 1, 1 FROM postrider.messages WHERE position <= $1`, done)
	return must(admin.New(admin.Database{Store: store}))
}

func TestALongBacklogIsEstimated(t *testing.T) {
	const size = 6000
	for _, done := range []int{0, 2345, size - 500} {
		t.Run(fmt.Sprint(done), func(t *testing.T) {
			testdb.Each(t, func(t *testing.T, store *outbox.Store) {
				status := must(withBacklog(t, store, size, done).Status(t.Context()))
				route, c := status.Routes[0].Lag, status.Consumers[0].Lag
				assert.EqualValues(t, size, route.Messages)
				assert.True(t, route.Estimated)
				assert.EqualValues(t, size-done, c.Messages)
				assert.Equal(t, size-done > 500, c.Estimated)
				assert.InDelta(t, float64(done)/1000, route.Seconds-c.Seconds, 0.2)
			})
		})
	}
}
