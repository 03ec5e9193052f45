package kafka

import (
	"context"
	"fmt"
	"hash/fnv"
	"math"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/outbox"
)

// SinkConfig is for settings that a URL cannot hold. There are none so far.
type SinkConfig struct{}

// A Sink publishes to Kafka. It is safe for concurrent use.
type Sink struct{ link *broker.Link[*producer] }

// NewSink checks the URL. It connects on first use.
func NewSink(url string, _ SinkConfig) (*Sink, error) {
	cluster, err := parseURL(url)
	if err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	var hasher kgo.PartitionerHasher // nil is the Java client's murmur2
	if cluster.saramaHash {
		hasher = kgo.SaramaCompatHasher(func(key []byte) uint32 {
			hash := fnv.New32a()
			hash.Write(key)
			return hash.Sum32()
		})
	}
	return &Sink{link: broker.NewLink(func(life context.Context) (*producer, error) {
		p := &producer{cluster: cluster, topics: map[string]bool{}, buffered: make(chan struct{}, 1)}
		client, err := cluster.connect(life, kgo.WithHooks(p),
			kgo.RecordPartitioner(kgo.StickyKeyPartitioner(hasher)), kgo.ProducerBatchMaxBytes(int32(cluster.maxMessageBytes)),
			kgo.ManualFlushing(), kgo.MaxBufferedRecords(math.MaxInt32),
			kgo.RecordRetries(5), kgo.AllowIdempotentProduceCancellation(),
		)
		p.Client = client
		return p, err
	})}, nil
}

// KeepsOrder is true: a partition takes an idempotent producer's records only in
// sequence, and a stream that moves to another topic or key waits for its earlier ones.
func (*Sink) KeepsOrder() bool { return true }

// Publish implements [outbox.Sink].
func (s *Sink) Publish(ctx context.Context, batch []outbox.Message) []error {
	return s.link.Publish(ctx, "kafka", len(batch), func(ctx context.Context, p *producer, results []error) error {
		return (&publication{producer: p, batch: batch, results: results, stoppedAt: map[outbox.Stream]int{}}).run(ctx)
	})
}

// Ping checks that a broker answers and accepts the credentials.
func (s *Sink) Ping(ctx context.Context) error {
	return s.link.Use(ctx, func(ctx context.Context, p *producer) error { return explain(p.Ping(ctx)) })
}

// Close closes the connections.
func (s *Sink) Close() error { return s.link.Close() }
