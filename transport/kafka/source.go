package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// SourceConfig says what a source reads.
type SourceConfig struct {
	// Group is the consumer group, whose members share the partitions. Required.
	Group string
	// Topics needs at least one topic.
	Topics []string
	// Logger defaults to slog.Default.
	Logger *slog.Logger
}

// A Source reads from Kafka as a member of a consumer group.
type Source struct {
	cluster *cluster
	config  SourceConfig
}

// NewSource checks the URL and config. It does not connect.
func NewSource(url string, config SourceConfig) (*Source, error) {
	cluster, err := parseURL(url)
	if err == nil {
		config.Topics, err = broker.Subscription(config.Group, config.Topics, checkTopic)
	}
	if err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	config.Logger = cmp.Or(config.Logger, slog.Default()).With("transport", "kafka", "group", config.Group)
	return &Source{cluster: cluster, config: config}, nil
}

// Deliver implements [outbox.Source].
func (s *Source) Deliver(ctx context.Context, sink outbox.Sink) error {
	broker.Serve(ctx, s.config.Logger, func(life context.Context) error { return s.session(ctx, life, sink) })
	return nil
}

func (s *Source) session(ctx, life context.Context, sink outbox.Sink) error {
	client, err := s.cluster.connect(life,
		kgo.ConsumerGroup(s.config.Group), kgo.ConsumeResetOffset(kgo.NewOffset().AtStart()),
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
	for _, topic := range s.config.Topics {
		if err := s.cluster.ensureTopic(ctx, client, topic); err != nil {
			return err
		}
	}
	client.AddConsumeTopics(s.config.Topics...)
	for {
		fetches := client.PollRecords(ctx, broker.BatchSize)
		for records := fetches.Records(); len(records) > 0; {
			batch := decodeBatch(records)
			if err := retry.Deliver(ctx, sink, batch); err != nil {
				return err
			}
			client.MarkCommitRecords(records[:len(batch)]...)
			records = records[len(batch):]
		}
		client.AllowRebalance()
		for _, failure := range fetches.Errors() {
			if _, ok := errors.AsType[*kgo.ErrDataLoss](failure.Err); !ok {
				return failure.Err
			}
			s.config.Logger.Error("the broker has lost records", "error", failure.Err)
		}
	}
}

// decodeBatch decodes as many of records as make a batch.
func decodeBatch(records []*kgo.Record) []outbox.Message {
	batch, bytes := make([]outbox.Message, 0, len(records)), 0
	for _, record := range records {
		batch = append(batch, wire.Decode(record.Topic, func(yield func(name, value string) bool) {
			for _, header := range record.Headers {
				if !yield(header.Key, string(header.Value)) {
					return
				}
			}
		}, record.Value))
		if bytes += len(record.Value); bytes >= broker.BatchBytes {
			break
		}
	}
	return batch
}
