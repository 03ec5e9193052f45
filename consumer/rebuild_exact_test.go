package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/relay"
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
		c := f.consumer(consumer.Config{Archive: f.store}, pages.Project(addText), projectCopies(pages))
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
		c := f.consumer(consumer.Config{Archive: f.store}, pages.Project(addText), projectCopies(pages), consumer.Handle(writeJournal))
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
		c := f.consumer(consumer.Config{Archive: f.store}, consumer.SharedTable[total]("totals").ProjectShared(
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
		c := f.consumer(consumer.Config{Archive: f.store}, consumer.StreamTable[page](name, "page").Project(addText))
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

func TestAnErasureClearsAllThatARebuildQuotes(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{Archive: f.store}, projectPages())
		f.write("a", "secret")
		f.write("b", "private")
		f.deliverLog(c)
		record := func() string {
			return f.rows(`SELECT comparison || quoted_comparison || error FROM postrider.rebuilds`)
		}
		erase := func(id string) {
			_, err := archive.EraseStreams(f.Context(), f.store, []outbox.Stream{pageStream(id)}, archive.EraseConfig{})
			require.NoError(f, err)
			f.deliverLog(c)
		}

		f.rebuild(c, consumer.RebuildOptions{Columns: []string{"text"}})
		require.Contains(f, record(), "secret")
		erase("a")
		require.NotContains(f, record(), "secret")

		_, err := f.consumer(consumer.Config{Archive: f.store}, pagesTable().Project(func(p *page, m outbox.Message, e typed) error {
			if p.Text += e.Text; p.Text == "private" {
				return errors.New(p.Text)
			}
			return nil
		})).Reconcile(f.Context())
		require.ErrorContains(f, err, "private")
		erase("b")
		require.NotContains(f, record(), "private")
	})
}

func TestAnErasureDuringTheComparisonIsNotQuotedAfterIt(t *testing.T) {
	t.Parallel()
	f := newFixture(t, testdb.Open(t, testdb.PostgresURL(t)))
	c := f.consumer(consumer.Config{Archive: f.store}, projectPages(), countLetters())
	f.write("a", "secret")
	f.deliverLog(c)
	f.exec(`UPDATE pages SET text = 'wrong'`)

	// With a lock on the second table, the comparison stops halfway.
	blocker, err := f.store.DB().BeginTx(f.Context(), nil)
	require.NoError(f, err)
	defer func() { _ = blocker.Rollback() }()
	ended := make(chan error, 1)
	go func() {
		_, err := c.Rebuild(f.Context(), consumer.RebuildOptions{CompareOnly: true, Archive: spyArchive{f.store, func([]outbox.Message) error {
			_, err := blocker.ExecContext(f.Context(), `LOCK TABLE letters`)
			return err
		}}})
		ended <- err
	}()
	f.becomes("1", func() string {
		return f.rows(`SELECT count(*) FROM pg_locks WHERE relation = 'letters'::regclass AND NOT granted
			AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`)
	})
	f.publish(c, tombstone("a", 7))
	require.NoError(f, blocker.Rollback())
	require.ErrorIs(f, <-ended, consumer.ErrDifferences)
	require.NotContains(f, f.rows(`SELECT quoted_comparison FROM postrider.rebuilds`), "secret")
}

// Two processes vie for each rebuild, and a third caller stops at ever later points of it.
func TestRebuildsThatAreInterruptedAndTakenOverLoseAndDoubleNothing(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.rebuildable()
		f.write("first", "x")
		f.deliverLog(c)
		f.run(f.rebuildable())
		testdb.Background(f, func(ctx context.Context) error {
			return c.Run(ctx, relay.Source(f.store, relay.Config{}, relay.Route{Name: "test"}))
		})
		var written atomic.Int64
		stopWriting := testdb.Background(f, func(ctx context.Context) error {
			for ctx.Err() == nil {
				f.write(strconv.FormatInt(1+written.Add(1)%37, 10), "x")
				time.Sleep(2 * time.Millisecond) // SQLite's lock is not fair
			}
			return nil
		})
		for patience, completed := time.Millisecond, 0; completed < 3; patience += patience / 4 {
			ctx, cancel := context.WithCancel(f.Context())
			time.AfterFunc(patience, cancel) // with a deadline, a dial could fail before ctx says why
			result, err := c.Rebuild(ctx, consumer.RebuildOptions{})
			if ctx.Err() == nil {
				require.NoError(f, err)
				completed++
			}
			cancel()
			require.Zero(f, result.Differences())
		}
		stopWriting()
		f.becomes(fmt.Sprintf("x=%d", written.Load()+1), f.letters)
		require.Equal(f, strconv.FormatInt(written.Load()+1, 10), f.rows(`SELECT sum(length(text)) FROM pages`))
	})
}
