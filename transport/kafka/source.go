package kafka

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// SourceConfig holds the Group and the Topics, which are required, and a Logger.
type SourceConfig = broker.SourceConfig

// NewSource returns a member of a consumer group. It has connections only while it delivers.
func NewSource(url string, config SourceConfig) (outbox.Source, error) {
	cluster, err := parseURL(url)
	if err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	return broker.NewSource("kafka", config, checkTopic, cluster.consume)
}

func (c *cluster) consume(ctx, life context.Context, config SourceConfig, sink outbox.Sink) error {
	client, err := c.connect(life,
		kgo.ConsumerGroup(config.Group), kgo.ConsumeResetOffset(kgo.NewOffset().AtStart()),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.FetchMaxBytes(broker.BatchBytes),
		// Only accepted records are marked. Marks are committed in the background,
		// and before a partition goes to another member.
		kgo.AutoCommitMarks(), kgo.AutoCommitInterval(time.Second), kgo.BlockRebalanceOnPoll(),
		kgo.SessionTimeout(10*time.Second), kgo.HeartbeatInterval(time.Second), kgo.FetchMaxWait(time.Second),
	)
	if err != nil {
		return err
	}
	defer client.CloseAllowingRebalance()
	for _, topic := range config.Topics {
		if err := c.ensureTopic(ctx, client, topic); err != nil {
			return err
		}
	}
	client.AddConsumeTopics(config.Topics...)
	for {
		fetches := client.PollRecords(ctx, broker.BatchSize)
		records := fetches.Records()
		for messages := decode(records); len(messages) > 0; {
			batch := broker.FirstBatch(messages)
			if err := retry.Deliver(ctx, sink, batch); err != nil {
				return err
			}
			client.MarkCommitRecords(records[:len(batch)]...)
			records, messages = records[len(batch):], messages[len(batch):]
		}
		client.AllowRebalance()
		for _, failure := range fetches.Errors() {
			if _, ok := errors.AsType[*kgo.ErrDataLoss](failure.Err); !ok {
				return failure.Err
			}
			config.Logger.Error("the broker has lost records", "error", failure.Err)
		}
	}
}

func decode(records []*kgo.Record) []outbox.Message {
	messages := make([]outbox.Message, len(records))
	for i, record := range records {
		messages[i] = wire.Decode(record.Topic, func(yield func(name, value string) bool) {
			for _, header := range record.Headers {
				if !yield(header.Key, string(header.Value)) {
					return
				}
			}
		}, record.Value)
	}
	return messages
}
