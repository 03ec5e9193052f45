package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

// atTwoSizes measures on both databases, once each on n events and on a tenth of
// that. Time must grow no faster than the work, give or take the caches.
// measure returns a rate for each of the works, or 0 for one that does not apply.
func (l *lab) atTwoSizes(n int, works []string, measure func(outbox.Dialect, workload) []float64) {
	l.newStore(outbox.Postgres) // the server outlives the runs
	n = max(l.size(n), 2000)
	if l.divisor > 1 {
		n /= 2
	}
	for _, dialect := range dialects {
		var small, large []float64
		l.scoped(func() { small = measure(dialect, workload{events: n / 10, streams: n / 50, bytes: 256}) })
		l.scoped(func() { large = measure(dialect, workload{events: n, streams: n / 5, bytes: 256}) })
		for i, work := range works {
			if large[i] > 0 {
				l.report(fmt.Sprintf("%s, %s [a tenth]", on(dialect, work), number(float64(n))), "/s", atLeast(0.5), large[i], small[i])
			}
		}
	}
}

func benchTrouble(l *lab) {
	l.atTwoSizes(100_000, []string{"1% poison", "Holding", "Retrying held", "Gap storm", "Relay beside holes", "Reconcile", "Rebuild"}, func(dialect outbox.Dialect, w workload) []float64 {
		holding, retrying := l.holdAll(dialect, w)
		return append([]float64{l.poison(dialect, w), holding, retrying, l.gapStorm(dialect, w), l.holes(dialect, w)},
			l.rebuild(l.backlog(dialect, w), w.events)[1:3]...)
	})
}

func benchHandlers(l *lab) {
	l.atTwoSizes(50_000, []string{"Effects", "Transactional handler"}, func(dialect outbox.Dialect, w workload) []float64 {
		return []float64{l.effects(dialect, w), l.transactional(dialect, w)}
	})
}

func (l *lab) publish(c *consumer.Consumer, messages []outbox.Message) int {
	for batch := range slices.Chunk(messages, outbox.DefaultBatchSize) {
		must(retry.Deliver(l.ctx, c, batch))
	}
	return len(messages)
}

var errPoison = outbox.Permanent(errors.New("poison"))

// poison fails the fold of one message in a hundred, spread over all the batches.
func (l *lab) poison(dialect outbox.Dialect, w workload) float64 {
	store := l.newStore(dialect)
	w.streams = w.events
	c, table := l.newProjection(store, consumer.Config{}, func(n *note, m outbox.Message, e noted) error {
		if e.Stream%100 == 0 {
			return errPoison
		}
		return foldNote(n, m, e)
	})
	messages := w.messages()
	defer l.checkNotes(store, table, w.events-(w.events+99)/100)
	return rate(func() int { return l.publish(c, messages) })
}

// holdAll makes each stream's first message a dead letter, and then retries them all.
func (l *lab) holdAll(dialect outbox.Dialect, w workload) (holding, retrying float64) {
	store, broken := l.newStore(dialect), true
	c, table := l.newProjection(store, consumer.Config{}, func(n *note, m outbox.Message, e noted) error {
		if broken {
			return errPoison
		}
		return foldNote(n, m, e)
	})
	messages := w.messages()
	holding = rate(func() int { return l.publish(c, messages) })
	expect("messages held", l.queryInt(store, `SELECT count(*) FROM postrider.held`), w.events)
	broken = false
	defer l.checkNotes(store, table, w.events)
	return holding, rate(func() int {
		get(get(admin.New(admin.Database{Store: store})).Retry(l.ctx, admin.Filter{Owner: admin.ConsumerOwner(table)}, 0))
		must(c.Drain(l.ctx))
		return w.events
	})
}

// gapStorm delivers only each stream's last message, and times the repair of the rest.
func (l *lab) gapStorm(dialect outbox.Dialect, w workload) float64 {
	store := l.backlog(dialect, w)
	c, table := l.newProjection(store, consumer.Config{Archive: store}, foldNote)
	var last []outbox.Message
	reader := store.NewReader(get(store.CursorAt(l.ctx, int64(w.events-w.streams))), outbox.ReaderConfig{})
	defer reader.Close()
	for len(last) < w.streams {
		last = append(last, get(reader.Next(l.ctx)).Messages...)
	}
	defer l.checkNotes(store, table, w.events)
	return rate(func() int {
		l.publish(c, last)
		l.exec(store, `UPDATE postrider.gaps SET next_try = {now}`) // the grace period is no work
		must(c.Drain(l.ctx))
		return w.events
	})
}

// holes leaves a hole after every message, beside a transaction that keeps all of them alive.
func (l *lab) holes(dialect outbox.Dialect, w workload) float64 {
	if dialect != outbox.Postgres {
		return 0
	}
	store := l.backlog(dialect, w)
	l.exec(store, `UPDATE postrider.messages SET position = 2 * (position + $1)`, w.events)
	l.settle(store)
	long := get(store.DB().BeginTx(l.ctx, nil))
	defer long.Rollback()
	get(long.ExecContext(l.ctx, `SELECT pg_current_xact_id()`))
	c := &checker{}
	defer func() { expect("messages delivered", c.seen(), w.events) }()
	return l.drain(store, relay.Route{Sink: c}, w.events)
}

func (l *lab) handleAll(dialect outbox.Dialect, w workload, config consumer.Config, c *checker) float64 {
	store := l.backlog(dialect, w)
	l.exec(store, `CREATE TABLE journal (id text NOT NULL)`)
	config.Name = "handlers"
	defer func() { expect("messages handled", c.seen(), w.events) }()
	return l.consume(store, get(consumer.New(store, config)), w.events)
}

func (l *lab) effects(dialect outbox.Dialect, w workload) float64 {
	c := &checker{}
	return l.handleAll(dialect, w, consumer.Config{Start: consumer.FromBeginning(), Handlers: []consumer.Handler{
		consumer.Effect(func(_ context.Context, _ string, m outbox.Message, _ noted) error {
			c.see(m.Payload)
			return nil
		})}}, c)
}

func (l *lab) transactional(dialect outbox.Dialect, w workload) float64 {
	c := &checker{}
	return l.handleAll(dialect, w, consumer.Config{Handlers: []consumer.Handler{
		consumer.Handle(func(ctx context.Context, tx *consumer.Tx, m outbox.Message, _ noted) error {
			c.see(m.Payload)
			_, err := tx.ExecContext(ctx, `INSERT INTO journal VALUES ($1)`, m.ID)
			return err
		})}}, c)
}
