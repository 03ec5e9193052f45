package main

import (
	"math/rand/v2"
	"time"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

func benchLatency(l *lab) {
	l.newStore(outbox.Postgres) // the server outlives the runs
	count := max(l.size(200), 5)
	writing, afterCommit := map[string][]float64{}, map[string][]float64{}
	measure := func(name string, dialect outbox.Dialect, start func(*outbox.Store, *checker) appender) func() float64 {
		return func() float64 {
			store := l.shop(dialect)
			began, committed, arrived := make([]time.Time, count), make([]time.Time, count), make([]time.Time, count)
			c := &checker{arrived: func(stream int) { arrived[stream] = time.Now() }}
			add := start(store, c)
			for n := range count {
				time.Sleep(12*time.Millisecond + rand.N(24*time.Millisecond)) // so as not to keep step with any poll
				began[n] = time.Now()
				must(order(l.ctx, store, add, n, n, 1))
				committed[n] = time.Now()
			}
			l.await(c.seen, count, 0)
			delays := make([]float64, count)
			for n := range delays {
				delays[n] = milliseconds(arrived[n].Sub(began[n]))
				writing[name] = append(writing[name], milliseconds(committed[n].Sub(began[n])))
				afterCommit[name] = append(afterCommit[name], milliseconds(arrived[n].Sub(committed[n])))
			}
			return quantile(delays, 0.5)
		}
	}
	ours := func(store *outbox.Store, c *checker) appender {
		l.background(l.newRelay(store, relay.Route{Sink: c}).Run)
		return viaGo(store)
	}
	theirs := func(t tuning) func(*outbox.Store, *checker) appender {
		return func(store *outbox.Store, c *checker) appender {
			l.startForwarder(store, l.name("group"), t, toChecker(c))
			return viaWatermill
		}
	}
	m := l.medians(measure("ours", outbox.Postgres, ours), measure("tuned", outbox.Postgres, theirs(tunedRelay)),
		measure("untuned", outbox.Postgres, theirs(untuned)), measure("embedded", outbox.SQLite, ours))
	l.report("Write to sink at 40/s, median", " ms", atMost(0.25), m[:3]...)
	reportPart := func(part string, times map[string][]float64) {
		l.report("Of which "+part, " ms", target{}, quantile(times["ours"], 0.5), quantile(times["tuned"], 0.5), quantile(times["untuned"], 0.5))
	}
	reportPart("the writing transaction", writing)
	reportPart("after the commit", afterCommit)
	l.report("Write to sink at 40/s, median, SQLite", " ms", target{}, m[3])
}
