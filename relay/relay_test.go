package relay_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
	"github.com/postrider/postrider/relay"
)

// This test is not parallel, so that the only goroutines are its own.
func TestNoGoroutineOutlivesRun(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		defer goleak.VerifyNone(t, goleak.IgnoreCurrent(), goleak.IgnoreTopFunction("database/sql.(*DB).connectionCleaner"))
		write(t, store, "ab")
		working, down, stuck := newSink(t), newSink(t), newSink(t)
		down.fail(errDown)
		frozen, _ := stuck.freeze("a1")
		config := batchesOf(1)
		config.ShutdownTimeout = time.Millisecond
		_, stop := start(t, store, config, to(working), relay.Route{Name: "down", Sink: down}, relay.Route{Name: "stuck", Sink: stuck})
		<-frozen
		down.waitForCalls(t, 10)
		waitForRoute(t, store, `position = 2`)
		_, stopStandby := start(t, store, config, to(working))
		require.NoError(t, drain(t, store, config, relay.Route{Name: "drained", Sink: working}))
		stopStandby()
		stop()
	})
}

func TestNewNamesWhatIsWrong(t *testing.T) {
	store, ok := testdb.Open(t, testdb.SQLiteURL(t)), to(newSink(t))
	for want, c := range map[string]struct {
		config relay.Config
		routes []relay.Route
	}{
		"no routes":                 {},
		"BatchSize":                 {relay.Config{BatchSize: -1}, []relay.Route{ok}},
		"Lease":                     {relay.Config{Lease: 3}, []relay.Route{ok}},
		`route 2: the Name "a b"`:   {routes: []relay.Route{ok, {Name: "a b", Sink: ok.Sink}}},
		"route main has no Sink":    {routes: []relay.Route{{Name: route}}},
		"two routes are named main": {routes: []relay.Route{ok, ok}},
	} {
		_, err := relay.New(store, c.config, c.routes...)
		require.ErrorContains(t, err, want)
	}
	_, err := relay.New(nil, relay.Config{}, ok)
	require.ErrorContains(t, err, "store is nil")
}

func TestRoutesSelectAndMapOnTheirOwn(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "a")
		testdb.Append(t, store, outbox.Stream{Tenant: "globex", Type: "ticket", ID: "b"}, event)
		testdb.Append(t, store, outbox.Stream{Tenant: "acme", Type: "invoice", ID: "c"}, event)
		all, acme, invoices := newSink(t), newSink(t), newSink(t)
		acme.fail(errTooBig, "c1")
		routes := []relay.Route{to(all),
			{Name: "acme", Sink: acme, Streams: outbox.Selection{Tenants: []string{"acme"}}, Topic: func(m outbox.Message) string { return "acme." + m.Topic }},
			{Name: "invoices", Sink: invoices, Streams: outbox.Selection{StreamTypes: []string{"invoice"}}, Topic: func(outbox.Message) string { return "" }}}
		require.EqualError(t, drain(t, store, quick(), routes...), "route acme: "+relay.ErrHeld.Error())
		acme.heal()
		requestRetry(t, store, 0)
		require.NoError(t, drain(t, store, quick(), routes...))

		topics := func(s *sink) (topics []string) {
			for _, m := range s.messages() {
				topics = append(topics, name(&m)+" "+m.Topic)
			}
			return topics
		}
		require.Equal(t, []string{"a1 ticket", "b1 ticket", "c1 invoice"}, topics(all))
		require.Equal(t, []string{"a1 acme.ticket", "c1 acme.invoice"}, topics(acme))
		require.Equal(t, []string{"c1 invoice"}, topics(invoices))
		require.Equal(t, []int{3, 3, 3}, column[int](t, store, `SELECT position FROM postrider.routes`))
	})
}

func TestSlowRouteHoldsUpNoOther(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		slow, fast := newSink(t), newSink(t)
		frozen, thaw := slow.freeze("a1")
		start(t, store, batchesOf(2), relay.Route{Name: "slow", Sink: slow}, to(fast))
		write(t, store, "a")
		<-frozen
		write(t, store, strings.Repeat("a", 19))
		waitForRoute(t, store, `position = 20`)
		require.Zero(t, slow.distinct())
		thaw()
		slow.waitFor(t, "a20")
	})
}

func TestStartAtEndAppliesOnlyToANewRoute(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "a")
		s := newSink(t)
		late := relay.Route{Name: route, Sink: s, StartAtEnd: true}
		require.NoError(t, drain(t, store, quick(), late))
		write(t, store, "b")
		require.NoError(t, drain(t, store, quick(), late))
		require.Equal(t, []string{"b1"}, s.names())
		require.True(t, routeHas(t, store, `skipped_from = 0 AND skipped_to = 1`))
	})
}

func TestStartAtEndSendsWhatCommitsLater(t *testing.T) {
	t.Parallel()
	store, s := postgres(t), newSink(t)
	open := writeIn(t, store, begin(t, store), "a")
	write(t, store, "b")
	late := relay.Route{Name: route, Sink: s, StartAtEnd: true}
	require.NoError(t, drain(t, store, quick(), late))
	require.NoError(t, open.Commit())
	require.NoError(t, drain(t, store, quick(), late))
	require.Equal(t, []string{"a1"}, s.names())
}

func TestRewindMovesARunningRoute(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "aabb")
		s := newSink(t)
		s.fail(errTooBig, "b2")
		start(t, store, quick(), to(s))
		waitForRoute(t, store, `position = 4`)
		require.NoError(t, relay.Rewind(t.Context(), store, route, 1))
		waitForRoute(t, store, `position = 4`)
		require.Equal(t, []int{1, 2, 2}, []int{s.count("a1"), s.count("a2"), s.count("b1")})
		require.Equal(t, []string{"b2 rejected"}, heldNow(t, store))
		require.ErrorContains(t, relay.Rewind(t.Context(), store, route, -1), "negative")
	})
}

func TestPauseResumeAndRemove(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		s := newSink(t)
		s.fail(errTooBig, "z1")
		write(t, store, "az")
		r := newRelay(t, store, quick(), to(s))
		ended := outcome(t, r.Run)
		pause := func() {
			require.NoError(t, relay.Pause(t.Context(), store, route))
			waitForRoute(t, store, `leader = ''`)
		}
		s.waitFor(t, "a1")
		require.ErrorContains(t, r.Drain(t.Context()), "already running")
		require.ErrorContains(t, relay.Remove(t.Context(), store, route), "a relay is running it")

		pause()
		write(t, store, "bc")
		require.ErrorContains(t, drain(t, store, quick(), to(s)), "paused")
		require.NoError(t, r.Ready())
		require.NoError(t, relay.Rewind(t.Context(), store, route, 3))
		require.NoError(t, relay.Resume(t.Context(), store, route))
		s.waitFor(t, "c1")
		require.Equal(t, []string{"a1", "c1"}, s.names())
		require.True(t, routeHas(t, store, `skipped_from = 2 AND skipped_to = 3`))

		pause()
		require.NoError(t, relay.Remove(t.Context(), store, route))
		require.ErrorIs(t, ended(), relay.ErrNoRoute)
		require.ErrorIs(t, r.Ready(), relay.ErrNoRoute)
		require.Empty(t, heldNow(t, store))
		require.ErrorIs(t, relay.Pause(t.Context(), store, route), relay.ErrNoRoute)
		require.ErrorIs(t, relay.Remove(t.Context(), store, route), relay.ErrNoRoute)
	})
}

func TestStopFinishesTheBatchInFlight(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "aab")
		ctx, cancel := context.WithCancel(t.Context())
		s := newSink(t)
		s.play(func(ctx context.Context, _ *outbox.Message) error {
			cancel()
			return ctx.Err()
		})
		config := batchesOf(2)
		config.ShutdownTimeout = time.Hour
		require.NoError(t, newRelay(t, store, config, to(s)).Run(ctx))
		require.Equal(t, []string{"a1", "a2"}, s.names())
		require.True(t, routeHas(t, store, `position = 2 AND sent = 2 AND leader = ''`))
	})
}

func TestStopAbandonsABatchThatHangs(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "abc")
		s := newSink(t)
		frozen, _ := s.freeze("b1")
		config := batchesOf(1)
		config.ShutdownTimeout, config.PublishTimeout = 10*time.Millisecond, time.Hour
		r, stop := start(t, store, config, to(s))
		<-frozen
		stop()
		require.True(t, routeHas(t, store, `position = 1 AND leader = ''`))
		require.Empty(t, heldNow(t, store))
		require.ErrorContains(t, r.Ready(), "not running")
	})
}

func TestDrainEndsWhileWritersGoOn(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "aaaaaa")
		s := newSink(t)
		s.play(func(context.Context, *outbox.Message) error {
			write(t, store, "bb")
			return nil
		})
		require.NoError(t, drain(t, store, batchesOf(2), to(s)))
		require.Equal(t, 1, s.count("a6"))
	})
}

func TestDrainWaitsForAnotherLeader(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "a")
		leader, standby := newSink(t), newSink(t)
		frozen, thaw := leader.freeze("a1")
		start(t, store, quick(), to(leader))
		<-frozen
		r := newRelay(t, store, quick(), to(standby))
		drained := outcome(t, r.Drain)
		waitUntilReady(t, r, true)
		thaw()
		require.NoError(t, drained())
		require.Equal(t, []string{"a1"}, leader.names())
		require.Empty(t, standby.names())
	})
}

func TestDrainSaysWhyItDidNotFinish(t *testing.T) {
	t.Parallel()
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		store, err := connect.Open(newURL(), outbox.Config{})
		require.NoError(t, err)
		defer store.Close()
		s := newSink(t)
		require.ErrorIs(t, drain(t, store, quick(), to(s)), sqldb.ErrNotMigrated)

		require.NoError(t, store.Migrate(t.Context()))
		write(t, store, "a")
		ctx, cancel := context.WithCancel(t.Context())
		s.play(func(context.Context, *outbox.Message) error {
			cancel()
			return errDown
		})
		err = newRelay(t, store, quick(), to(s)).Drain(ctx)
		require.ErrorIs(t, err, context.Canceled)
		require.ErrorIs(t, err, errDown)
	})
}

func TestSourceFeedsTheSinkItIsGiven(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "a")
		s := newSink(t)
		testdb.Background(t, func(ctx context.Context) error {
			return relay.Source(store, quick(), relay.Route{Name: route}).Deliver(ctx, s)
		})
		s.waitFor(t, "a1")
	})
}
