package main

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"sync/atomic"
	"time"

	"github.com/lib/pq"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
)

// A countingConnector hides lib/pq's shortcuts, so that every statement is prepared, and counted.
type countingConnector struct {
	driver.Connector
	statements *atomic.Int64
}

type countingConn struct {
	driver.Conn
	driver.ConnBeginTx
	statements *atomic.Int64
}

func (c countingConnector) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	return countingConn{conn, conn.(driver.ConnBeginTx), c.statements}, nil
}

func (c countingConn) Prepare(query string) (driver.Stmt, error) {
	c.statements.Add(1)
	return c.Conn.Prepare(query)
}

func benchIdle(l *lab) {
	url := l.urls[l.newStore(outbox.Postgres)]
	var statements atomic.Int64
	store := get(outbox.NewPostgres(sql.OpenDB(countingConnector{get(pq.NewConnector(url)), &statements}), outbox.Config{ListenURL: url}))
	l.cleanup(func() { _ = store.Close() })
	c, _ := l.newProjection(store, consumer.Config{Archive: store}, foldNote)

	measure := func(name string, run func(context.Context) error) {
		defer l.background(run)()
		time.Sleep(min(l.duration(10*time.Second), 2*time.Second)) // until its polling has slowed down
		window, before, cpuBefore := l.duration(20*time.Second), statements.Load(), processorTime()
		time.Sleep(window)
		l.report("Idle "+name+", statements", "/s", atMost(5), float64(statements.Load()-before)/window.Seconds())
		l.report("Idle "+name+", share of a core", "%", atMost(1), 100*(processorTime()-cpuBefore).Seconds()/window.Seconds())
	}
	measure("relay", l.newRelay(store, relay.Route{Sink: &checker{}}).Run)
	measure("consumer", func(ctx context.Context) error { return c.Run(ctx) })
}
