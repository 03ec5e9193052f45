package main

import (
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
	"github.com/postrider/postrider/transport"
)

func benchTransports(l *lab) {
	large, small := l.usual(100_000), l.usual(10_000)
	largeStore, smallStore := l.backlog(outbox.Postgres, large), l.backlog(outbox.Postgres, small)
	report := func(work string, rates ...float64) {
		l.report(work+" [a tenth of the backlog]", "/s", atLeast(0.5), rates...)
	}
	atBothSizes := func(measure func(store *outbox.Store, events int) float64) []float64 {
		return l.medians(func() float64 { return measure(largeStore, large.events) }, func() float64 { return measure(smallStore, small.events) })
	}
	andBack := func(name, url string) {
		sink := get(transport.OpenSink(url, nil))
		defer sink.Close()
		var readingLarge, readingSmall []float64
		report("Relay to "+name, l.medians(
			l.relayThrough(url, sink, largeStore, large.events, &readingLarge),
			l.relayThrough(url, sink, smallStore, small.events, &readingSmall))...)
		report("Reading from "+name, quantile(readingLarge, 0.5), quantile(readingSmall, 0.5))
	}

	l.scoped(func() { andBack("a SQL topic", l.urls[l.newStore(outbox.Postgres)]) })
	l.scoped(func() {
		redis := get(testbroker.Start(testbroker.Redis))
		l.cleanup(redis.Close)
		andBack("Redis", redis.URL())
	})
	report("Relay to a signed webhook", atBothSizes(l.relayToWebhook)...)
	postrider := l.buildPostrider()
	report("postrider relay --to stdout", atBothSizes(func(store *outbox.Store, events int) float64 {
		perSecond, _ := l.relayProcess(postrider, store, events)
		return perSecond
	})...)
}

func (l *lab) relayToWebhook(store *outbox.Store, events int) float64 {
	c := &checker{}
	receiver := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) {
		if body, err := io.ReadAll(request.Body); err == nil && request.Method == http.MethodPost {
			c.see(body)
		}
	}))
	defer receiver.Close()
	sink := get(transport.OpenSink(receiver.URL+"#secret=whsec_"+strings.Repeat("A", 32), slog.Default()))
	defer sink.Close()
	perSecond := l.drain(store, relay.Route{Sink: sink}, events)
	expect("requests received", c.seen(), events)
	return perSecond
}
