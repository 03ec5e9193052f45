package consumer_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
)

func forgetJournal(ctx context.Context, tx *consumer.Tx, m outbox.Message) error {
	_, err := tx.ExecContext(ctx, `DELETE FROM journal WHERE id LIKE $1`, m.Stream.ID+"%")
	return err
}

func TestNoOrderOfArrivalKeepsErasedData(t *testing.T) {
	// The second is a dead letter, whose error quotes it.
	history := func(id string) []outbox.Message {
		last := tombstone(id, 4)
		last.Type = outbox.TombstoneType
		return []outbox.Message{msg(id, 1, "x"), msg(id, 2, "!"), msg(id, 3, "y"), last}
	}
	onEach(t, func(f *fixture) {
		for name, ungated := range map[string]bool{"gated": false, "ungated": true} {
			c := f.consumer(consumer.Config{Name: name, Ungated: ungated, MaxAttempts: 1}, pagesTable().Project(failOn("!")),
				consumer.Handle(writeJournal), consumer.HandleErasure(forgetJournal))
			var all []outbox.Message
			for _, batch := range inEveryOrder(history) {
				f.publish(c, batch...)
				all = append(all, batch...)
			}
			f.publish(c, history("together")...)
			for range 2 {
				f.is("", f.pages)
				f.is("", f.journal)
				f.is("", f.held)
				f.is("", f.gaps)
				f.publish(c, all...)
			}

			// The stream's versions go on, and an old tombstone leaves the new row alone.
			f.publish(c, msg("together", 5, "new"))
			f.publish(c, tombstone("together", 3), history("together")[3])
			f.is("together=new", f.pages)
			f.publish(c, tombstone("together", 6))
		}
	})
}

func TestATombstoneReleasesWhatComesAfterIt(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{MaxAttempts: 1}, pagesTable().Project(failOn("!")))
		f.publish(c, msg("a", 1, "x"), msg("a", 2, "!"), msg("a", 5, "z"), msg("b", 1, "x"), loose("loose", "!"))
		f.is("loose dead/1, a2 dead/1, a5 behind", f.held)
		erased := loose("loose", "")
		erased.Erased = true
		f.publish(c, tombstone("a", 4), erased)
		f.is("a=z, b=x", f.pages)
		f.is("", f.held)
	})
}

func TestAFailedErasureIsKeptAndRetried(t *testing.T) {
	onEach(t, func(f *fixture) {
		broken := true
		c := f.consumer(consumer.Config{}, consumer.Handle(writeJournal),
			consumer.HandleErasure(func(ctx context.Context, tx *consumer.Tx, m outbox.Message) error {
				if broken {
					return errors.New("broken")
				}
				return forgetJournal(ctx, tx, m)
			}))
		f.publish(c, msg("a", 1, "x"), msg("a", 3, "x"))
		for _, m := range []outbox.Message{tombstone("a", 3), tombstone("a", 3), msg("a", 2, "x"), msg("a", 3, "x")} {
			f.publish(c, m)
			f.is("a3 retry/1", f.held)
			f.is("a1", f.journal)
			f.is("", f.gaps)
			require.True(f, f.heldMessage("a3").Erased)
		}
		broken = false
		f.skipTheWait()
		f.drain(c)
		f.is("", f.journal)
		f.is("", f.held)
	})
}

// eraseHeld does to a lane what an erasure in the consumer's own database does.
func eraseHeld(tx *sqldb.Tx, upTo outbox.Message) error {
	owner := held.Consumer("test")
	if err := owner.Erase(tx, []*outbox.Message{&upTo}); err != nil {
		return err
	}
	_, err := owner.Wake(tx, []string{held.Lane(&upTo)})
	return err
}

func TestHeldMessagesThatWereBlankedInPlaceAreTombstones(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{MaxAttempts: 1}, pagesTable().Project(failOn("!")))
		f.publish(c, msg("a", 1, "x"), msg("a", 2, "!"), msg("a", 4, "y"))
		require.NoError(f, f.db.Update(f.Context(), func(tx *sqldb.Tx) error { return eraseHeld(tx, tombstone("a", 5)) }))
		require.Empty(f, f.heldError("a2")+string(f.heldMessage("a2").Payload)+string(f.heldMessage("a4").Payload))
		f.publish(c, msg("a", 2, "!"))
		f.drain(c)
		f.publish(c, msg("a", 3, "z"))
		f.is("", f.pages)
		f.is("", f.held)
	})
}

func TestARetryThatWasReadBeforeItsErasureIsNotApplied(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{}, consumer.Handle(func(context.Context, *consumer.Tx, outbox.Message, typed) error { return errors.New("broken") }))
		f.publish(c, loose("loose", "s3cret"))
		f.skipTheWait()
		fixed := f.consumer(consumer.Config{}, consumer.Handle(writeJournal))
		settle, err := fixed.ReadDue(f.Context())
		require.NoError(f, err)
		_, err = archive.EraseTenant(f.Context(), f.store, "acme", archive.EraseConfig{SkipVacuum: true})
		require.NoError(f, err)
		require.NoError(f, settle())
		f.drain(fixed)
		f.is("", f.journal)
		f.is("", f.held)
	})
}

// A route writes the result of a try with no look at the row.
func TestAFailureOfWhatWasErasedMeanwhileLeavesNoError(t *testing.T) {
	onEach(t, func(f *fixture) {
		m := loose("loose", "s3cret")
		reject := func(tx *sqldb.Tx) error {
			return held.Route("test").Put(tx, []held.Hold{{Message: &m, Reason: held.Rejected, Err: errors.New("s3cret"), Delay: held.Never}})
		}
		require.NoError(f, f.db.Update(f.Context(), reject))
		_, err := archive.EraseTenant(f.Context(), f.store, "acme", archive.EraseConfig{SkipVacuum: true})
		require.NoError(f, err)
		require.NoError(f, f.db.Update(f.Context(), reject))
		f.is("loose behind", f.held)
		require.Empty(f, f.heldError("loose"))
	})
}

func TestWhatATenantsTombstoneHasOvertakenIsStale(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{}, consumer.Handle(writeJournal))
		beside, overtaken, foreign, backdated := loose("beside", ""), loose("overtaken", ""), loose("foreign", ""), loose("backdated", "")
		erasure, later, timeless := tenantsTombstone(), loose("later", ""), loose("timeless", "")
		overtaken.Position, erasure.Position, backdated.Position = 1, 2, 3
		foreign.Stream.Tenant, later.OccurredAt, timeless.OccurredAt = "globex", erasure.OccurredAt.Add(time.Second), time.Time{}
		older := tenantsTombstone()
		older.ID, older.OccurredAt = "older", overtaken.OccurredAt.Add(-time.Hour)

		f.publish(c, erasure, beside)
		f.publish(c, older)
		f.publish(c, overtaken, foreign, backdated, later, timeless, msg("a", 1, ""))
		f.is("a1, backdated, foreign, later, timeless", f.journal)
		f.is("", f.held)
	})
}

func TestATenantsTombstoneErasesItsEarlierDeadLettersWithNoStream(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{}, consumer.Handle(func(context.Context, *consumer.Tx, outbox.Message, typed) error {
			return outbox.Permanent(errors.New("refused"))
		}))
		early, foreign, erasure, late := loose("early", "x"), loose("foreign", "x"), tenantsTombstone(), loose("late", "x")
		foreign.Stream.Tenant, late.OccurredAt = "globex", erasure.OccurredAt.Add(time.Second)
		f.publish(c, early, foreign, late, msg("a", 1, "x"))
		f.publish(c, erasure)
		f.is("foreign dead/1, late dead/1, a1 dead/1", f.held)
		f.publish(c, early)
		f.is("foreign dead/1, late dead/1, a1 dead/1", f.held)
	})
}

func TestATenantsTombstoneSparesWhatWasAppendedAfterItWithAnEarlierTime(t *testing.T) {
	onEach(t, func(f *fixture) {
		var o outside
		c := f.consumer(fromBeginning, o.effect(f, nil))
		early, backdated, erasure := loose("early", ""), loose("backdated", ""), tenantsTombstone()
		early.Position, erasure.Position, backdated.Position = 1, 2, 3
		f.publish(c, early)
		f.publish(c, erasure, backdated)
		f.drain(c)
		f.is("backdated", o.called)
		f.is("", f.held)
	})
}

func TestATenantsTombstoneThatIsStuckHoldsUpNoStream(t *testing.T) {
	t.Parallel()
	f := newFixture(t, testdb.Open(t, testdb.PostgresURL(t)))
	entered, release, done := make(chan struct{}), make(chan struct{}), make(chan []error, 1)
	c := f.consumer(consumer.Config{HandlerTimeout: time.Hour}, consumer.Handle(writeJournal),
		consumer.HandleErasure(func(ctx context.Context, _ *consumer.Tx, m outbox.Message) error {
			close(entered)
			return waitForRelease(release)(ctx, m)
		}))
	overtaken := loose("overtaken", "")
	go func() { done <- c.Publish(f.Context(), []outbox.Message{tenantsTombstone()}) }()
	<-entered
	go func() { done <- c.Publish(f.Context(), []outbox.Message{overtaken}) }()
	f.becomes("1", func() string {
		return f.rows(`SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'`)
	})

	f.publish(c, msg("a", 1, ""))
	close(release)
	require.Nil(f, <-done)
	require.Nil(f, <-done)
	f.is("a1", f.journal)
}

// retractLetter undoes countLetters for a page of one event.
func retractLetter(pages *consumer.Table[page], letters *consumer.Table[letterCount]) consumer.Handler {
	return letters.Retract(pages,
		func(erased page) letterCount { return letterCount{Letter: erased.Text} },
		func(row *letterCount, _ page) error {
			if row.N--; row.N == 0 {
				return consumer.ErrDeleteRow
			}
			return nil
		})
}

func TestARetractedStreamLeavesTheTotalsAsARebuildHasThem(t *testing.T) {
	onEach(t, func(f *fixture) {
		pages, letters := pagesTable(), lettersTable()
		c := f.consumer(consumer.Config{Archive: f.store}, countLettersIn(letters), pages.Project(addText), retractLetter(pages, letters))
		erase := func(id string) {
			_, err := archive.EraseStreams(f.Context(), f.store, []outbox.Stream{pageStream(id)}, archive.EraseConfig{})
			require.NoError(f, err)
			f.deliverLog(c)
		}
		for id, text := range map[string]string{"a": "x", "b": "x", "c": "y", "d": "z"} {
			f.write(id, text)
		}
		f.deliverLog(c)
		f.write("never seen", "x")
		for _, id := range []string{"never seen", "a", "c", "a"} {
			erase(id)
		}
		f.is("x=1, z=1", f.letters)
		_, err := c.Reconcile(f.Context())
		require.NoError(f, err)

		// A shadow that has counted a stream retracts it too.
		f.exec(`UPDATE pages SET text = 'wrong' WHERE id = 'd'`)
		_, err = c.Rebuild(f.Context(), consumer.RebuildOptions{})
		require.ErrorIs(f, err, consumer.ErrDifferences)
		erase("b")
		require.EqualValues(f, 1, f.rebuild(c, consumer.RebuildOptions{Accept: true}).Differences())
		f.is("z=1", f.letters)

		_, err = consumer.New(f.store, consumer.Config{Name: "other", Handlers: []consumer.Handler{retractLetter(pages, letters)}})
		require.ErrorContains(f, err, "none of its projections writes")
	})
}

// Rebuilt alone, the stream would lose the row that its tombstone has yet to retract.
func TestAStreamThatAwaitsItsRetractionIsNotRebuiltAlone(t *testing.T) {
	onEach(t, func(f *fixture) {
		pages, letters := pagesTable(), lettersTable()
		c := f.consumer(consumer.Config{Archive: f.store}, countLettersIn(letters), pages.Project(addText), retractLetter(pages, letters))
		f.write("a", "x")
		f.deliverLog(c)
		_, err := archive.EraseStreams(f.Context(), f.store, []outbox.Stream{pageStream("a")}, archive.EraseConfig{})
		require.NoError(f, err)
		_, err = c.Rebuild(f.Context(), consumer.RebuildOptions{Stream: pageStream("a"), Accept: true})
		require.ErrorContains(f, err, "feeds shared rows")
		f.deliverLog(c)
		f.is("", f.letters)
	})
}
