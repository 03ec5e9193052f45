package main

import (
	"context"
	"os"
	"path/filepath"
	"regexp"
	"time"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
	"github.com/postrider/postrider/transport"
)

var loggedStatement = regexp.MustCompile(`LOG:  (?:statement|execute \S+): (BEGIN|COMMIT|ROLLBACK)?`)

// loggedStatements counts what the server has run, but for the beginnings and ends of transactions.
func (l *lab) loggedStatements() (n float64) {
	for _, match := range loggedStatement.FindAllSubmatch(get(os.ReadFile(filepath.Join(l.server.Dir, "log"))), -1) {
		if match[1] == nil {
			n++
		}
	}
	return n
}

func benchIdle(l *lab) {
	store := l.newStore(outbox.Postgres)
	get(l.server.Run("psql", l.urls[store], "-c", "ALTER SYSTEM SET log_statement = 'all'", "-c", "SELECT pg_reload_conf()"))
	c, _ := l.newProjection(store, consumer.Config{Archive: store}, foldNote)
	source := get(transport.OpenSource(l.urls[store], "idle", []string{"a", "b", "c"}, nil))

	measure := func(name string, run func(context.Context) error) {
		began := l.loggedStatements()
		defer l.background(run)()
		l.await(func() int { return int(l.loggedStatements() - began) }, 1, 0) // so the server does log
		time.Sleep(min(l.duration(10*time.Second), 2*time.Second))             // until its polling has slowed down
		window, before, cpuBefore := l.duration(20*time.Second), l.loggedStatements(), processorTime()
		time.Sleep(window)
		cpu := processorTime() - cpuBefore
		l.report("Idle "+name+", statements", "/s", atMost(5), (l.loggedStatements()-before)/window.Seconds())
		l.report("Idle "+name+", share of a core", "%", atMost(1), 100*cpu.Seconds()/window.Seconds())
	}
	measure("relay", l.newRelay(store, relay.Route{Sink: &checker{}}).Run)
	measure("consumer", func(ctx context.Context) error { return c.Run(ctx) })
	measure("source of three SQL topics", func(ctx context.Context) error { return source.Deliver(ctx, &checker{}) })
}
