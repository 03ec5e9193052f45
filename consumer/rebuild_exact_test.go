package consumer_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
)

func TestRebuildDoesNotUndoAMessageWithNoStreamThatCameMeanwhile(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{Archive: f.store}, countLetters())
		f.write("a", "x")
		f.deliverLog(c)
		f.exec(`UPDATE letters SET n = 9`)
		_, err := c.Rebuild(f.Context(), consumer.RebuildOptions{})
		require.ErrorIs(f, err, consumer.ErrDifferences)
		f.publish(c, loose("n", "y"))
		_, err = c.Rebuild(f.Context(), consumer.RebuildOptions{Accept: true})
		require.ErrorContains(f, err, "messages with no stream")
		f.is("x=9, y=1", f.letters)
	})
}

func TestRebuildPassesOverAStreamThatHasYetToOpen(t *testing.T) {
	onEach(t, func(f *fixture) {
		pages := pagesTable().OpensWith("page.copied")
		c := f.consumer(consumer.Config{Archive: f.store}, consumer.Project(pages, addText), projectCopies(pages))
		testdb.Append(f, f.store, pageStream("a"), typed{"x"}, outbox.Raw{ID: "bad", Type: "page.copied", Payload: []byte("{")})
		testdb.Append(f, f.store, pageStream("b"), copied{"y"})
		f.deliverLog(c)
		f.is("bad dead/1", f.held)
		require.Zero(f, f.rebuild(c, consumer.RebuildOptions{}).Differences())
	})
}

func TestRebuildStartsFromABaselineThatNoTransactionalHandlerKnows(t *testing.T) {
	onEach(t, func(f *fixture) {
		pages := pagesTable()
		c := f.consumer(consumer.Config{Archive: f.store}, consumer.Project(pages, addText), projectCopies(pages), consumer.Handle(writeJournal))
		testdb.Append(f, f.store, pageStream("a"), typed{"x"}, copied{"x"}, typed{"y"})
		f.deliverLog(c)
		f.exec(`UPDATE postrider.messages SET stored_at = 0`)
		pruned, err := archive.Prune(f.Context(), f.store, archive.Retention{OlderThan: time.Hour})
		require.NoError(f, err)
		require.EqualValues(f, 1, pruned.Messages)
		require.Zero(f, f.rebuild(c, consumer.RebuildOptions{}).Differences())
	})
}
