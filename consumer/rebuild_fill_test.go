package consumer_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

func TestAValueThatCannotBeStoredIsTracedToItsEvent(t *testing.T) {
	onEach(t, func(f *fixture) {
		f.write("a", "x!y")
		f.write("b", "z")
		withNUL := pagesTable().Project(func(p *page, _ outbox.Message, e typed) error {
			p.Text += strings.ReplaceAll(e.Text, "!", "\x00")
			return nil
		})
		c := f.consumer(consumer.Config{Archive: f.store}, withNUL)
		require.True(f, f.rebuild(c, consumer.RebuildOptions{}).Fill)
		f.is("a=x, b=z", f.pages)

		f.deliverLog(f.consumer(consumer.Config{}, projectPages()))
		_, err := c.Reconcile(f.Context())
		require.ErrorContains(f, err, `stream "acme/page/a", version 2 (page.typed): column text`)
	})
}

func TestAFillThatTheTableRefusesWaitsAndDoesNotGoLiveWithoutHistory(t *testing.T) {
	onEach(t, func(f *fixture) {
		f.exec(`CREATE TABLE pages (tenant text, id text, text text CHECK (text <> 'x'), PRIMARY KEY (tenant, id))`)
		f.write("a", "x")
		c := f.consumer(consumer.Config{Archive: f.store, FillFromHistory: true}, projectPages())
		_, err := c.Rebuild(f.Context(), consumer.RebuildOptions{})
		require.Error(f, err)
		require.Contains(f, strings.ToLower(f.rows(`SELECT error FROM postrider.rebuilds`)), "check constraint")
		require.NotEmpty(f, c.Publish(f.Context(), []outbox.Message{msg("b", 1, "y")}))

		f.exec(`DROP TABLE pages`)
		f.run(f.consumer(consumer.Config{Archive: f.store, FillFromHistory: true}, projectPages()))
		f.becomes("a=x", f.pages)
	})
}

func TestAFillCountsStreamsThatFeedOnlySharedRows(t *testing.T) {
	onEach(t, func(f *fixture) {
		testdb.Append(f, f.store, pageStream("a"), copied{"c"})
		testdb.Append(f, f.store, outbox.Stream{Type: "note", ID: "1"}, typed{"x"})
		testdb.Append(f, f.store, outbox.Stream{Type: "order", ID: "1"}, outbox.Raw{Type: "order.placed"})
		f.rebuild(f.consumer(consumer.Config{Archive: f.store}, projectCopies(pagesTable()), countLetters()), consumer.RebuildOptions{})
		f.is("a=c", f.pages)
		f.is("x=1", f.letters)
		require.Equal(f, "2", f.rows(`SELECT count(*) FROM postrider.applied`))
	})
}

func TestAStreamWhoseFirstEventFailsInAFillIsHeld(t *testing.T) {
	onEach(t, func(f *fixture) {
		testdb.Append(f, f.store, pageStream("a"), outbox.Raw{ID: "bad", Type: "page.typed", Payload: []byte("{")})
		f.run(f.consumer(consumer.Config{Archive: f.store, FillFromHistory: true, GapGrace: time.Millisecond, CompareInterval: time.Millisecond}, projectPages()))
		f.becomes("bad dead/1", f.held)
	})
}

func TestAFillClearsTheDeadLettersThatItHasFolded(t *testing.T) {
	onEach(t, func(f *fixture) {
		f.write("a", "x")
		f.deliverLog(f.consumer(consumer.Config{MaxAttempts: 1}, pagesTable().Project(func(*page, outbox.Message, typed) error { panic("boom") })))
		c := f.consumer(consumer.Config{Archive: f.store}, projectPages())
		require.True(f, f.rebuild(c, consumer.RebuildOptions{}).Fill)
		f.publish(c, msg("a", 2, "y"))
		f.drain(c)
		f.is("a=xy", f.pages)
		f.is("", f.held)
	})
}

func TestAFillRaisesNoGaps(t *testing.T) {
	onEach(t, func(f *fixture) {
		f.write("a", "x")
		proceed := make(chan struct{})
		slow := spyArchive{f.store, func([]outbox.Message) error {
			<-proceed
			return nil
		}}
		f.run(f.consumer(consumer.Config{Archive: slow, FillFromHistory: true, Streams: outbox.Selection{StreamTypes: []string{"page"}},
			GapGrace: time.Millisecond, CompareInterval: time.Millisecond}, projectPages()))
		defer close(proceed)
		f.becomes("folding", f.rebuildState)
		for range 2 { // pulses
			f.exec(`UPDATE postrider.consumers SET seen_at = 0`)
			f.becomes("1", func() string { return f.rows(`SELECT count(*) FROM postrider.consumers WHERE seen_at > 0`) })
		}
		f.is("", f.gaps)
	})
}

// abandonRebuild leaves a rebuild as a process does that was replaced long ago.
func (f *fixture) abandonRebuild(c *consumer.Consumer) {
	f.Helper()
	errCut := errors.New("the line was cut")
	_, err := c.Rebuild(f.Context(), consumer.RebuildOptions{Archive: spyArchive{f.store, func([]outbox.Message) error { return errCut }}})
	require.ErrorIs(f, err, errCut)
	f.exec(`UPDATE postrider.rebuilds SET updated_at = 0`)
}

func TestAFillGoesOnUnderTheNextBuild(t *testing.T) {
	onEach(t, func(f *fixture) {
		f.write("a", "xy")
		f.abandonRebuild(f.consumer(consumer.Config{Archive: f.store, FillFromHistory: true}, projectPages()))
		f.run(f.consumer(consumer.Config{Archive: f.store, FillFromHistory: true, Revision: 2}, shout()))
		f.becomes("a=XY", f.pages)
	})
}

func TestARebuildWhoseBuildWasReplacedEnds(t *testing.T) {
	onEach(t, func(f *fixture) {
		old := f.consumer(consumer.Config{}, projectPages())
		f.write("a", "xy")
		f.deliverLog(old)
		f.abandonRebuild(old)
		f.run(f.consumer(consumer.Config{Archive: f.store, Revision: 2}, shout()))
		f.becomes("failed", f.rebuildState)
		f.becomes("", f.shadows)
	})
}

func TestAStreamThatAFillFindsPrunedBecomesAGap(t *testing.T) {
	onEach(t, func(f *fixture) {
		f.write("a", "xy")
		pruned := spyArchive{f.store, func([]outbox.Message) error {
			return &outbox.PrunedError{Heads: []outbox.Head{{Stream: pageStream("a"), Version: 2, Oldest: 3}}}
		}}
		f.run(f.consumer(consumer.Config{Archive: pruned, FillFromHistory: true, GapGrace: time.Millisecond, CompareInterval: time.Millisecond}, projectPages()))
		f.becomes("acme/page/a..2", f.gaps)
	})
}
