package main

import (
	"context"
	"log/slog"
	"sync/atomic"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	watermillamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	watermillkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	watermillnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/relay"
	"github.com/postrider/postrider/transport"
)

// Watermill's publishers are set to wait for what ours wait for.

func benchNATS(l *lab) {
	l.compareOnBroker("JetStream", testbroker.NATS, 100_000, atLeast(6), func(s *testbroker.Server) message.Publisher {
		return get(watermillnats.NewPublisher(watermillnats.PublisherConfig{URL: s.URL(), JetStream: watermillnats.JetStreamConfig{TrackMsgId: true}}, nil))
	})
}

func benchKafka(l *lab) {
	l.compareOnBroker("the Kafka protocol", testbroker.Kafka, 60_000, atLeast(4), func(s *testbroker.Server) message.Publisher {
		config := watermillkafka.DefaultSaramaSyncPublisherConfig()
		config.Version, config.Producer.RequiredAcks = sarama.V2_8_0_0, sarama.WaitForAll
		return get(watermillkafka.NewPublisher(watermillkafka.PublisherConfig{Brokers: []string{s.Addr()}, OverwriteSaramaConfig: config,
			Marshaler: watermillkafka.NewWithPartitioningMarshaler(func(_ string, m *message.Message) (string, error) { return m.Metadata.Get("key"), nil }),
		}, nil))
	})
}

func benchRabbitMQ(l *lab) {
	l.compareOnBroker("RabbitMQ", testbroker.RabbitMQ, 10_000, atLeast(4), func(s *testbroker.Server) message.Publisher {
		config := watermillamqp.NewDurablePubSubConfig(s.URL(), nil)
		config.Publish.ConfirmDelivery, config.Publish.ChannelPoolSize = true, 1
		return get(watermillamqp.NewPublisher(config, watermill.NopLogger{}))
	})
}

func (l *lab) compareOnBroker(name string, kind testbroker.Kind, events int, goal target, open func(*testbroker.Server) message.Publisher) {
	server := get(testbroker.Start(kind))
	l.cleanup(server.Close)
	w := l.usual(events)
	w.streams = min(w.streams, w.events/4+1)
	store := l.outboxes(w)
	sink, publisher := get(transport.OpenSink(server.URL(), slog.Default())), open(server)
	l.cleanup(func() { _, _ = sink.Close(), publisher.Close() })

	var reading []float64
	ours := l.relayThrough(server.URL(), sink, store, w.events, &reading)
	theirs := func(t tuning) func() float64 {
		return func() float64 {
			topic := l.newTopic(server.URL(), sink)
			to := &destination{publish: func(m *message.Message) error { return publisher.Publish(topic, m) }}
			perSecond := l.forward(store, t, to, w.events)
			l.readBack(server.URL(), topic, int(to.count.Load()))
			return perSecond
		}
	}
	l.report("Relay to "+name, "/s", goal, l.medians(ours, theirs(tunedRelay), theirs(untuned))...)
	l.report("Reading from "+name, "/s", target{}, quantile(reading, 0.5))
}

// relayThrough returns a run that drains store to a new topic, and adds the rate of reading it back to reading.
func (l *lab) relayThrough(url string, sink outbox.Sink, store *outbox.Store, events int, reading *[]float64) func() float64 {
	return func() float64 {
		topic := l.newTopic(url, sink)
		perSecond := l.drain(store, relay.Route{Sink: sink, Topic: func(outbox.Message) string { return topic }}, events)
		*reading = append(*reading, l.readBack(url, topic, events))
		return perSecond
	}
}

const greeting = "greeting"

func (l *lab) startSource(url, topic string, sink outbox.SinkFunc) (stop func()) {
	source := get(transport.OpenSource(url, topic, []string{topic}, slog.Default()))
	return l.background(func(ctx context.Context) error { return source.Deliver(ctx, sink) })
}

// newTopic passes one message through a new topic, so that all that stores it exists before a run.
func (l *lab) newTopic(url string, sink outbox.Sink) string {
	topic := l.name("topic")
	var received atomic.Int64
	defer l.startSource(url, topic, func(_ context.Context, batch []outbox.Message) []error {
		received.Add(int64(len(batch)))
		return nil
	})()
	must(retry.Deliver(l.ctx, sink, []outbox.Message{{ID: topic, Type: greeting, Topic: topic, Payload: []byte(greeting)}}))
	l.await(func() int { return int(received.Load()) }, 1, 0)
	return topic
}

// readBack checks what the broker has stored, and returns the rate of reading it.
func (l *lab) readBack(url, topic string, events int) float64 {
	c := &checker{}
	var stop func()
	defer func() { stop() }()
	return rate(func() int {
		stop = l.startSource(url, topic, func(_ context.Context, batch []outbox.Message) []error {
			for i := range batch {
				if batch[i].Type != greeting {
					c.see(batch[i].Payload)
				}
			}
			return nil
		})
		return l.await(c.seen, events, 0)
	})
}
