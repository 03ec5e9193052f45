package relay_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

func TestOutageIsNeverCharged(t *testing.T) {
	// A sink that cannot tell an outage from a bad message gets the same treatment.
	for kind, failure := range map[string]error{"declared": errDown, "undeclared": errors.New("the broker is down")} {
		t.Run(kind, func(t *testing.T) {
			eachSink(t, func(t *testing.T, store *outbox.Store, s *sink) {
				write(t, store, "abab"+"cdcd"+"efgh")
				s.play(func(_ context.Context, m *outbox.Message) error {
					if name(m) == "a1" || name(m) == "b1" || name(m) == "a2" {
						return nil // it goes down within a batch
					}
					return failure
				})
				r, _ := start(t, store, batchesOf(4), to(s))
				s.waitForCalls(t, 60) // without a cap, the backoff would outlast the test
				require.ErrorContains(t, r.Ready(), "the broker is down")
				waitForRoute(t, store, `error LIKE '%broker is down%'`)
				require.Empty(t, heldNow(t, store))

				s.heal()
				waitForRoute(t, store, `position = 12 AND error = ''`)
				require.Len(t, s.names(), 12, "each is sent once, probes included")
				require.Empty(t, heldNow(t, store))
				require.NoError(t, r.Ready())
			})
		})
	}
}

func TestThrottledSinkHoldsNothing(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "abcdefghijklmnop")
		s := newSink(t)
		oneAtATime := outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
			return append(s.Publish(ctx, batch[:1]), outbox.FailAll(len(batch)-1, errDown)...)
		})
		require.NoError(t, drain(t, store, quick(), to(oneAtATime)))
		require.Equal(t, 16, s.distinct())
	})
}

func TestRetryAfterIsHonoured(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "ab")
		var calls []time.Time
		busy := outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
			if calls = append(calls, time.Now()); len(calls) > 4 {
				return nil
			}
			return outbox.FailAll(len(batch), outbox.Unavailable(errors.New("busy"), 50*time.Millisecond))
		})
		require.NoError(t, drain(t, store, quick(), to(busy)))
		for i := 1; i < len(calls); i++ {
			require.GreaterOrEqual(t, calls[i].Sub(calls[i-1]), 50*time.Millisecond)
		}
	})
}

func TestRejectedMessageHoldsOnlyItsStream(t *testing.T) {
	eachSink(t, func(t *testing.T, store *outbox.Store, s *sink) {
		write(t, store, "ababab")
		s.fail(errTooBig, "a2")
		r, stop := start(t, store, quick(), to(s))
		s.waitFor(t, "a1", "b3")
		waitForHeld(t, store, "a2 rejected", "a3 behind")
		require.Equal(t, []string{"too large", ""}, column[string](t, store, `SELECT error FROM postrider.held ORDER BY version`))
		require.NoError(t, r.Ready())

		stop()
		s.heal()
		write(t, store, "ab")
		start(t, store, quick(), to(s))
		s.waitFor(t, "b4")
		waitForHeld(t, store, "a2 rejected", "a3 behind", "a4 behind")

		requestRetry(t, store, 0)
		waitForHeld(t, store)
		write(t, store, "a")
		waitForRoute(t, store, `sent = 9`)
		require.ElementsMatch(t, testdb.ReadAll(t, store), s.messages())
	})
}

func TestHeldMessageKeepsItsBytesAndEnvelope(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		raw := outbox.Raw{Type: "blob", Payload: []byte("\x00\xff\\\"{"), ContentType: "application/octet-stream", Key: "k", Topic: "t",
			Headers: map[string]string{"é": "<\r\n>"}, Baseline: true}
		testdb.Append(t, store, stream("a"), raw, outbox.Raw{Type: "empty"})
		tx := begin(t, store)
		require.NoError(t, store.AppendUnordered(t.Context(), tx, "acme", raw, raw))
		require.NoError(t, tx.Commit())
		s := newSink(t)
		s.fail(outbox.Permanent(errors.New("bad \x00\xff text")))
		require.ErrorIs(t, drain(t, store, quick(), to(s)), relay.ErrHeld)

		s.heal()
		requestRetry(t, store, 0)
		require.NoError(t, drain(t, store, quick(), to(s)))
		require.ElementsMatch(t, testdb.ReadAll(t, store), s.messages())
	})
}

func TestDiscardTakesEffectInItsTurn(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "aaaa")
		s := newLenientSink()
		s.fail(errTooBig, "a1")
		require.ErrorIs(t, drain(t, store, quick(), to(s)), relay.ErrHeld)

		requestDiscard(t, store, 3)
		require.ErrorIs(t, drain(t, store, quick(), to(s)), relay.ErrHeld)
		require.Len(t, heldNow(t, store), 4)

		requestDiscard(t, store, 1)
		require.NoError(t, drain(t, store, quick(), to(s)))
		require.Equal(t, []string{"a2", "a4"}, s.names())
		require.Equal(t, []int{1, 3}, column[int](t, store, `SELECT version FROM postrider.discards WHERE reason = 'unwanted' ORDER BY 1`))
	})
}

func TestPoisonIsHeldOnlyOnceOthersSucceed(t *testing.T) {
	for situation, run := range map[string]int{"alone": 1, "before a long run of its stream": 120} {
		t.Run(situation, func(t *testing.T) {
			eachSink(t, func(t *testing.T, store *outbox.Store, s *sink) {
				write(t, store, strings.Repeat("a", run))
				s.fail(errPoison, "a1")
				start(t, store, batchesOf(10), to(s))
				s.waitForCalls(t, 10)
				require.Empty(t, heldNow(t, store), "so far this looks like an outage")

				write(t, store, "bb")
				s.waitFor(t, "b2")
				testdb.WaitFor(t, "the run to be held", func() bool { return len(heldNow(t, store)) == run })
				require.Equal(t, "a1 retry", heldNow(t, store)[0])

				s.heal()
				waitForHeld(t, store)
				require.Len(t, s.names(), run+2)
			})
		})
	}
}

func TestPoisonInTheLastBatchIsHeld(t *testing.T) {
	eachSink(t, func(t *testing.T, store *outbox.Store, s *sink) {
		write(t, store, "baa")
		s.fail(errPoison, "a1")
		require.ErrorIs(t, drain(t, store, quick(), to(s)), relay.ErrHeld)
		require.Equal(t, []string{"a1 retry", "a2 behind"}, heldNow(t, store))
	})
}

func TestOutageLeavesTheAttemptsOfAHeldMessage(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "ab")
		s := newSink(t)
		s.fail(errPoison, "a1")
		require.ErrorIs(t, drain(t, store, quick(), to(s)), relay.ErrHeld)
		attempts := column[int](t, store, `SELECT attempts FROM postrider.held`)
		require.GreaterOrEqual(t, attempts[0], 3)

		s.fail(errDown)
		start(t, store, quick(), to(s))
		s.waitForCalls(t, 2)
		require.Equal(t, attempts, column[int](t, store, `SELECT attempts FROM postrider.held WHERE error = 'the broker is down'`))
	})
}

func TestMissingDestinationHoldsUpNoOther(t *testing.T) {
	eachSink(t, func(t *testing.T, store *outbox.Store, s *sink) {
		write(t, store, "aa"+"bb")
		s.fail(errDown, "a1")
		start(t, store, batchesOf(2), to(s))
		s.waitFor(t, "b2")
		waitForHeld(t, store, "a1 retry", "a2 behind")
		require.Equal(t, []int{0, 0}, column[int](t, store, `SELECT attempts FROM postrider.held`))
		s.heal()
		s.waitFor(t, "a2")
	})
}

func TestMessageThatHangsTheSinkIsHeldAndRested(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "ab")
		s := newSink(t)
		s.freeze("a1")
		config := batchesOf(1)
		config.PublishTimeout = 100 * time.Millisecond
		require.ErrorIs(t, drain(t, store, config, to(s)), relay.ErrHeld)
		require.Equal(t, []string{"b1"}, s.names())
		require.GreaterOrEqual(t, column[int](t, store, `SELECT next_try - held_at FROM postrider.held`)[0], 400_000)
	})
}

func TestSlowSinkThatRunsOutOfTimeIsNotFailing(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "abcdef")
		s := newSink(t)
		slow := outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
			<-ctx.Done()
			return append(s.Publish(ctx, batch[:1]), outbox.FailAll(len(batch)-1, ctx.Err())...)
		})
		config := quick()
		config.PublishTimeout = 5 * time.Millisecond
		require.NoError(t, drain(t, store, config, to(slow)))
		require.Len(t, s.names(), 6)
	})
}

func TestHeldBacklogTakesTurnsWithTheLog(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, strings.Repeat("a", 30))
		s := newSink(t)
		s.fail(errTooBig, "a1")
		require.ErrorIs(t, drain(t, store, quick(), to(s)), relay.ErrHeld)

		requestRetry(t, store, 0)
		s.play(func(_ context.Context, m *outbox.Message) error {
			if name(m) == "a2" {
				write(t, store, "b")
			}
			if s.count("b1") == 0 {
				time.Sleep(100 * time.Millisecond) // a slow sink
			}
			return nil
		})
		start(t, store, batchesOf(1), to(s))
		s.waitFor(t, "a30", "b1")
		require.Equal(t, "a30", s.names()[30])
	})
}

func TestRandomFailuresKeepEveryStreamInOrder(t *testing.T) {
	eachSink(t, func(t *testing.T, store *outbox.Store, s *sink) {
		write(t, store, strings.Repeat("aabacdaefbgh", 8))
		random := rand.New(rand.NewPCG(1, 2))
		var rejections atomic.Int32
		s.play(func(context.Context, *outbox.Message) error {
			switch n := random.IntN(100); {
			case n < 20:
				return errPoison
			case n < 35:
				return errDown
			case n < 38:
				rejections.Add(1)
				return errTooBig
			}
			return nil
		})
		start(t, store, batchesOf(16), to(s))
		testdb.WaitFor(t, "every message", func() bool {
			requestRetry(t, store, 0)
			return s.distinct() == 96
		})
		require.Positive(t, rejections.Load())
		require.Len(t, s.names(), 96)
	})
}

func TestWrongNumberOfResultsCountsNothingAsSent(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "abc")
		r, _ := start(t, store, quick(), to(outbox.SinkFunc(func(context.Context, []outbox.Message) []error { return []error{nil} })))
		testdb.WaitFor(t, "the complaint", func() bool { return strings.Contains(fmt.Sprint(r.Ready()), "1 results for 3") })
		require.True(t, routeHas(t, store, `position = 0 AND sent = 0`))
	})
}

func TestSinkThatNeverReturnsIsNotReady(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "a")
		released := make(chan struct{})
		defer close(released)
		config := quick()
		config.PublishTimeout = time.Millisecond
		start(t, store, config, to(outbox.SinkFunc(func(context.Context, []outbox.Message) []error {
			<-released
			return nil
		})))
		waitForRoute(t, store, `error LIKE '%has not returned%'`)
	})
}

func TestTombstoneBlanksWhatIsHeldBeforeIt(t *testing.T) {
	each(t, func(t *testing.T, store *outbox.Store) {
		write(t, store, "aa")
		s := newSink(t)
		s.fail(errTooBig)
		require.ErrorIs(t, drain(t, store, quick(), to(s)), relay.ErrHeld)

		// This leaves the held rows as an erasure does that commits just before them.
		testdb.Append(t, store, stream("a"), outbox.Raw{Type: "erased"})
		exec(t, store, `UPDATE postrider.messages SET flags = $1, payload = $2`, sqldb.FlagErased, []byte{})
		s.heal()
		require.NoError(t, drain(t, store, quick(), to(s)))
		require.Equal(t, []string{"a1", "a2", "a3"}, s.names())
		for _, m := range s.messages() {
			require.True(t, m.Erased)
			require.Empty(t, m.Payload)
		}
	})
}
