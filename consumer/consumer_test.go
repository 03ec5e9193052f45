package consumer_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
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
		projection := f.consumer(config, consumer.Project(pagesTable(), func(p *page, m outbox.Message, e typed) error {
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
