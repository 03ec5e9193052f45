package consumer_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/outbox/archive/file"
	"github.com/postrider/postrider/relay"
)

// write appends one event to a page for each letter.
func (f *fixture) write(id, letters string) {
	f.Helper()
	var events []outbox.Event
	for _, letter := range letters {
		events = append(events, typed{string(letter)})
	}
	testdb.Append(f, f.store, pageStream(id), events...)
}

func (f *fixture) deliverLog(c *consumer.Consumer) {
	f.Helper()
	f.publish(c, testdb.ReadAll(f, f.store)...)
}

// rebuildable returns a consumer of both tables, whose archive is the log.
func (f *fixture) rebuildable(more ...consumer.Handler) *consumer.Consumer {
	return f.consumer(consumer.Config{Archive: f.store}, append(more, projectPages(), countLetters())...)
}

func (f *fixture) rebuild(c *consumer.Consumer, options consumer.RebuildOptions) consumer.Rebuild {
	f.Helper()
	result, err := c.Rebuild(f.Context(), options)
	require.NoError(f, err)
	require.Equal(f, consumer.RebuildDone, result.State)
	return result
}

func (f *fixture) rebuildState() string { return f.rows(`SELECT state FROM postrider.rebuilds`) }

func (f *fixture) shadows() string {
	return f.rows(f.db.Pick(`SELECT tablename FROM pg_tables WHERE tablename ~ 'shadow_[0-9a-f]+_'`,
		`SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB '*shadow_*_[0-9]'`) + `
		UNION ALL SELECT lane FROM postrider.shadow_versions UNION ALL SELECT lane FROM postrider.shadow_backlog`)
}

func shout() consumer.Handler {
	return pagesTable().Project(func(p *page, _ outbox.Message, e typed) error {
		p.Text += strings.ToUpper(e.Text)
		return nil
	})
}

// spyArchive calls before ahead of each batch that it serves.
type spyArchive struct {
	outbox.Archive
	before func(batch []outbox.Message) error
}

func (a spyArchive) Fetch(ctx context.Context, spans []outbox.Span, each func([]outbox.Message) error) error {
	return a.Archive.Fetch(ctx, spans, func(batch []outbox.Message) error {
		if err := a.before(batch); err != nil {
			return err
		}
		return each(batch)
	})
}

func TestReconcileFindsRowsChangedByHandAndRebuildFixesThem(t *testing.T) {
	onEachDriver(t, func(f *fixture) {
		c := f.rebuildable()
		f.write("a", "xy")
		f.write("b", "x")
		f.write("c", "z")
		f.deliverLog(c)
		clean, err := c.Reconcile(f.Context())
		require.NoError(f, err)
		require.EqualValues(f, 4, clean.Done)

		f.exec(`UPDATE pages SET text = 'wrong' WHERE id = 'a'`)
		f.exec(`DELETE FROM pages WHERE id = 'b'`)
		f.exec(`INSERT INTO pages VALUES ('acme', 'stray', 'z')`)
		f.exec(`UPDATE letters SET n = 9 WHERE letter = 'x'`)
		result, err := c.Rebuild(f.Context(), consumer.RebuildOptions{CompareOnly: true, Columns: []string{"text"}})
		require.ErrorIs(f, err, consumer.ErrDifferences)
		pages := result.Tables[0]
		require.Equal(f, []int64{3, 3, 1, 1, 1}, []int64{pages.LiveRows, pages.RebuiltRows, pages.Missing, pages.Extra, pages.Different})
		require.ElementsMatch(f, []consumer.RowDifference{
			{Kind: "different", Key: []string{"acme", "a"}, Columns: []consumer.ColumnDifference{{Column: "text", Live: "wrong", Rebuilt: "xy"}}},
			{Kind: "missing", Key: []string{"acme", "b"}},
			{Kind: "extra", Key: []string{"acme", "stray"}},
		}, pages.Examples)
		require.Equal(f, consumer.ValueCount{Column: "text", Value: "z", Live: 2, Rebuilt: 1}, pages.Values[0])
		require.EqualValues(f, 1, result.Tables[1].Different)

		result, err = c.Rebuild(f.Context(), consumer.RebuildOptions{})
		require.ErrorIs(f, err, consumer.ErrDifferences)
		require.Equal(f, consumer.RebuildWaiting, result.State)
		f.is("a=wrong, c=z, stray=z", f.pages)

		f.write("c", "x") // the live consumer goes on while the operator thinks
		f.deliverLog(c)
		f.rebuild(c, consumer.RebuildOptions{Accept: true})
		f.is("a=xy, b=x, c=zx", f.pages)
		f.is("x=3, y=1, z=1", f.letters)
		f.is("", f.shadows)
	})
}

func TestRebuildUnderLiveWritesKeepsViewsAndGrantsAndRaisesNoFalseAlarm(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.rebuildable()
		f.exec(`CREATE VIEW page_lengths AS SELECT id, length(text) AS n FROM pages`)
		if f.db.IsPostgres() {
			f.exec(`GRANT SELECT ON pages TO pg_monitor`)
		}
		f.write("first", "x")
		f.deliverLog(c)
		testdb.Background(f, func(ctx context.Context) error {
			return c.Run(ctx, relay.Source(f.store, relay.Config{}, relay.Route{Name: "test"}))
		})
		var written atomic.Int64
		stopWriting := testdb.Background(f, func(ctx context.Context) error {
			for ctx.Err() == nil {
				f.write(fmt.Sprint(1+written.Add(1)%37), "x")
				time.Sleep(time.Millisecond) // SQLite's lock is not fair
			}
			return nil
		})
		for _, options := range []consumer.RebuildOptions{{}, {CompareOnly: true}, {}, {CompareOnly: true}} {
			from := c.Stats().Applied
			testdb.WaitFor(f, "live writes", func() bool { return c.Stats().Applied > from+40 })
			require.Zero(f, f.rebuild(c, options).Differences())
		}
		stopWriting()
		f.becomes(fmt.Sprintf("x=%d", written.Load()+1), f.letters)
		require.Equal(f, fmt.Sprint(written.Load()+1), f.rows(`SELECT sum(n) FROM page_lengths`))
		if f.db.IsPostgres() {
			require.Equal(f, "true", f.rows(`SELECT has_table_privilege('pg_monitor', 'pages', 'SELECT')`))
		}
	})
}

// An old build writes a wrong row after the comparison and before the cutover.
func TestDifferencesThatArriveAfterTheComparisonStopTheCutover(t *testing.T) {
	onEach(t, func(f *fixture) {
		old := f.consumer(consumer.Config{}, projectPages())
		f.write("a", "1")
		f.deliverLog(old)
		f.write("a", "x")
		next := f.consumer(consumer.Config{Revision: 2, Archive: f.store}, shout())
		lateWrite := `UPDATE pages SET text = '1x'; UPDATE postrider.applied SET version = 2;
			INSERT INTO postrider.shadow_backlog (consumer, lane) VALUES ('test', 'acme/page/a');`
		f.exec(f.db.Pick(
			`CREATE FUNCTION late() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN `+lateWrite+` RETURN NULL; END $$;
			CREATE TRIGGER late AFTER UPDATE ON postrider.rebuilds FOR EACH ROW WHEN (old.comparison = '' AND new.comparison <> '') EXECUTE FUNCTION late()`,
			`CREATE TRIGGER late AFTER UPDATE ON postrider.rebuilds WHEN old.comparison = '' AND new.comparison <> '' BEGIN `+lateWrite+` END`))

		result, err := next.Rebuild(f.Context(), consumer.RebuildOptions{})
		require.ErrorIs(f, err, consumer.ErrDifferences)
		require.Equal(f, "1X", result.Tables[0].Examples[0].Columns[0].Rebuilt)
		f.is("a=1x", f.pages)
	})
}

func TestRebuildRunsOnlyProjections(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.rebuildable(consumer.Handle(func(ctx context.Context, tx *consumer.Tx, _ outbox.Message, _ typed) error {
			return f.store.AppendUnordered(ctx, tx, "acme", outbox.Raw{Type: "follow-up"})
		}))
		f.write("a", "xy")
		f.deliverLog(c)
		f.exec(`DELETE FROM pages`)
		f.rebuild(c, consumer.RebuildOptions{Accept: true})
		f.is("a=xy", f.pages)
		require.Equal(f, "2", f.rows(`SELECT count(*) FROM postrider.messages WHERE type = 'follow-up'`))
	})
}

func TestAnOldBuildNeitherTakesARebuildNorWritesOverIt(t *testing.T) {
	onEach(t, func(f *fixture) {
		old := f.consumer(consumer.Config{Archive: f.store}, projectPages())
		f.write("a", "x")
		f.deliverLog(old)
		_, err := consumer.RequestRebuild(f.Context(), f.store, "test", consumer.RebuildOptions{})
		require.ErrorContains(f, err, "none of its processes is running")

		oldEnded := make(chan error, 1)
		go func() { oldEnded <- old.Run(f.Context()) }()
		next := f.consumer(consumer.Config{Revision: 2, Archive: f.store}, shout())
		stop := f.run(next)
		f.becomes("1/2", func() string { return f.rows(`SELECT revision || '/' || build_revision FROM postrider.revisions`) })
		_, err = consumer.RequestRebuild(f.Context(), f.store, "test", consumer.RebuildOptions{Revision: 1})
		require.ErrorContains(f, err, "of revision 2, not 1")
		stop()
		_, err = consumer.RequestRebuild(f.Context(), f.store, "test", consumer.RebuildOptions{Revision: 2, Accept: true})
		require.NoError(f, err)
		_, err = old.Rebuild(f.Context(), consumer.RebuildOptions{Accept: true})
		require.ErrorContains(f, err, "another rebuild, of revision 2, is requested")

		f.run(next)
		f.becomes("done", f.rebuildState)
		f.is("a=X", f.pages)
		require.ErrorIs(f, <-oldEnded, consumer.ErrOutdated)
		require.ErrorIs(f, old.Publish(f.Context(), []outbox.Message{msg("a", 2, "y")})[0], consumer.ErrOutdated)
		_, err = old.Rebuild(f.Context(), consumer.RebuildOptions{Accept: true})
		require.ErrorIs(f, err, consumer.ErrOutdated)
		f.is("a=X", f.pages)
	})
}

func TestRebuildFoldsATypeThatWasIgnored(t *testing.T) {
	onEach(t, func(f *fixture) {
		old := f.consumer(consumer.Config{}, projectPages(), consumer.Ignore("page.copied"))
		testdb.Append(f, f.store, pageStream("a"), typed{"x"}, copied{"c"}, typed{"y"})
		f.deliverLog(old)
		pages := pagesTable()
		next := f.consumer(consumer.Config{Archive: f.store}, pages.Project(addText),
			pages.Project(func(p *page, m outbox.Message, e copied) error { return addText(p, m, typed(e)) }))
		f.rebuild(next, consumer.RebuildOptions{Accept: true})
		f.is("a=xcy", f.pages)
		require.Empty(f, f.rows(`SELECT type FROM postrider.skipped_types`))
		require.ErrorIs(f, old.Publish(f.Context(), []outbox.Message{msg("a", 4, "z")})[0], consumer.ErrOutdated)
	})
}

func TestRebuildHonoursDiscardsAndSkippedGaps(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{}, projectPages())
		testdb.Append(f, f.store, pageStream("a"), typed{"x"}, outbox.Raw{ID: "bad", Type: "page.typed", Payload: []byte("{")}, typed{"y"})
		f.write("b", "123")
		f.write("c", "k")
		log := testdb.ReadAll(f, f.store)
		impostor := msg("c", 1, "!")
		f.publish(c, log[0], log[1], log[2], log[3], log[5], log[6])
		f.publish(c, impostor)
		f.discard("bad", impostor.ID)
		f.exec(`UPDATE postrider.gaps SET skip = 'lost', next_try = {now}`)
		f.drain(c)
		f.is("a=xy, b=13, c=k", f.pages)
		require.Zero(f, f.rebuild(c, consumer.RebuildOptions{Archive: f.store}).Differences())
	})
}

func TestRebuildFailsClearlyAndChangesNothing(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.rebuildable()
		f.write("a", "xy")
		f.deliverLog(c)
		fails := func(c *consumer.Consumer, options consumer.RebuildOptions, cause string) {
			f.Helper()
			options.Accept = true
			_, err := c.Rebuild(f.Context(), options)
			require.ErrorContains(f, err, cause)
			f.is("a=xy", f.pages)
			f.is("", f.shadows)
		}
		broken := f.consumer(consumer.Config{Archive: f.store}, pagesTable().Project(func(_ *page, m outbox.Message, _ typed) error {
			if m.Version == 2 {
				panic("boom")
			}
			return nil
		}))
		fails(broken, consumer.RebuildOptions{}, `stream "acme/page/a", version 2 (page.typed): the handler panicked: boom`)
		fails(c, consumer.RebuildOptions{Columns: []string{"colour"}}, `none of its tables has a column "colour"`)
		fails(c, consumer.RebuildOptions{Stream: outbox.Stream{Type: "pgae", ID: "a"}}, `each stream of type "pgae"`)
		fails(c, consumer.RebuildOptions{Stream: pageStream("a")}, "feeds shared rows")
		fails(f.consumer(consumer.Config{}, projectPages()), consumer.RebuildOptions{}, "no Archive")
		fails(c, consumer.RebuildOptions{Archive: testdb.Open(f, testdb.SQLiteURL(f))}, "the archive has no version 1")
		f.publish(f.consumer(consumer.Config{}, countLetters()), loose("n", "x"))
		fails(c, consumer.RebuildOptions{}, "messages with no stream")
	})
}

func TestOneStreamIsRebuiltAlone(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{Archive: f.store}, projectPages())
		f.write("a", "xy")
		f.write("b", "z")
		f.deliverLog(c)
		f.exec(`UPDATE pages SET text = 'wrong'`)
		result := f.rebuild(c, consumer.RebuildOptions{Stream: pageStream("a"), Accept: true})
		require.Equal(f, []int64{2, 1}, []int64{result.Done, result.Differences()})
		f.is("a=xy, b=wrong", f.pages)
	})
}

func TestRebuildResumesWhereItStoppedAndCanBeCancelled(t *testing.T) {
	onEach(t, func(f *fixture) {
		const events = 3 * outbox.DefaultBatchSize
		c := f.consumer(consumer.Config{}, countLetters())
		f.write("a", strings.Repeat("x", events))
		f.deliverLog(c)
		f.exec(`UPDATE letters SET n = 0`)
		errCut := errors.New("the line was cut")
		var served int
		cutAfterOneBatch := spyArchive{f.store, func(batch []outbox.Message) error {
			if served > 0 {
				return errCut
			}
			served += len(batch)
			return nil
		}}
		interrupt := func() {
			served = 0
			_, err := c.Rebuild(f.Context(), consumer.RebuildOptions{Archive: cutAfterOneBatch, Accept: true})
			require.ErrorIs(f, err, errCut)
			progress, err := consumer.LatestRebuild(f.Context(), f.store, "test")
			require.NoError(f, err)
			require.Equal(f, []int64{int64(served), events}, []int64{progress.Done, progress.Total})
			require.Contains(f, progress.Error, errCut.Error())
			f.is("x=0", f.letters)
		}

		interrupt()
		require.NoError(f, consumer.CancelRebuild(f.Context(), f.store, "test"))
		stop := f.run(c)
		f.becomes("", f.shadows)
		stop()
		require.ErrorIs(f, consumer.CancelRebuild(f.Context(), f.store, "test"), consumer.ErrNoRebuild)

		interrupt()
		f.rebuild(c, consumer.RebuildOptions{Archive: spyArchive{f.store, func(batch []outbox.Message) error {
			served += len(batch)
			return nil
		}}})
		require.Equal(f, events, served)
		f.is(fmt.Sprintf("x=%d", events), f.letters)
	})
}

func TestANewProjectionFillsFromHistoryAndThenGoesLive(t *testing.T) {
	onEach(t, func(f *fixture) {
		f.write("a", "xy")
		testdb.Append(f, f.store, pageStream("b"), typed{"x"}, outbox.Raw{ID: "bad", Type: "page.typed", Payload: []byte("{")}, typed{"y"})
		testdb.Append(f, f.store, outbox.Stream{Type: "other", ID: "1"}, typed{"!"})
		var once sync.Once
		fetching, proceed := make(chan struct{}), make(chan struct{})
		archive := spyArchive{f.store, func([]outbox.Message) error {
			once.Do(func() { close(fetching) })
			<-proceed
			return nil
		}}
		c := f.consumer(consumer.Config{Archive: archive, FillFromHistory: true}, projectPages(), countLetters())
		f.run(c)
		<-fetching
		f.write("a", "z")
		log := testdb.ReadAll(f, f.store)
		require.ErrorContains(f, c.Publish(f.Context(), log[6:])[0], "fills from history")
		close(proceed)
		f.becomes("done", f.rebuildState)
		f.is("a=xy, b=x", f.pages)

		f.publish(c, append(log[:5:5], log[6])...)
		f.is("a=xyz, b=x", f.pages)
		f.is("x=2, y=1, z=1", f.letters)
		require.Contains(f, f.held(), "bad dead")
	})
}

func projectCopies(pages *consumer.Table[page]) consumer.Handler {
	return pages.Project(func(p *page, _ outbox.Message, e copied) error {
		p.Text = e.Text
		return nil
	})
}

func TestRebuildOverPrunedHistoryNeedsAHandledBaselineOrAFile(t *testing.T) {
	onEach(t, func(f *fixture) {
		testdb.Append(f, f.store, pageStream("a"), typed{"x"}, typed{"y"}, copied{"xy"}, typed{"z"})
		c := f.consumer(consumer.Config{Archive: f.store}, projectPages(), consumer.Ignore("page.copied"))
		f.deliverLog(c)
		path := filepath.Join(f.TempDir(), "history.jsonl")
		var export bytes.Buffer
		_, err := archive.Export(f.Context(), f.store, &export, archive.ExportConfig{})
		require.NoError(f, errors.Join(err, os.WriteFile(path, export.Bytes(), 0o600)))
		f.exec(`UPDATE postrider.messages SET stored_at = 0`)
		pruned, err := archive.Prune(f.Context(), f.store, archive.Retention{OlderThan: time.Hour})
		require.NoError(f, err)
		require.EqualValues(f, 2, pruned.Messages)

		_, err = c.Rebuild(f.Context(), consumer.RebuildOptions{Accept: true})
		require.ErrorContains(f, err, "no baseline that the projection handles")
		f.is("a=xyz", f.pages)

		older, err := file.Open(f.Context(), path)
		require.NoError(f, err)
		defer older.Close()
		require.Zero(f, f.rebuild(c, consumer.RebuildOptions{Archive: archive.Extend(f.store, older)}).Differences())

		pages := pagesTable()
		c = f.consumer(consumer.Config{Archive: f.store}, pages.Project(addText), projectCopies(pages))
		require.Zero(f, f.rebuild(c, consumer.RebuildOptions{}).Differences())
	})
}

func TestRebuildOpensStreamsAsTheGateDoesOverHTTP(t *testing.T) {
	onEach(t, func(f *fixture) {
		const token = "a-token-for-the-archive"
		handler, err := archive.NewHandler(f.store, archive.HandlerConfig{Grants: []archive.Grant{
			{Token: token, Tenants: []string{archive.All}, StreamTypes: []string{"page"}}}})
		require.NoError(f, err)
		server := httptest.NewServer(handler)
		defer server.Close()
		client, err := archive.NewClient(server.URL, archive.ClientConfig{Token: token})
		require.NoError(f, err)

		pages := pagesTable().OpensWith("page.copied")
		c := f.consumer(consumer.Config{Archive: client}, pages.Project(addText), projectCopies(pages), countLetters())
		testdb.Append(f, f.store, pageStream("a"), typed{"x"}, copied{"wx"}, typed{"y"})
		f.write("waiting", "x")
		f.deliverLog(c)
		f.is("a=wxy", f.pages)
		f.is("y=1", f.letters)
		require.Zero(f, f.rebuild(c, consumer.RebuildOptions{}).Differences())
	})
}

func TestRebuildNeverBringsErasedDataBack(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{Archive: f.store}, projectPages())
		f.write("a", "secret")
		f.write("b", "x")
		f.deliverLog(c)
		f.exec(`UPDATE pages SET text = 'wrong'`)
		_, err := c.Rebuild(f.Context(), consumer.RebuildOptions{})
		require.ErrorIs(f, err, consumer.ErrDifferences)
		examples := func() string { return f.rows(`SELECT quoted_comparison FROM postrider.rebuilds`) }
		require.Contains(f, examples(), "secret")

		_, err = archive.EraseStreams(f.Context(), f.store, []outbox.Stream{pageStream("a")}, archive.EraseConfig{})
		require.NoError(f, err)
		f.deliverLog(c)
		f.is("", examples)
		f.rebuild(c, consumer.RebuildOptions{Accept: true})
		f.is("b=x", f.pages)
		require.Zero(f, f.rebuild(c, consumer.RebuildOptions{}).Differences())
	})
}
