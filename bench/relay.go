package main

import (
	"fmt"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

func (l *lab) newRelay(store *outbox.Store, route relay.Route) *relay.Relay {
	route.Name = l.name("route")
	return get(relay.New(store, relay.Config{}, route))
}

// drain returns the rate at which a new route works off the log.
func (l *lab) drain(store *outbox.Store, route relay.Route, events int) float64 {
	return rate(func() int {
		must(l.newRelay(store, route).Drain(l.ctx))
		return events
	})
}

func (l *lab) drainChecked(store *outbox.Store, c *checker, events int) float64 {
	perSecond := l.drain(store, relay.Route{Sink: c}, events)
	expect("messages delivered", c.seen(), events)
	return perSecond
}

// outboxes returns a database with the workload in both Postrider's outbox and Watermill's.
func (l *lab) outboxes(w workload) *outbox.Store {
	store := l.backlog(outbox.Postgres, w)
	l.watermillBacklog(store, forwarderTopic, outboxPublisher(store.DB()), w)
	return store
}

// compareRelays returns the rates of the relay, the tuned forwarder and the untuned one.
func (l *lab) compareRelays(store *outbox.Store, events int, ordered bool) []float64 {
	theirs := func(t tuning) func() float64 {
		return func() float64 {
			c := &checker{}
			defer c.seen()
			return l.forward(store, t, toChecker(c), events)
		}
	}
	ours := l.sustained(func() float64 { return l.drainChecked(store, &checker{ordered: ordered}, events) })
	return l.medians(ours, theirs(tunedRelay), theirs(untuned))
}

func benchRelay(l *lab) {
	w := l.usual(200_000)
	store := l.outboxes(w)
	l.report("Relay to a null sink", "/s", atLeast(10), l.compareRelays(store, w.events, false)...)
	bytesEach := func(tables ...string) (total float64) {
		for _, table := range tables {
			total += float64(l.queryInt(store, `SELECT pg_total_relation_size('`+table+`')`)) / float64(w.events)
		}
		return total
	}
	l.report("Stored for each 256-byte event, with indexes", " B", target{}, bytesEach("postrider.messages", "postrider.streams"), bytesEach("watermill_"+forwarderTopic))
	embedded := l.backlog(outbox.SQLite, w)
	l.report("Relay to a null sink, SQLite", "/s", target{}, l.medians(func() float64 { return l.drainChecked(embedded, &checker{}, w.events) })...)
}

func benchStreams(l *lab) {
	w := l.usual(1_000_000)
	if l.divisor > 1 {
		w.events /= 2
	}
	w.streams = w.events
	l.report(fmt.Sprintf("Relay, %s distinct streams", number(float64(w.streams))), "/s", atLeast(3), l.compareRelays(l.outboxes(w), w.events, false)...)
}

func benchPayload(l *lab) {
	w := workload{events: l.size(20_000), streams: l.size(5000), bytes: 16_000}
	store := l.outboxes(w)
	l.report("Relay, 16 KB payloads", "/s", atLeast(3), l.compareRelays(store, w.events, false)...)
	if _, megabytes := l.relayProcess(l.buildPostrider(), store, w.events); megabytes > 0 {
		l.report("postrider relay --to stdout on those, peak resident memory", " MB", target{}, megabytes)
	}
}

func benchHot(l *lab) {
	w := workload{events: l.size(100_000), streams: 1, bytes: 256}
	store := l.outboxes(w)
	l.report("Relay, one stream, to a sink that keeps order", "/s", atLeast(3), l.compareRelays(store, w.events, true)...)
	l.report("Relay, one stream, to any other sink", "/s", atLeast(1), l.compareRelays(store, w.events, false)...)
	w.events = l.size(20_000)
	l.report("Projection, one stream", "/s", atLeast(3), l.compareProjections(w)...)
}
