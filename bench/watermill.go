package main

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	watermillsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/postrider/postrider/outbox"
)

// A tuning is watermill-sql's batch size and poll interval. The zero value is its defaults.
type tuning struct {
	batch int
	poll  time.Duration
}

var (
	untuned         = tuning{}
	tunedRelay      = tuning{10_000, 10 * time.Millisecond}
	tunedProjection = tuning{2000, 10 * time.Millisecond}
)

const (
	forwarderTopic = "forwarder_topic"
	// Watermill on its defaults would take minutes over a backlog, so it is measured for this long.
	untunedTime = 3 * time.Second
)

func (t tuning) limit(l *lab) time.Duration {
	if t == untuned {
		return l.duration(untunedTime)
	}
	return 0
}

func (l *lab) subscriber(store *outbox.Store, t tuning) *watermillsql.Subscriber {
	return groupSubscriber(store, l.name("group"), t)
}

func groupSubscriber(store *outbox.Store, group string, t tuning) *watermillsql.Subscriber {
	// It ends with the context of the router that it is given to.
	return get(watermillsql.NewSubscriber(store.DB(), watermillsql.SubscriberConfig{
		ConsumerGroup: group, PollInterval: t.poll, InitializeSchema: true,
		SchemaAdapter:  watermillsql.DefaultPostgreSQLSchema{SubscribeBatchSize: t.batch},
		OffsetsAdapter: watermillsql.DefaultPostgreSQLOffsetsAdapter{},
	}, watermill.NopLogger{}))
}

func sqlPublisher(db watermillsql.ContextExecutor) message.Publisher {
	return get(watermillsql.NewPublisher(db, watermillsql.PublisherConfig{SchemaAdapter: watermillsql.DefaultPostgreSQLSchema{}}, nil))
}

func outboxPublisher(db watermillsql.ContextExecutor) message.Publisher {
	return forwarder.NewPublisher(sqlPublisher(db), forwarder.PublisherConfig{})
}

func watermillMessage(id, key string, payload []byte) *message.Message {
	m := message.NewMessage(id, payload)
	m.Metadata.Set("key", key)
	return m
}

// watermillBacklog fills a table of Watermill's with a workload, through publisher.
func (l *lab) watermillBacklog(store *outbox.Store, table string, publisher message.Publisher, w workload) {
	must(l.subscriber(store, untuned).SubscribeInitialize(table))
	w.chunks(func(chunk []outbox.Message) {
		messages := make([]*message.Message, len(chunk))
		for i, m := range chunk {
			messages[i] = watermillMessage(m.ID, m.Stream.ID, m.Payload)
		}
		must(publisher.Publish(streamType, messages...))
	})
	l.settle(store)
}

// A destination is where a forwarder publishes. It counts what was accepted.
type destination struct {
	publish func(*message.Message) error
	count   atomic.Int64
}

func toChecker(c *checker) *destination {
	return &destination{publish: func(m *message.Message) error {
		c.see(m.Payload)
		return nil
	}}
}

func (d *destination) Close() error { return nil }

func (d *destination) Publish(_ string, messages ...*message.Message) error {
	for _, m := range messages {
		if err := d.publish(m); err != nil {
			return err
		}
		d.count.Add(1)
	}
	return nil
}

func (l *lab) startForwarder(store *outbox.Store, group string, t tuning, to *destination) (stop func()) {
	f := get(forwarder.NewForwarder(groupSubscriber(store, group, t), to, watermill.NopLogger{}, forwarder.Config{}))
	stop = l.background(func(ctx context.Context) error { return f.Run(ctx) })
	select {
	case <-f.Running():
	case <-l.ctx.Done():
	}
	return stop
}

// forward returns the rate at which Watermill's forwarder works off a backlog.
func (l *lab) forward(store *outbox.Store, t tuning, to *destination, events int) float64 {
	var stop func()
	perSecond := rate(func() int {
		stop = l.startForwarder(store, l.name("group"), t, to)
		return l.await(func() int { return int(to.count.Load()) }, events, t.limit(l))
	})
	stop()
	return perSecond
}

// forwarded counts the messages that a group's saved offset is past.
func (l *lab) forwarded(store *outbox.Store, group string) int {
	return l.queryInt(store, `SELECT count(*) FROM watermill_`+forwarderTopic+`, watermill_offsets_`+forwarderTopic+`
		WHERE consumer_group = '`+group+`' AND (transaction_id, "offset") <= (last_processed_transaction_id, offset_acked)`)
}
