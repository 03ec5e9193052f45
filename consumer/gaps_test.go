package consumer_test

import (
	"context"
	"errors"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
)

// logged appends events to a page, and returns its whole history.
func (f *fixture) logged(stream outbox.Stream, events ...outbox.Event) (history []outbox.Message) {
	f.Helper()
	testdb.Append(f, f.store, stream, events...)
	require.NoError(f, f.store.Fetch(f.Context(), []outbox.Span{{Stream: stream}}, func(batch []outbox.Message) error {
		history = append(history, batch...)
		return nil
	}))
	return history
}

// served returns the store's history of the tenant acme, over HTTP.
func (f *fixture) served() outbox.Archive {
	const token = "0123456789abcdef"
	handler, err := archive.NewHandler(f.store, archive.HandlerConfig{
		Grants: []archive.Grant{{Token: token, Tenants: []string{"acme"}, StreamTypes: []string{archive.All}}}})
	require.NoError(f, err)
	server := httptest.NewServer(handler)
	f.Cleanup(server.Close)
	client, err := archive.NewClient(server.URL, archive.ClientConfig{Token: token})
	require.NoError(f, err)
	return client
}

func (f *fixture) gapErrors() string {
	return f.rows(`SELECT attempts || ' ' || error FROM postrider.gaps ORDER BY lane`)
}

func TestGapsAreRepairedAfterTheirGrace(t *testing.T) {
	onEach(t, func(f *fixture) {
		a := f.logged(pageStream("a"), typed{"1"}, typed{"2"}, typed{"3"}, typed{"4"}, typed{"5"})
		c := f.consumer(consumer.Config{Archive: f.store, GapGrace: time.Hour}, projectPages())
		f.publish(c, a[2], a[4])
		f.drain(c)
		f.is("", f.pages)
		for _, want := range []string{"a=123", "a=12345"} {
			f.skipTheWait()
			f.drain(c)
			f.is(want, f.pages)
		}
		f.publish(c, a...)
		f.is("a=12345", f.pages)
		f.is("", f.gaps)
	})
}

func TestAStreamThatTheArchiveRefusesHoldsUpNoOtherRepair(t *testing.T) {
	onEach(t, func(f *fixture) {
		a := f.logged(pageStream("a"), typed{"1"}, typed{"2"})
		z := f.logged(outbox.Stream{Tenant: "aardvark", Type: "page", ID: "z"}, typed{"1"}, typed{"2"})
		c := f.consumer(consumer.Config{Archive: f.served()}, projectPages())
		f.publish(c, z[1], a[1])
		f.skipTheWait()
		require.ErrorIs(f, c.Drain(f.Context()), archive.ErrForbidden)
		f.is("a=12", f.pages)
		f.is("aardvark/page/z..1", f.gaps)
		require.Contains(f, f.gapErrors(), "access is denied")
	})
}

type archiveDown struct{ outbox.Archive }

func (archiveDown) Fetch(context.Context, []outbox.Span, func([]outbox.Message) error) error {
	return errors.New("it is down")
}

func TestAGapStaysVisibleUntilAnOperatorSkipsIt(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{Archive: f.store}, projectPages())
		f.publish(c, msg("a", 1, "1"), msg("a", 4, "4"), msg("a", 6, "6"))
		f.skipTheWait()
		f.drain(c)
		f.is("1 the archive does not have the missing versions", f.gapErrors)
		require.Contains(f, f.logs.String(), "gaps cannot be repaired")
		f.skipTheWait()
		require.ErrorContains(f, f.consumer(consumer.Config{Archive: archiveDown{}}, projectPages()).Drain(f.Context()), "it is down")
		f.is("2 it is down", f.gapErrors)

		ctx, cancel := context.WithTimeout(f.Context(), time.Second)
		defer cancel()
		require.ErrorIs(f, c.WaitFor(ctx, pageStream("a"), 4), context.DeadlineExceeded)

		// The skip is for this gap, and not for the next.
		f.exec(`UPDATE postrider.gaps SET skip = 'lost', next_try = {now}`)
		withNoArchive := f.consumer(consumer.Config{}, projectPages())
		f.run(withNoArchive)
		f.becomes("acme/page/a..5", f.gaps)
		f.publish(c, msg("a", 2, "2"))
		f.is("a=14", f.pages)
		require.Equal(f, "2-3 lost", f.rows(`SELECT version || '-' || last_version || ' ' || reason FROM postrider.discards`))
	})
}

func TestComparingHeadsFindsALostLastMessage(t *testing.T) {
	onEach(t, func(f *fixture) {
		a := f.logged(pageStream("a"), typed{"1"}, typed{"2"})
		f.logged(pageStream("unseen"), typed{"1"})
		f.logged(outbox.Stream{Tenant: "acme", Type: "book", ID: "b"}, typed{"1"})
		config := consumer.Config{Archive: f.served(), GapGrace: time.Microsecond, CompareInterval: time.Microsecond}
		c := f.consumer(config, projectPages())
		f.publish(c, a[0])
		stop := f.run(c)
		f.becomes("a=12", f.pages)
		stop()

		config.Streams.StreamTypes = []string{"page"}
		f.run(f.consumer(config, projectPages()))
		f.becomes("a=12, unseen=1", f.pages)
		f.is("", f.held)
	})
}

func TestRepairWhereHistoryIsPruned(t *testing.T) {
	onEach(t, func(f *fixture) {
		history := func(id string) []outbox.Message {
			return f.logged(pageStream(id), typed{"1"}, typed{"2"}, typed{"3"}, copied{"123"}, typed{"5"}, typed{"6"})
		}
		before, after, begun, erased := history("before"), history("after"), history("begun"), history("erased")
		f.exec(`DELETE FROM postrider.messages WHERE version < 4`)
		f.exec(`UPDATE postrider.messages SET flags = 2 WHERE stream_id = 'erased'`)
		f.exec(`UPDATE postrider.streams SET erased = 6 WHERE stream_id = 'erased'`)

		table := pagesTable()
		c := f.consumer(consumer.Config{Archive: f.served()}, table.Project(addText), table.Project(takeCopy))
		f.publish(c, before[1], after[5], begun[0], begun[4], erased[0], erased[2])
		f.skipTheWait()
		f.drain(c)
		f.is("after=12356, before=123, begun=1", f.pages)
		f.is("acme/page/begun..4", f.gaps)
		require.Contains(f, f.gapErrors(), "have been pruned")
		require.Equal(f, "acme/page/begun", f.rows(`SELECT lane FROM postrider.held`))

		// One table that cannot take the baseline is enough to keep the gap open.
		table = consumer.StreamTable[page]("others", "page")
		c = f.consumer(consumer.Config{Name: "other", Archive: f.store}, table.Project(addText), table.Project(takeCopy), countLetters())
		f.publish(c, after[5])
		f.skipTheWait()
		f.drain(c)
		require.Empty(f, f.rows(`SELECT id FROM others`))
		require.Contains(f, f.rows(`SELECT error FROM postrider.gaps WHERE consumer = 'other'`), "have been pruned")
	})
}

func TestEffectsGetPastPrunedHistoryOnlyFromBeforeTheirStart(t *testing.T) {
	onEach(t, func(f *fixture) {
		baseline, err := outbox.Encode(copied{"1"})
		require.NoError(f, err)
		baseline.OccurredAt = time.Now().Add(-time.Hour)
		news := f.logged(pageStream("a"), typed{"1"}, baseline, typed{"3"})[2]
		f.exec(`DELETE FROM postrider.messages WHERE version = 1`)
		var o outside
		for name, start := range map[string]consumer.Start{"all": consumer.FromBeginning(), "recent": consumer.From(time.Now().Add(-time.Minute))} {
			c := f.consumer(consumer.Config{Name: name, Start: start, Archive: f.store}, o.effect(f, nil))
			f.publish(c, news)
			f.skipTheWait()
			f.drain(c)
		}
		f.is(news.ID, o.called)
		require.Equal(f, "all", f.rows(`SELECT consumer FROM postrider.gaps`))
	})
}
