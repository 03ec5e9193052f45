package relay_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

func TestStandbyTakesOverOnACleanStop(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		first, second := newSink(t), newSink(t)
		_, stop := start(t, store, quick(), to(first))
		waitForRoute(t, store, `leader <> ''`)
		standby, _ := start(t, store, quick(), to(second))
		waitUntilReady(t, standby, true)
		write(t, store, "a")
		first.waitFor(t, "a1")

		stop() // the lease would last an hour
		write(t, store, "b")
		second.waitFor(t, "b1")
		require.Equal(t, []string{"b1"}, second.names())
	})
}

func TestStandbyTakesOverOnceACrashedLeadersLeaseLapses(t *testing.T) {
	t.Parallel()
	url := testdb.PostgresURL(t)
	store, proxy := testdb.Open(t, url), testbroker.NewProxy(t, url)
	config := quick()
	config.Lease = 0 // the default
	write(t, store, "aa")
	first, second := newSink(t), newSink(t)
	frozen, _ := first.freeze("a2")
	start(t, testdb.Open(t, proxy.URL), config, to(first))
	<-frozen

	proxy.Cut()
	require.True(t, routeHas(t, store, `lease_until <= {now} + 3000000`))
	start(t, store, config, to(second))
	second.waitFor(t, "a1", "a2")
}

func TestFrozenLeaderWakesAndChangesNothing(t *testing.T) {
	for verdict, result := range map[string]error{"accepted": nil, "rejected": errTooBig} {
		t.Run(verdict, func(t *testing.T) {
			each(t, func(t *testing.T, store *outbox.Store) {
				write(t, store, "a")
				frozen, thawed := make(chan struct{}), make(chan struct{})
				thaw := sync.OnceFunc(func() { close(thawed) })
				defer thaw()
				stale := outbox.SinkFunc(func(context.Context, []outbox.Message) []error {
					close(frozen) // a second call would panic
					<-thawed
					return []error{result}
				})
				_, stopStale := start(t, store, quick(), to(stale))
				<-frozen

				successor := newSink(t)
				write(t, store, "aa")
				start(t, store, quick(), to(successor))
				testdb.WaitFor(t, "the takeover", func() bool {
					exec(t, store, `UPDATE postrider.routes SET lease_until = 0 WHERE epoch = 1`)
					return routeHas(t, store, `epoch = 2`)
				})
				waitForRoute(t, store, `position = 3`)

				thaw()
				stopStale()
				require.True(t, routeHas(t, store, `position = 3 AND sent = 3 AND epoch = 2 AND leader <> ''`))
				require.Empty(t, heldNow(t, store))
			})
		})
	}
}

func TestDeposedLeaderStepsDownAndStandsBy(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "a")
		called, cancelled := make(chan struct{}), make(chan struct{})
		s := newSink(t)
		s.play(func(ctx context.Context, _ *outbox.Message) error {
			s.heal()
			close(called)
			<-ctx.Done()
			close(cancelled)
			return ctx.Err()
		})
		config := quick()
		config.PublishTimeout = time.Hour
		r, _ := start(t, store, config, to(s))
		<-called
		exec(t, store, `UPDATE postrider.routes SET epoch = epoch + 1, leader = 'another'`)
		<-cancelled
		require.NoError(t, r.Ready())

		require.NoError(t, relay.Rewind(t.Context(), store, route, 0))
		s.waitFor(t, "a1")
	})
}
