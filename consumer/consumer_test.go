package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

func TestEachKindOfHandlerSharesOneTransaction(t *testing.T) {
	onEachDriver(t, func(f *fixture) {
		c := f.consumer(consumer.Config{}, projectPages(), countLetters(), consumer.Handle(writeJournal))
		f.publish(c, msg("a", 1, "x"), msg("b", 1, "x"), msg("a", 2, "y"))
		f.publish(c, msg("a", 2, "y"), msg("a", 3, "x"))
		f.is("a=xyx, b=x", f.pages)
		f.is("x=3, y=1", f.letters)
		f.is("a1, a2, a3, b1", f.journal)
		require.Equal(f, consumer.Stats{Applied: 4, Duplicates: 1}, c.Stats())
	})
}

func TestRunRetriesRepairsAndRunsEffects(t *testing.T) {
	onEachDriver(t, func(f *fixture) {
		testdb.Append(f, f.store, pageStream("a"), typed{"x"}, typed{"y"}, typed{"z"})
		log := testdb.ReadAll(f, f.store)
		var folds, calls atomic.Int32
		config := consumer.Config{Archive: f.store, GapGrace: time.Millisecond, MaxBackoff: time.Millisecond}
		projection := f.consumer(config, pagesTable().Project(func(p *page, m outbox.Message, e typed) error {
			if folds.Add(1) < 4 {
				return errors.New("not yet")
			}
			return addText(p, m, e)
		}))
		config.Name, config.Start = "effects", consumer.FromBeginning()
		effects := f.consumer(config, consumer.Effect(func(context.Context, string, outbox.Message, typed) error {
			calls.Add(1)
			return nil
		}))
		for _, c := range []*consumer.Consumer{projection, effects} {
			f.run(c)
			f.publish(c, log[2])
			require.NoError(f, c.WaitFor(f.Context(), pageStream("a"), 3))
		}
		f.is("a=xyz", f.pages)
		require.EqualValues(f, 3, calls.Load())
		f.is("", f.held)
		f.is("", f.gaps)
	})
}

func TestAHandlersFollowUpEventsCommitWithIt(t *testing.T) {
	onEachDriver(t, func(f *fixture) {
		c := f.consumer(consumer.Config{}, consumer.Handle(func(ctx context.Context, tx *consumer.Tx, _ outbox.Message, e typed) error {
			if _, err := f.store.Append(ctx, tx, pageStream("echo"), outbox.AnyVersion, e); err != nil || e.Text != "!" {
				return err
			}
			return errors.New("too loud")
		}))
		for range 2 {
			f.publish(c, msg("a", 1, "x"), msg("b", 1, "!"), msg("a", 2, "y"))
		}
		f.publish(f.consumer(consumer.Config{Name: "echo"}, projectPages()), testdb.ReadAll(f, f.store)...)
		f.is("echo=xy", f.pages)
	})
}

func TestAPauseStopsEveryProcess(t *testing.T) {
	onEach(t, func(f *fixture) {
		require.ErrorIs(f, consumer.Pause(f.Context(), f.store, "test"), consumer.ErrNoConsumer)
		entered, release := make(chan struct{}), make(chan struct{})
		slow := f.consumer(consumer.Config{}, consumer.Handle(func(ctx context.Context, tx *consumer.Tx, m outbox.Message, e typed) error {
			close(entered)
			<-release
			return writeJournal(ctx, tx, m, e)
		}))
		other := f.consumer(consumer.Config{}, consumer.Handle(writeJournal))
		bystander := f.consumer(consumer.Config{Name: "bystander"}, projectPages())

		// It waits for the transaction in flight.
		var group sync.WaitGroup
		defer group.Wait()
		group.Go(func() { assert.Nil(f, slow.Publish(f.Context(), []outbox.Message{msg("a", 1, "x")})) })
		<-entered
		group.Go(func() {
			if f.db.IsPostgres() {
				f.becomes("1", func() string {
					return f.rows(`SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'advisory' AND datname = current_database()`)
				})
			}
			close(release)
		})
		require.NoError(f, consumer.Pause(f.Context(), f.store, "test"))
		f.is("a1", f.journal)

		batch := []outbox.Message{msg("a", 2, "x")}
		for _, c := range []*consumer.Consumer{slow, other} {
			require.ErrorIs(f, c.Publish(f.Context(), batch)[0], consumer.ErrPaused)
		}
		f.publish(bystander, msg("a", 1, "x"))
		require.NoError(f, consumer.Resume(f.Context(), f.store, "test"))
		f.publish(other, batch...)
		f.is("a1, a2", f.journal)
	})
}

func TestProcessesAndWorkersLoseNoUpdate(t *testing.T) {
	const streams, versions = 150, 4
	onEachDriver(t, func(f *fixture) {
		var all []outbox.Message
		for i := range streams * versions {
			all = append(all, msg(fmt.Sprint("s", i/versions, "."), int64(i%versions+1), fmt.Sprint(i%versions)))
		}
		var processes []*consumer.Consumer
		for range 4 {
			processes = append(processes, f.consumer(consumer.Config{Workers: 3}, projectPages(), countLetters()))
		}
		processes = append(processes, f.consumer(consumer.Config{Name: "another"}, countLetters()))
		var group sync.WaitGroup
		for i, c := range processes {
			group.Go(func() {
				mine := slices.Clone(all)
				rand.New(rand.NewPCG(uint64(i), 0)).Shuffle(len(mine), reflect.Swapper(mine))
				for batch := range slices.Chunk(mine, 50+i*i*45) {
					assert.Nil(f, c.Publish(f.Context(), batch))
				}
			})
		}
		group.Wait()
		require.Equal(f, "0123 150", f.rows(`SELECT text || ' ' || count(*) FROM pages GROUP BY text`))
		f.is("0=300, 1=300, 2=300, 3=300", f.letters)
		f.is("", f.held)
		f.is("", f.gaps)
		if f.db.IsPostgres() {
			f.store.DB().SetMaxIdleConns(0) // a connection reports its statistics as it closes
			require.Equal(f, "0", f.rows(`SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()`))
		}
	})
}

func TestRunLeavesNoGoroutine(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		url := newURL()
		defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
		f := newFixture(t, testdb.Open(t, url))
		defer f.store.Close()
		var o outside
		config := consumer.Config{Name: "effects", Start: consumer.FromBeginning(), Archive: f.store}
		for name, c := range map[string]*consumer.Consumer{
			"test":    f.consumer(consumer.Config{}, projectPages(), consumer.Handle(writeJournal)),
			"effects": f.consumer(config, o.effect(f, waitForRelease(nil))),
		} {
			defer testdb.Background(t, func(ctx context.Context) error {
				return c.Run(ctx, relay.Source(f.store, relay.Config{Logger: slog.New(slog.DiscardHandler)}, relay.Route{Name: name}))
			})()
		}
		id := f.logged(pageStream("a"), typed{"x"})[0].ID
		f.becomes("a=x", f.pages)
		f.becomes(id, o.called)
	})
}
