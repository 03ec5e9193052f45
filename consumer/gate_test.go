package consumer_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
)

type renamed struct {
	Name string `json:"name"`
}

func (renamed) EventType() string { return "page.renamed" }

func TestDuplicatesAreAppliedOnce(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{}, projectPages())
		a, b := msg("a", 1, "x"), msg("a", 2, "y")
		f.publish(c, a, a)
		f.publish(c, a, b, a)
		f.publish(c, a)
		f.is("a=xy", f.pages)
		require.Equal(f, consumer.Stats{Applied: 2, Duplicates: 4}, c.Stats())
	})
}

func TestAnIDIsAppliedOnceEvenInAnotherStream(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{}, projectPages(), consumer.Handle(writeJournal))
		b, d := msg("b", 1, "y"), msg("d", 1, "y")
		b.ID, d.ID = "a1", "a1"
		f.publish(c, msg("a", 1, "x"), b, msg("c", 1, "z"))
		f.publish(c, d, msg("c", 2, "z"))
		f.is("a=x, c=zz", f.pages)
		f.is("a1, c1, c2", f.journal)
	})
}

func TestVersionsDecideOrderAndTimesDoNot(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{}, projectPages())
		one, two, three := msg("a", 1, "x"), msg("a", 2, "y"), msg("a", 3, "z")
		two.OccurredAt, three.OccurredAt = one.OccurredAt, one.OccurredAt.Add(-time.Hour)
		f.publish(c, three, one, two)
		f.is("a=xyz", f.pages)
		require.Equal(f, consumer.Stats{Applied: 3}, c.Stats())
	})
}

func TestEarlyVersionsAreHeldUntilTheirTurn(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{}, projectPages())
		early := msg("a", 3, "3")
		early.Payload, early.Headers = []byte("{ \"text\" :\t\"3\", \"more\": 1.0 }"), map[string]string{"k": "v\x00"}
		f.publish(c, early, msg("a", 4, "4"), msg("a", 6, "6"), msg("b", 1, "x"))
		f.is("b=x", f.pages)
		f.is("a3 gap, a4 behind, a6 behind", f.held)
		f.is("acme/page/a..2", f.gaps)
		require.Equal(f, early, f.heldMessage("a3"))

		f.publish(c, early, msg("a", 1, "1"))
		f.is("a=1, b=x", f.pages)
		f.is("acme/page/a..2", f.gaps)
		f.publish(c, msg("a", 2, "2"))
		f.is("a=1234, b=x", f.pages)
		f.is("a6 gap", f.held)
		f.is("acme/page/a..5", f.gaps)
		f.publish(c, msg("a", 5, "5"))
		f.is("a=123456, b=x", f.pages)
		f.is("", f.held)
		f.is("", f.gaps)
	})
}

func TestAnotherEventAtAnAppliedVersionIsADeadLetter(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{}, projectPages())
		other, twin := msg("a", 1, "?"), msg("b", 1, "?")
		other.ID, twin.ID = "other", "twin"
		f.publish(c, msg("a", 1, "x"), msg("b", 1, "x"), twin)
		f.publish(c, other, msg("a", 2, "y"))
		f.is("a=x, b=x", f.pages)
		f.is("other dead/1, a2 behind, twin dead/1", f.held)
		require.Contains(f, f.heldError("other"), "diverged")

		f.discard("other", "twin")
		f.drain(c)
		f.publish(c, other)
		f.is("a=xy, b=x", f.pages)
		f.is("", f.held)
	})
}

func TestIgnoredTypesAdvanceTheVersion(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{}, projectPages(), consumer.Ignore("page.renamed", "page.never"))
		f.publish(c, msg("a", 1, "x"), at("a", 2, renamed{}), msg("a", 3, "y"))
		f.is("a=xy", f.pages)
		require.Equal(f, "page.renamed", f.rows(`SELECT type FROM postrider.skipped_types`))
		require.Equal(f, consumer.Stats{Applied: 2, Ignored: 1}, c.Stats())
	})
}

func TestARollingDeployLosesNoNewType(t *testing.T) {
	onEach(t, func(f *fixture) {
		old := f.consumer(consumer.Config{}, pagesTable().OpensWith("page.typed").Project(addText))
		f.publish(old, msg("a", 1, "x"), at("a", 2, renamed{"N"}), msg("a", 3, "y"), at("b", 1, renamed{"N"}), msg("c", 1, "x"))
		f.drain(old)
		f.is("a=x, c=x", f.pages)
		f.is("a2 unhandled, a3 behind, b1 unhandled", f.held)

		table := pagesTable().OpensWith("page.typed", "page.renamed")
		next := f.consumer(consumer.Config{}, table.Project(addText),
			table.Project(func(p *page, m outbox.Message, e renamed) error { return addText(p, m, typed{e.Name}) }))
		f.run(old)
		f.run(next)
		f.becomes("a=xNy, b=N, c=x", f.pages)
		f.publish(old, at("c", 2, renamed{"N"}), msg("c", 3, "y"))
		f.becomes("a=xNy, b=N, c=xNy", f.pages)
	})
}

func TestTenantsAndConsumersAreApart(t *testing.T) {
	onEach(t, func(f *fixture) {
		first := f.consumer(consumer.Config{}, projectPages())
		second := f.consumer(consumer.Config{Name: "second"}, consumer.Handle(writeJournal))
		other := msg("a", 1, "y")
		other.ID, other.Stream.Tenant = "other", "zeta"
		f.publish(first, msg("a", 1, "x"), other)
		f.publish(second, msg("a", 1, "x"), other)
		f.is("a=x, a=y", f.pages)
		f.is("a1, other", f.journal)
	})
}

func TestUngatedAppliesEachMessageOnceAsItArrives(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{Ungated: true}, pagesTable().Project(failOn("bad")))
		f.publish(c, msg("a", 7, "7"))
		f.publish(c, msg("a", 3, "3"), msg("a", 7, "7"))
		f.publish(c, msg("a", 9, "bad"), msg("a", 12, "!"))
		f.is("a=73", f.pages)
		f.is("a9 retry/1, a12 behind", f.held)
		f.is("", f.gaps)
		f.discard("a9")
		f.drain(c)
		f.is("a=73!", f.pages)

		gated := f.consumer(consumer.Config{}, projectPages())
		require.ErrorContains(f, gated.Run(f.Context()), "use a new Name")
		require.ErrorContains(f, gated.Publish(f.Context(), []outbox.Message{msg("b", 1, "x")})[0], "use a new Name")
	})
}

func TestMessagesWithNoStreamWaitForNoOther(t *testing.T) {
	onEach(t, func(f *fixture) {
		broken := true
		c := f.consumer(consumer.Config{}, countLetters(), consumer.Handle(func(_ context.Context, _ *consumer.Tx, m outbox.Message, _ typed) error {
			if broken && m.ID == "two" {
				return errors.New("broken")
			}
			return nil
		}))
		batch := []outbox.Message{loose("one", "x"), loose("two", "x"), loose("one", "x"), loose("three", "x")}
		f.publish(c, batch...)
		f.publish(c, batch...)
		f.is("x=2", f.letters)
		f.is("two retry/1", f.held)
		broken = false
		f.skipTheWait()
		f.drain(c)
		f.publish(c, batch...)
		f.is("x=3", f.letters)
		f.is("", f.held)
	})
}

func TestInboxExpiryBringsNothingBack(t *testing.T) {
	onEach(t, func(f *fixture) {
		config := consumer.Config{InboxRetention: time.Microsecond}
		c := f.consumer(config, pagesTable().Project(func(p *page, m outbox.Message, e typed) error {
			if e.Text == "delete" {
				return consumer.ErrDeleteRow
			}
			return addText(p, m, e)
		}))
		config.Name = "counter"
		counter := f.consumer(config, countLetters())
		keeper := f.consumer(consumer.Config{Name: "keeper"}, consumer.Handle(writeJournal))
		config.Name, config.Ungated = "ungated", true
		ungated := f.consumer(config, consumer.Ignore("page.typed"))

		batch := []outbox.Message{msg("a", 1, "x"), msg("a", 2, "delete"), msg("b", 1, "x")}
		f.publish(counter, loose("loose", "x"))
		for _, each := range []*consumer.Consumer{c, counter, keeper, ungated} {
			f.publish(each, batch...)
			f.run(each)
		}
		f.becomes("counter 1, keeper 3, ungated 3", func() string {
			return f.rows(`SELECT consumer || ' ' || count(*) FROM postrider.inbox GROUP BY consumer ORDER BY consumer`)
		})
		f.publish(counter, loose("loose", "x"))
		for _, each := range []*consumer.Consumer{c, counter, keeper, ungated} {
			f.publish(each, batch[0])
			f.publish(each, batch...)
		}
		f.is("b=x", f.pages)
		f.is("delete=1, x=3", f.letters)
		f.is("a1, a2, b1", f.journal)
		require.Equal(f, consumer.Stats{Applied: 3, Stale: 4}, c.Stats())
		require.Equal(f, consumer.Stats{Ignored: 3, Duplicates: 4}, ungated.Stats())
	})
}
