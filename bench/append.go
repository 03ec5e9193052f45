package main

import (
	"context"
	"database/sql"
	"math/rand/v2"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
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
	m := watermillMessage(uuid.NewString(), strconv.Itoa(stream), payload(stream, version, 256))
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

// write commits from 16 writers for a while, ten events to a stream, and returns the rate and the count.
func (l *lab) write(store *outbox.Store, add appender) (perSecond float64, count int) {
	const writers, eventsEach = 16, 10
	var streams, committed atomic.Int64
	perSecond = rate(func() int {
		var group errgroup.Group
		end := time.Now().Add(max(l.duration(4*time.Second), 100*time.Millisecond))
		for range writers {
			group.Go(func() error {
				for n, stream := 0, 0; time.Now().Before(end); n = (n + 1) % eventsEach {
					if n == 0 {
						stream = int(streams.Add(1))
					}
					if err := order(l.ctx, store, add, stream*eventsEach+n, stream, n+1); err != nil {
						return err
					}
					committed.Add(1)
				}
				return nil
			})
		}
		must(group.Wait())
		return int(committed.Load())
	})
	return perSecond, int(committed.Load())
}

func benchAppend(l *lab) {
	l.newStore(outbox.Postgres) // the server outlives the runs
	ours := func(dialect outbox.Dialect, via func(*outbox.Store) appender) func() float64 {
		return func() float64 {
			store, c := l.shop(dialect), &checker{}
			l.background(l.newRelay(store, relay.Route{Sink: c}).Run)
			perSecond, count := l.write(store, via(store))
			expect("messages delivered", l.await(c.seen, count, 0), count)
			return perSecond
		}
	}
	theirs := func(forwarding bool) func() float64 {
		return func() float64 {
			store, c := l.shop(outbox.Postgres), &checker{}
			if forwarding {
				l.startForwarder(store, tunedRelay, toChecker(c))
			}
			perSecond, count := l.write(store, viaWatermill)
			if !forwarding {
				l.startForwarder(store, tunedRelay, toChecker(c))
			}
			expect("messages forwarded", l.await(c.seen, count, 0), count)
			return perSecond
		}
	}
	m := l.medians(ours(outbox.Postgres, viaGo), theirs(false), theirs(true),
		ours(outbox.Postgres, func(*outbox.Store) appender { return viaSQL }), ours(outbox.SQLite, viaGo))
	l.report("Transactions, relay running [Watermill, forwarder stopped]", "/s", atLeast(0.9), m[0], m[1])
	l.report("Transactions, relay and forwarder both running", "/s", atLeast(0.9), m[0], m[2])
	l.report("Transactions through the SQL function, both running", "/s", target{}, m[3], m[2])
	l.report("Transactions, relay running, SQLite", "/s", target{}, m[4])
}

func benchLatency(l *lab) {
	l.newStore(outbox.Postgres) // the server outlives the runs
	count := max(l.size(200), 5)
	writes := map[outbox.Dialect][]float64{}
	measure := func(dialect outbox.Dialect, start func(*outbox.Store, *checker) appender) func() float64 {
		return func() float64 {
			store := l.shop(dialect)
			began, arrived := make([]time.Time, count), make([]time.Time, count)
			c := &checker{arrived: func(stream int) { arrived[stream] = time.Now() }}
			add := start(store, c)
			for n := range count {
				time.Sleep(12*time.Millisecond + rand.N(24*time.Millisecond)) // so as not to keep step with any poll
				began[n] = time.Now()
				must(order(l.ctx, store, add, n, n, 1))
				writes[dialect] = append(writes[dialect], milliseconds(time.Since(began[n])))
			}
			l.await(c.seen, count, 0)
			delays := make([]float64, count)
			for n := range delays {
				delays[n] = milliseconds(arrived[n].Sub(began[n]))
			}
			return quantile(delays, 0.5)
		}
	}
	ours := func(store *outbox.Store, c *checker) appender {
		l.background(l.newRelay(store, relay.Route{Sink: c}).Run)
		return viaGo(store)
	}
	theirs := func(t tuning) func() float64 {
		return measure(outbox.Postgres, func(store *outbox.Store, c *checker) appender {
			l.startForwarder(store, t, toChecker(c))
			return viaWatermill
		})
	}
	m := l.medians(measure(outbox.Postgres, ours), theirs(tunedRelay), theirs(untuned), measure(outbox.SQLite, ours))
	l.report("Write to sink at 40/s, median", " ms", atMost(0.25), m[:3]...)
	l.report("Of which the writing transaction, over all three", " ms", target{}, quantile(writes[outbox.Postgres], 0.5))
	l.report("Write to sink at 40/s, median, SQLite", " ms", target{}, m[3])
}
