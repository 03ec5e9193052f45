package main

import (
	"context"
	"encoding/json"
	"fmt"
	"sync/atomic"

	watermillsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

// A note counts the events that came in their turn.
type note struct {
	Tenant  string `db:"tenant" postrider:"tenant"`
	ID      string `db:"id" postrider:"stream"`
	Version int64  `db:"version"`
	InTurn  int64  `db:"in_turn"`
	Title   string `db:"title"`
}

const titleBytes = 40

func foldNote(n *note, _ outbox.Message, e noted) error {
	if e.Version == n.Version+1 {
		n.InTurn++
	}
	n.Version, n.Title = e.Version, e.Text[:titleBytes]
	return nil
}

// newProjection returns a consumer whose table has its name.
func (l *lab) newProjection(store *outbox.Store, config consumer.Config, fold func(*note, outbox.Message, noted) error) (_ *consumer.Consumer, table string) {
	config.Name = l.name("notes")
	config.Handlers = []consumer.Handler{consumer.StreamTable[note](config.Name, streamType).Project(fold)}
	c := get(consumer.New(store, config))
	must(c.Migrate(l.ctx))
	return c, config.Name
}

func (l *lab) checkNotes(store *outbox.Store, table string, events int) {
	expect("events applied in turn", l.queryInt(store, `SELECT sum(in_turn) FROM `+table), events)
}

func applied(c *consumer.Consumer) func() int { return func() int { return int(c.Stats().Applied) } }

// consume returns the rate at which a consumer works off the log, and leaves it running.
func (l *lab) consume(store *outbox.Store, c *consumer.Consumer, events int) float64 {
	source := relay.Source(store, relay.Config{}, relay.Route{Name: l.name("route")})
	return rate(func() int {
		l.background(func(ctx context.Context) error { return c.Run(ctx, source) })
		return l.await(applied(c), events, 0)
	})
}

// project starts from an empty inbox, as each of Watermill's runs does.
func (l *lab) project(store *outbox.Store, events int) float64 {
	for _, table := range []string{"inbox", "applied"} {
		l.exec(store, map[outbox.Dialect]string{outbox.Postgres: "TRUNCATE", outbox.SQLite: "DELETE FROM"}[store.Dialect()]+" postrider."+table)
	}
	c, table := l.newProjection(store, consumer.Config{}, foldNote)
	perSecond := l.consume(store, c, events)
	l.checkNotes(store, table, events)
	return perSecond
}

// projectWithWatermill gives Watermill its best case: the subscriber's own
// transaction, one statement for the inbox, the version check and the row, and a table like ours.
func (l *lab) projectWithWatermill(store *outbox.Store, t tuning, events int) float64 {
	table := l.name("notes")
	l.exec(store, fmt.Sprintf(`CREATE TABLE %s (tenant text, id text, version bigint, in_turn bigint, title text, PRIMARY KEY (tenant, id))
		WITH (fillfactor = 70);
		CREATE TABLE %[1]s_inbox (id text PRIMARY KEY)`, table))
	statement := fmt.Sprintf(`WITH fresh AS (INSERT INTO %s_inbox VALUES ($1) ON CONFLICT DO NOTHING RETURNING 1)
		INSERT INTO %[1]s AS n SELECT 'acme', $2, $3, 1, $4 FROM fresh ON CONFLICT (tenant, id)
		DO UPDATE SET version = excluded.version, in_turn = n.in_turn + 1, title = excluded.title WHERE n.version = excluded.version - 1`, table)
	var handled atomic.Int64
	router := get(message.NewRouter(message.RouterConfig{}, nil))
	router.AddConsumerHandler("project", streamType, l.subscriber(store, t), func(m *message.Message) error {
		var e noted
		if err := json.Unmarshal(m.Payload, &e); err != nil {
			return err
		}
		tx, _ := watermillsql.TxFromContext(m.Context())
		_, err := tx.ExecContext(m.Context(), statement, m.UUID, m.Metadata.Get("key"), e.Version, e.Text[:titleBytes])
		handled.Add(1)
		return err
	})
	var done int
	perSecond := rate(func() int {
		l.background(router.Run)
		done = l.await(func() int { return int(handled.Load()) }, events, t.limit(l))
		return done
	})
	// Its last batch has yet to commit.
	l.await(func() int { return l.queryInt(store, `SELECT coalesce(sum(in_turn), 0) FROM `+table) }, done, 0)
	return perSecond
}

func (l *lab) compareProjections(w workload) []float64 {
	store := l.backlog(outbox.Postgres, w)
	l.watermillBacklog(store, streamType, sqlPublisher(store.DB()), w)
	return l.medians(func() float64 { return l.project(store, w.events) },
		func() float64 { return l.projectWithWatermill(store, tunedProjection, w.events) },
		func() float64 { return l.projectWithWatermill(store, untuned, w.events) })
}

func benchProject(l *lab) {
	w := l.usual(120_000)
	l.report("Projection with inbox and version check", "/s", atLeast(8), l.compareProjections(w)...)
	embedded := l.backlog(outbox.SQLite, w)
	l.report("Projection, SQLite", "/s", target{}, l.medians(func() float64 { return l.project(embedded, w.events) })...)
}

func benchRebuild(l *lab) {
	w := l.usual(120_000)
	for _, dialect := range dialects {
		store := l.backlog(dialect, w)
		runs := make([][]float64, 4)
		for range l.runs {
			l.scoped(func() {
				for i, figure := range l.rebuild(store, w.events) {
					runs[i] = append(runs[i], figure)
				}
			})
		}
		live := quantile(runs[0], 0.5)
		l.report(on(dialect, "Rebuild")+" [the live projection]", "/s", atLeast(1), quantile(runs[2], 0.5), live)
		l.report(on(dialect, "Reconcile")+" [the live projection]", "/s", target{}, quantile(runs[1], 0.5), live)
		l.report(on(dialect, "Pause at a cutover"), " ms", atMost(1000), quantile(runs[3], 0.5))
	}
}

// rebuild returns the rates of the live projection, of a reconciliation and of a
// rebuild that corrects three rows, and the milliseconds for which its cutover paused the consumer.
func (l *lab) rebuild(store *outbox.Store, events int) []float64 {
	c, table := l.newProjection(store, consumer.Config{Archive: store}, foldNote)
	live := l.consume(store, c, events)
	reconciling := rate(func() int { return int(get(c.Reconcile(l.ctx)).Done) })
	l.exec(store, `UPDATE `+table+` SET in_turn = 0 WHERE id IN ('1', '2', '3')`)
	var result consumer.Rebuild
	rebuilding := rate(func() int {
		result = get(c.Rebuild(l.ctx, consumer.RebuildOptions{Accept: true}))
		return int(result.Done)
	})
	l.checkNotes(store, table, events)
	return []float64{live, reconciling, rebuilding, milliseconds(result.PausedFor)}
}

var dialects = []outbox.Dialect{outbox.Postgres, outbox.SQLite}

func on(dialect outbox.Dialect, work string) string {
	if dialect == outbox.SQLite {
		return work + ", SQLite"
	}
	return work
}
