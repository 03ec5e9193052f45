package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
)

// An outside is the world that effects call.
type outside struct {
	mu    sync.Mutex
	calls []string
	keys  map[string]string // by message id
}

// effect records each call, and then runs rest, if given.
func (o *outside) effect(t testing.TB, rest func(context.Context, outbox.Message) error) consumer.Handler {
	return consumer.Effect(func(ctx context.Context, key string, m outbox.Message, _ typed) error {
		o.mu.Lock()
		if o.keys == nil {
			o.keys = map[string]string{}
		}
		for id, known := range o.keys {
			assert.Equal(t, id == m.ID, known == key, "a key belongs to one message")
		}
		o.calls, o.keys[m.ID] = append(o.calls, m.ID), key
		o.mu.Unlock()
		if rest == nil {
			return nil
		}
		return rest(ctx, m)
	})
}

// called lists the calls by the first letter of their ids, and then in the order made.
func (o *outside) called() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return strings.Join(slices.SortedStableFunc(slices.Values(o.calls), func(a, b string) int { return int(a[0]) - int(b[0]) }), " ")
}

func waitForRelease(release chan struct{}) func(context.Context, outbox.Message) error {
	return func(ctx context.Context, _ outbox.Message) error {
		select {
		case <-release:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

var fromBeginning = consumer.Config{Start: consumer.FromBeginning()}

func TestEffectsRunInOrderAndAFailureRepeatsNoNeighbour(t *testing.T) {
	onEach(t, func(f *fixture) {
		var o outside
		config := fromBeginning
		config.MaxAttempts = 2
		c := f.consumer(config, consumer.Ignore("page.renamed"), o.effect(f, func(_ context.Context, m outbox.Message) error {
			if m.ID == "b2" {
				panic("s3cret")
			}
			return nil
		}))
		batch := []outbox.Message{msg("a", 4, ""), msg("a", 1, ""), at("a", 2, renamed{}), msg("a", 3, ""),
			msg("b", 1, ""), msg("b", 2, ""), msg("b", 3, ""), loose("loose", "")}
		f.publish(c, batch...)
		f.is("", o.called)
		f.drain(c)
		f.is("a1 a3 a4 b1 b2 loose", o.called)
		f.is("b2 retry/1, b3 behind", f.held)

		f.publish(c, batch...)
		f.skipTheWait()
		f.drain(c)
		f.is("b2 dead/2, b3 behind", f.held)
		f.discard("b2")
		f.drain(c)
		f.is("a1 a3 a4 b1 b2 b2 b3 loose", o.called)
		f.is("", f.held)
		require.NotContains(f, f.logs.String(), "s3cret")
	})
}

func TestEffectsAreBoundedAndHoldNoTransaction(t *testing.T) {
	onEach(t, func(f *fixture) {
		var o outside
		release := make(chan struct{})
		config := fromBeginning
		config.MaxEffects = 3
		c := f.consumer(config, o.effect(f, waitForRelease(release)))
		f.store.DB().SetMaxOpenConns(1) // so that any open transaction would stop the test
		for _, id := range []string{"a", "b", "c", "d", "e"} {
			f.publish(c, msg(id, 1, ""), msg(id, 2, ""))
		}
		f.run(c)
		running := func() string {
			return f.rows(`SELECT count(*) FROM postrider.held WHERE reason = 'running'`) + fmt.Sprint(" of ", len(strings.Fields(o.called())))
		}
		for calls := 3; calls <= 6; calls++ {
			f.becomes(fmt.Sprint("3 of ", calls), running)
			release <- struct{}{}
		}
		close(release)
		f.becomes("", f.held)
		f.is("a1 a2 b1 b2 c1 c2 d1 d2 e1 e2", o.called)
	})
}

func TestSeveralProcessesRunEachEffectOnce(t *testing.T) {
	onEach(t, func(f *fixture) {
		var calls atomic.Int32
		var batch []outbox.Message
		for i := range 40 {
			batch = append(batch, loose(fmt.Sprint("loose", i), ""), msg(fmt.Sprint("s", i/2, "."), int64(i%2+1), ""))
		}
		var processes []*consumer.Consumer
		for range 4 {
			processes = append(processes, f.consumer(fromBeginning, consumer.Effect(func(context.Context, string, outbox.Message, typed) error {
				calls.Add(1)
				return nil
			})))
		}
		var group sync.WaitGroup
		for _, c := range processes {
			group.Go(func() {
				assert.Nil(f, c.Publish(f.Context(), batch))
				assert.NoError(f, c.Drain(f.Context()))
			})
		}
		group.Wait()
		f.is("", f.held)
		require.EqualValues(f, len(batch), calls.Load())
	})
}

func TestEffectsPassOverWhatIsNotNews(t *testing.T) {
	onEach(t, func(f *fixture) {
		old, unknown, timeless := msg("a", 1, ""), at("a", 2, renamed{}), msg("b", 1, "")
		old.OccurredAt, unknown.OccurredAt, timeless.OccurredAt = time.Now().Add(-time.Hour), time.Now().Add(-time.Hour), time.Time{}
		for name, start := range map[string]consumer.Start{"now": consumer.FromNow(), "from": consumer.From(time.Now().Add(-time.Minute))} {
			var o outside
			config := consumer.Config{Name: name, Start: start}
			first := f.consumer(config, o.effect(f, nil))
			news := msg("a", 4, "") // after New, but before the consumer has met the database
			f.publish(first, old)

			restarted := f.consumer(config, o.effect(f, nil))
			f.publish(restarted, unknown, at("a", 3, copied{}), news, timeless, msg("c", 1, ""))
			f.publish(restarted, tombstone("c", 2))
			f.drain(restarted)
			f.is("a4", o.called)
			f.is("b1 dead/1", f.held)
			f.exec(`DELETE FROM postrider.held`)
		}
	})
}

func TestAnEffectCutOffByShutdownIsChargedNothing(t *testing.T) {
	onEach(t, func(f *fixture) {
		var o outside
		config := fromBeginning
		config.MaxAttempts = 1
		c := f.consumer(config, o.effect(f, func(ctx context.Context, m outbox.Message) error {
			if <-ctx.Done(); m.ID == "a1" {
				return errors.New("interrupted")
			}
			return nil // it finished in time
		}))
		f.publish(c, msg("a", 1, ""), msg("b", 1, ""))
		stop := f.run(c)
		f.becomes("a1 b1", o.called)
		stop()
		f.is("a1 queued", f.held)
		f.drain(f.consumer(config, o.effect(f, nil)))
		f.is("a1 a1 b1", o.called)
		f.is("", f.held)
	})
}

func TestAnEffectThatHangsIsAFailure(t *testing.T) {
	onEach(t, func(f *fixture) {
		var o outside
		config := fromBeginning
		config.HandlerTimeout = time.Millisecond
		c := f.consumer(config, o.effect(f, waitForRelease(nil)))
		f.publish(c, msg("a", 1, ""))
		f.drain(c)
		f.is("a1 retry/1", f.held)
		require.Contains(f, f.heldError("a1"), "timed out")
	})
}

func TestAClaimKeepsOthersOffUntilItRunsOut(t *testing.T) {
	onEach(t, func(f *fixture) {
		var o outside
		release := make(chan struct{})
		config := fromBeginning
		config.MaxEffects = 1 // so that the frozen process takes nothing more
		frozen, other := f.consumer(config, o.effect(f, waitForRelease(release))), f.consumer(config, o.effect(f, nil))
		f.publish(frozen, msg("a", 1, ""), msg("a", 2, ""))
		stop := f.run(frozen)
		f.becomes("a1", o.called)
		f.publish(other, msg("a", 1, ""))
		f.drain(other)
		f.is("a1 running, a2 behind", f.held)

		f.skipTheWait()
		f.drain(other)
		f.is("a1 a1 a2", o.called)
		stop() // its late failure changes nothing
		f.is("", f.held)
	})
}

// As after an outage of the database that outlasts a claim.
func TestALateResultLeavesAnotherProcessItsClaim(t *testing.T) {
	onEach(t, func(f *fixture) {
		var o outside
		releaseFirst, releaseSecond := make(chan struct{}), make(chan struct{})
		config := fromBeginning
		config.MaxEffects = 1
		first, second := f.consumer(config, o.effect(f, waitForRelease(releaseFirst))), f.consumer(config, o.effect(f, waitForRelease(releaseSecond)))
		f.publish(first, msg("a", 1, ""), msg("a", 2, ""))
		var draining sync.WaitGroup
		draining.Go(func() { assert.NoError(f, first.Drain(f.Context())) })
		f.becomes("a1", o.called)
		f.skipTheWait()
		f.run(second)
		f.becomes("a1 a1", o.called)

		close(releaseFirst)
		draining.Wait()
		f.is("a1 a1", o.called)
		close(releaseSecond)
		f.becomes("", f.held)
		f.is("a1 a1 a2", o.called)
	})
}

func TestAnUngatedEffectIsRecordedThoughOvertaken(t *testing.T) {
	onEach(t, func(f *fixture) {
		var o outside
		release := make(chan struct{})
		config := fromBeginning
		config.Ungated, config.MaxEffects = true, 1
		c := f.consumer(config, o.effect(f, waitForRelease(release)))
		f.publish(c, msg("a", 5, ""))
		f.run(c)
		f.becomes("a5", o.called)
		f.publish(c, msg("a", 3, ""))
		close(release)
		f.becomes("", f.held)
		f.is("a5 a3", o.called)
	})
}

func TestAPauseRecordsRunningEffectsAndStartsNone(t *testing.T) {
	onEach(t, func(f *fixture) {
		var o outside
		release := make(chan struct{})
		c := f.consumer(fromBeginning, o.effect(f, waitForRelease(release)))
		f.publish(c, msg("a", 1, ""), msg("a", 2, ""))
		f.run(c)
		f.becomes("a1", o.called)
		require.NoError(f, consumer.Pause(f.Context(), f.store, "test"))
		close(release)
		f.becomes("a2 behind", f.held)
		require.ErrorIs(f, c.Drain(f.Context()), consumer.ErrPaused)
		f.is("a1", o.called)
		require.NoError(f, consumer.Resume(f.Context(), f.store, "test"))
		testdb.WaitFor(f, "the second effect", func() bool { return o.called() == "a1 a2" })
	})
}

// quickThenSlow runs effects that are quick until the consumer claims ahead, and
// then wait for release. It returns once they wait.
func quickThenSlow(f *fixture, release chan struct{}) (calls *atomic.Int32) {
	calls = new(atomic.Int32)
	var slow atomic.Bool
	config := fromBeginning
	config.MaxEffects, config.MaxAttempts = 2, 1
	c := f.consumer(config, consumer.Effect(func(ctx context.Context, _ string, m outbox.Message, _ typed) error {
		calls.Add(1)
		if slow.Load() || f.rows(`SELECT count(*) FROM postrider.held WHERE reason = 'running' HAVING count(*) > 4`) != "" {
			slow.Store(true)
			return waitForRelease(release)(ctx, m)
		}
		return nil
	}))
	var batch []outbox.Message
	for i := range 200 {
		batch = append(batch, loose(fmt.Sprint("loose", i), ""))
	}
	f.publish(c, batch...)
	f.run(c)
	testdb.WaitFor(f, "claims beyond MaxEffects", slow.Load)
	return calls
}

func TestClaimsThatCannotStartAreHandedBackBeforeAPauseReturns(t *testing.T) {
	onEach(t, func(f *fixture) {
		release := make(chan struct{})
		calls := quickThenSlow(f, release)
		require.NoError(f, consumer.Pause(f.Context(), f.store, "test"))
		started := calls.Load()
		close(release)
		f.becomes("queued", func() string { return f.rows(`SELECT DISTINCT reason FROM postrider.held`) })
		require.Equal(f, started, calls.Load())

		require.NoError(f, consumer.Resume(f.Context(), f.store, "test"))
		f.becomes("", f.held)
		require.EqualValues(f, 200, calls.Load())
	})
}

func TestNoClaimedEffectStartsOnceAnErasureHasReturned(t *testing.T) {
	onEach(t, func(f *fixture) {
		release := make(chan struct{})
		calls := quickThenSlow(f, release)
		_, err := archive.EraseTenant(f.Context(), f.store, "acme", archive.EraseConfig{SkipVacuum: true})
		require.NoError(f, err)
		started := calls.Load()
		close(release)
		f.becomes("", f.held)
		require.Equal(f, started, calls.Load())
	})
}

func TestNoClaimedEffectStartsOnceATombstoneIsAccepted(t *testing.T) {
	onEach(t, func(f *fixture) {
		release := make(chan struct{})
		other := f.consumer(fromBeginning, new(outside).effect(f, nil))
		calls := quickThenSlow(f, release)
		f.publish(other, tenantsTombstone())
		started := calls.Load()
		close(release)
		f.becomes("", f.held)
		require.Equal(f, started, calls.Load())
	})
}

func TestAClaimSeesWhatCommitsBesideIt(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(*sqldb.Tx) error{
		"an erasure": func(tx *sqldb.Tx) error { return eraseHeld(tx, msg("a", 1, "")) },
		"a discard": func(tx *sqldb.Tx) error {
			_, err := held.RequestDiscard(tx, []int64{1}, "not needed")
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, testdb.Open(t, testdb.PostgresURL(t)))
			var o outside
			c := f.consumer(fromBeginning, o.effect(f, nil))
			f.publish(c, msg("a", 1, ""))
			var draining sync.WaitGroup
			require.NoError(f, f.db.Update(f.Context(), func(tx *sqldb.Tx) error {
				err := change(tx)
				draining.Go(func() { assert.NoError(f, c.Drain(f.Context())) })
				f.becomes("1", func() string {
					return f.rows(`SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()`)
				})
				return err
			}))
			draining.Wait()
			f.is("", o.called)
			f.is("", f.held)
		})
	}
}

func TestFewEffectsAreEverUnrecorded(t *testing.T) {
	onEach(t, func(f *fixture) {
		config := fromBeginning
		config.MaxEffects = 2
		c := f.consumer(config, consumer.Effect(func(context.Context, string, outbox.Message, typed) error {
			assert.Empty(f, f.rows(`SELECT count(*) FROM postrider.held WHERE reason = 'running' HAVING count(*) > 8`))
			return nil
		}))
		var batch []outbox.Message
		for i := range 100 {
			batch = append(batch, msg(fmt.Sprint("s", i, "."), 1, ""))
		}
		f.publish(c, batch...)
		f.drain(c)
		f.is("", f.held)
	})
}

func TestAnErasedEffectKeepsItsPlaceAndLeavesNoError(t *testing.T) {
	onEach(t, func(f *fixture) {
		var o outside
		release := make(chan struct{})
		config := fromBeginning
		config.MaxEffects = 2
		slow := f.consumer(config, o.effect(f, func(ctx context.Context, m outbox.Message) error {
			if err := waitForRelease(release)(ctx, m); err != nil || m.ID == "a3" {
				return err
			}
			return outbox.Permanent(errors.New(string(m.Payload)))
		}))
		other := f.consumer(config, o.effect(f, nil))
		f.publish(slow, msg("a", 1, "s3cret"), loose("loose", "s3cret"))
		settleStaleRead, err := other.ReadDue(f.Context())
		require.NoError(f, err)
		f.run(slow)
		f.becomes("a1 loose", o.called)

		f.publish(other, tombstone("a", 2), msg("a", 3, ""), tenantsTombstone())
		require.NoError(f, settleStaleRead())
		f.drain(other)
		f.is("a1 loose", o.called)
		f.is("loose running, a1 running, a2 behind, a3 behind", f.held)
		require.Empty(f, string(f.heldMessage("a1").Payload)+string(f.heldMessage("loose").Payload))

		close(release)
		f.becomes("", f.held)
		f.is("a1 a3 loose", o.called)
	})
}
