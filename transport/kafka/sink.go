package kafka

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"math"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/outbox"
)

// maxRecordBytes keeps a request within the 100 MiB that brokers and clients read by default.
const maxRecordBytes = 96 << 20

// A Sink publishes to Kafka. It is safe for concurrent use.
type Sink struct {
	// A client has one limit for a record and for a batch of them. What is too large
	// for the usual one goes through roomy, so that only the broker can refuse it.
	usual, roomy *broker.Link[*producer]
	batchBytes   int
}

// NewSink checks the URL. It connects on first use.
func NewSink(url string) (*Sink, error) {
	cluster, err := parseURL(url)
	if err != nil {
		return nil, fmt.Errorf("kafka: %w", err)
	}
	return &Sink{usual: cluster.link(cluster.batchBytes), roomy: cluster.link(maxRecordBytes), batchBytes: cluster.batchBytes}, nil
}

func (c *cluster) link(batchBytes int) *broker.Link[*producer] {
	var hasher kgo.PartitionerHasher // nil is the Java client's murmur2
	if c.saramaHash {
		hasher = kgo.SaramaCompatHasher(func(key []byte) uint32 {
			hash := fnv.New32a()
			hash.Write(key)
			return hash.Sum32()
		})
	}
	return broker.NewLink(func(life context.Context) (p *producer, err error) {
		p = &producer{cluster: c, topics: map[string]bool{}, buffered: make(chan struct{}, 1)}
		p.Client, err = c.connect(life, kgo.WithHooks(p),
			kgo.RecordPartitioner(kgo.StickyKeyPartitioner(hasher)), kgo.ProducerBatchMaxBytes(int32(batchBytes)),
			kgo.ManualFlushing(), kgo.MaxBufferedRecords(math.MaxInt32),
			kgo.RecordRetries(5), kgo.AllowIdempotentProduceCancellation(),
		)
		return p, err
	})
}

// KeepsOrder is true: a partition takes an idempotent producer's records only in
// sequence, and a stream that moves to another topic or key waits for its earlier ones.
func (*Sink) KeepsOrder() bool { return true }

// Publish implements [outbox.Sink].
func (s *Sink) Publish(ctx context.Context, batch []outbox.Message) []error {
	p := &publication{batch: batch, stoppedAt: map[outbox.Stream]int{}}
	link := s.usual
	if p.encode() > s.batchBytes {
		link = s.roomy
	}
	return link.Publish(ctx, "kafka", len(batch), p.run)
}

// Ping checks that a broker answers and accepts the credentials.
func (s *Sink) Ping(ctx context.Context) error {
	return s.usual.Use(ctx, func(ctx context.Context, p *producer) error { return explain(p.Ping(ctx)) })
}

// Close closes the connections.
func (s *Sink) Close() error { return errors.Join(s.usual.Close(), s.roomy.Close()) }
