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

func TestSharedFloatsSummedInAnotherOrderAreNoDifference(t *testing.T) {
	type total struct {
		Name string  `db:"name" postrider:"key"`
		Sum  float64 `db:"sum"`
	}
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{Archive: f.store}, consumer.ProjectShared(consumer.SharedTable[total]("totals"),
			func(outbox.Message, typed) total { return total{Name: "all"} },
			func(row *total, _ outbox.Message, e typed) error {
				row.Sum += float64(e.Text[0]-'0') / 10
				return nil
			}))
		f.write("a", "1")
		f.write("b", "2")
		f.write("c", "3")
		log := testdb.ReadAll(f, f.store)
		f.publish(c, log[2], log[1], log[0])
		_, err := c.Reconcile(f.Context())
		require.NoError(f, err)
		f.exec(`UPDATE totals SET sum = 0.600001`)
		_, err = c.Reconcile(f.Context())
		require.ErrorIs(f, err, consumer.ErrDifferences)
	})
}

func TestRebuildOfTablesMadeByHand(t *testing.T) {
	onEach(t, func(f *fixture) {
		name := f.db.Pick("books.pages", "pages")
		f.exec(f.db.Pick(`CREATE SCHEMA books;`, ``) + `CREATE TABLE ` + name + ` (tenant varchar(9), id varchar(9), text ` + f.db.Pick("json", "NUMERIC") + `,
			note text NOT NULL DEFAULT 'new', UNIQUE (id, tenant))`)
		c := f.consumer(consumer.Config{Archive: f.store}, consumer.Project(consumer.StreamTable[page](name, "page"), addText))
		f.write("a", "12")
		f.write("b", "3")
		f.write("c", "4")
		f.deliverLog(c)
		f.exec(`UPDATE ` + name + ` SET text = '0', note = 'kept' WHERE id = 'a'`)
		f.exec(`DELETE FROM ` + name + ` WHERE id = 'b'`)
		require.EqualValues(f, 2, f.rebuild(c, consumer.RebuildOptions{Accept: true}).Differences())
		require.Equal(f, "12 kept, 3 new, 4 new", f.rows(`SELECT CAST(text AS text) || ' ' || note FROM `+name+` ORDER BY id`))
	})
}
