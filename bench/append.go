package main

import (
	"context"
	"database/sql"
	"strconv"
	"sync/atomic"
	"time"
	"uuid"

	"golang.org/x/sync/errgroup"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

// An appender stores one event in a transaction.
type appender func(ctx context.Context, tx *sql.Tx, stream, version int) error

func viaGo(store *outbox.Store) appender {
	return func(ctx context.Context, tx *sql.Tx, stream, version int) error {
		_, err := store.Append(ctx, tx, streamOf(stream), int64(version-1), outbox.Raw{Type: noted{}.EventType(), Payload: payload(stream, version, 256)})
		return err
	}
}

func viaSQL(ctx context.Context, tx *sql.Tx, stream, version int) error {
	s := streamOf(stream)
	_, err := tx.ExecContext(ctx, `SELECT postrider.append($1, $2, $3, $4, $5, $6)`, s.Tenant, s.Type, s.ID, version-1, noted{}.EventType(), payload(stream, version, 256))
	return err
}

func viaWatermill(ctx context.Context, tx *sql.Tx, stream, version int) error {
	m := watermillMessage(uuid.New().String(), strconv.Itoa(stream), payload(stream, version, 256))
	m.SetContext(ctx)
	return outboxPublisher(tx).Publish(streamType, m)
}

// shop returns a database with a business table and both outboxes, all empty.
func (l *lab) shop(dialect outbox.Dialect) *outbox.Store {
	store := l.newStore(dialect)
	l.exec(store, `CREATE TABLE orders (id bigint PRIMARY KEY, customer text NOT NULL)`)
	if dialect == outbox.Postgres {
		must(l.subscriber(store, untuned).SubscribeInitialize(forwarderTopic))
	}
	return store
}

// order is one business transaction.
func order(ctx context.Context, store *outbox.Store, add appender, id, stream, version int) error {
	tx, err := store.DB().BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	if _, err := tx.ExecContext(ctx, `INSERT INTO orders VALUES ($1, $2)`, id, "customer"); err != nil {
		return err
	}
	if err := add(ctx, tx, stream, version); err != nil {
		return err
	}
	return tx.Commit()
}

// writers are 16 clients of one shop, who give each stream ten events.
type writers struct {
	store     *outbox.Store
	add       appender
	sink      checker
	streams   atomic.Int64
	committed atomic.Int64
}

// write commits for a while and returns the rate.
func (l *lab) write(w *writers, span time.Duration) float64 {
	const count, eventsEach = 16, 10
	before := w.committed.Load()
	return rate(func() int {
		var group errgroup.Group
		end := time.Now().Add(span)
		for range count {
			group.Go(func() error {
				for n, stream := 0, 0; time.Now().Before(end); n = (n + 1) % eventsEach {
					if n == 0 {
						stream = int(w.streams.Add(1))
					}
					if err := order(l.ctx, w.store, w.add, stream*eventsEach+n, stream, n+1); err != nil {
						return err
					}
					w.committed.Add(1)
				}
				return nil
			})
		}
		must(group.Wait())
		return int(w.committed.Load() - before)
	})
}

func (l *lab) awaitDelivery(w *writers) {
	count := int(w.committed.Load())
	expect("messages delivered", l.await(w.sink.seen, count, 0), count)
}

// benchAppend takes many short turns, since the differences are smaller than a shared machine's drift.
func benchAppend(l *lab) {
	const turn = time.Second / 2
	ours := func(dialect outbox.Dialect, via func(*outbox.Store) appender, span time.Duration) func() float64 {
		store := l.shop(dialect)
		w := &writers{store: store, add: via(store)}
		l.background(l.newRelay(store, relay.Route{Sink: &w.sink}).Run)
		return func() float64 {
			defer l.awaitDelivery(w)
			return l.write(w, span)
		}
	}
	theirs := func(forwarding bool) func() float64 {
		w, group := &writers{store: l.shop(outbox.Postgres), add: viaWatermill}, l.name("group")
		return func() (perSecond float64) {
			if !forwarding {
				perSecond = l.write(w, turn)
			}
			stop := l.startForwarder(w.store, group, tunedRelay, toChecker(&w.sink))
			if forwarding {
				perSecond = l.write(w, turn)
			}
			l.awaitDelivery(w)
			l.await(func() int { return l.forwarded(w.store, group) }, int(w.committed.Load()), 0)
			stop()
			return perSecond
		}
	}
	m := l.mediansOf(l.size(40), ours(outbox.Postgres, viaGo, turn), theirs(false), theirs(true),
		ours(outbox.Postgres, func(*outbox.Store) appender { return viaSQL }, turn))
	l.report("Transactions, relay running [Watermill, forwarder stopped]", "/s", atLeast(0.9), m[0], m[1])
	l.report("Transactions, relay and forwarder both running", "/s", atLeast(0.9), m[0], m[2])
	l.report("Transactions through the SQL function, both running", "/s", target{}, m[3], m[2])
	// A waiting SQLite writer sleeps for up to 100 ms, which would spoil a short turn.
	l.report("Transactions, relay running, SQLite", "/s", target{}, l.medians(ours(outbox.SQLite, viaGo, l.duration(4*time.Second)+turn))...)
}
