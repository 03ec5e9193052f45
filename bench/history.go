package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"math"
	"net/http/httptest"
	"slices"
	"strconv"
	"time"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/aggregate"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/transport/sqltopic"
)

func benchHistory(l *lab) {
	l.atTwoSizes(100_000, []string{"Append, 100 a call", "Fetch", "Fetch over HTTP", "Export", "Import", "Erase", "Erase, also from a SQL topic", "Prune", "Backfill"}, func(dialect outbox.Dialect, w workload) []float64 {
		store, copied := l.backlog(dialect, w), l.newStore(dialect)
		var file bytes.Buffer
		counted := func(what string, work func() int64) float64 {
			return rate(func() int {
				expect(what, int(work()), w.events)
				return w.events
			})
		}
		return []float64{
			l.appendMany(l.newStore(dialect), w.events),
			counted("events fetched", func() int64 { return l.fetchAll(store) }),
			counted("events fetched over HTTP", func() int64 { return l.fetchAll(l.overHTTP(store)) }),
			counted("events exported", func() int64 { return get(archive.Export(l.ctx, store, &file, archive.ExportConfig{})).Events }),
			counted("events imported", func() int64 { return get(archive.Import(l.ctx, copied, &file, archive.ImportConfig{})).Events }),
			counted("events erased", func() int64 { return get(archive.EraseTenant(l.ctx, store, "acme", archive.EraseConfig{})).Messages }),
			l.eraseFromTopic(copied, w.events),
			counted("events pruned", func() int64 {
				return get(archive.Prune(l.ctx, store, archive.Retention{OlderThan: time.Microsecond})).Messages
			}),
			counted("rows backfilled", func() int64 { return l.backfill(l.newStore(dialect), w.events) }),
		}
	})
}

// eraseFromTopic returns 0 on SQLite, which has no topics.
func (l *lab) eraseFromTopic(store *outbox.Store, events int) float64 {
	if store.Dialect() != outbox.Postgres {
		return 0
	}
	sink := get(sqltopic.NewSink(l.urls[store]))
	defer sink.Close()
	l.fetchInto(sink, store)
	perSecond := rate(func() int { return int(get(archive.EraseTenant(l.ctx, store, "acme", archive.EraseConfig{})).Messages) })
	expect("rows blanked", l.queryInt(store, `SELECT count(*) FROM watermill_note WHERE payload = ''`), events)
	return perSecond
}

func (l *lab) fetchAll(from outbox.Archive) int64 {
	c := &checker{}
	l.fetchInto(c, from)
	return int64(c.seen())
}

// fetchInto reads every stream, as a rebuild does.
func (l *lab) fetchInto(sink outbox.Sink, from outbox.Archive) {
	for after := (outbox.Stream{}); ; {
		var spans []outbox.Span
		for _, head := range get(from.Heads(l.ctx, outbox.Selection{}, after)) {
			spans, after = append(spans, outbox.Span{Stream: head.Stream, From: 1}), head.Stream
		}
		if len(spans) == 0 {
			return
		}
		must(from.Fetch(l.ctx, spans, func(batch []outbox.Message) error { return errors.Join(sink.Publish(l.ctx, batch)...) }))
	}
}

func (l *lab) overHTTP(store *outbox.Store) outbox.Archive {
	token, all := rand.Text(), []string{archive.All}
	server := httptest.NewServer(get(archive.NewHandler(store, archive.HandlerConfig{Grants: []archive.Grant{{Token: token, Tenants: all, StreamTypes: all}}})))
	l.cleanup(server.Close)
	return get(archive.NewClient(server.URL, archive.ClientConfig{Token: token}))
}

func (l *lab) appendTo(store *outbox.Store, stream, events int) {
	tx := get(store.DB().BeginTx(l.ctx, nil))
	defer tx.Rollback()
	get(store.Append(l.ctx, tx, streamOf(stream), outbox.AnyVersion,
		slices.Repeat([]outbox.Event{outbox.Raw{Type: noted{}.EventType(), Payload: bytes.ReplaceAll(payload(stream, 1, 256), []byte(" "), nil)}}, events)...))
	must(tx.Commit())
}

func (l *lab) appendMany(store *outbox.Store, events int) float64 {
	return rate(func() int {
		for stream := range events / 100 {
			l.appendTo(store, stream, 100)
		}
		return l.queryInt(store, `SELECT coalesce(max(position), 0) FROM postrider.messages`)
	})
}

func (l *lab) backfill(store *outbox.Store, rows int) int64 {
	get(archive.Backfill(l.ctx, store, archive.BackfillConfig{Name: "notes", RowsPerSecond: math.MaxInt32,
		Read: func(_ context.Context, _ *sql.Tx, after string, limit int) (page []archive.Baseline, _ error) {
			done, _ := strconv.Atoi(after)
			for n := done; n < min(done+limit, rows); n++ {
				page = append(page, archive.Baseline{Key: strconv.Itoa(n + 1), Stream: streamOf(n), Event: outbox.Raw{Type: "note.copied.v1", Payload: payload(n, 1, 256)}})
			}
			return page, nil
		}}))
	return int64(l.queryInt(store, `SELECT count(*) FROM postrider.streams`))
}

func benchSnapshot(l *lab) {
	type tally struct{ Events int }
	for _, dialect := range dialects {
		store := l.newStore(dialect)
		tallies := get(aggregate.New(store, aggregate.Config[tally]{StreamType: streamType,
			Folds: []aggregate.Fold[tally]{aggregate.On(func(t *tally, _ noted) { t.Events++ })}}))
		load := func(stream, events int) func() float64 {
			s := streamOf(stream)
			l.appendTo(store, stream, events)
			must(tallies.Snapshot(l.ctx, s.Tenant, s.ID))
			l.appendTo(store, stream, 10)
			return func() float64 {
				return rate(func() int {
					const loads = 100
					for range loads {
						expect("events folded", get(tallies.Load(l.ctx, s.Tenant, s.ID)).State.Events, events+10)
					}
					return loads
				})
			}
		}
		l.report(on(dialect, "Load an aggregate of "+number(float64(l.size(100_000)))+" events")+" [of 100]", "/s", atLeast(0.8),
			l.mediansOf(10*l.runs, load(0, l.size(100_000)), load(1, 100))...)
	}
}
