package kafka

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// Upper bounds on the framing of a record alone in its batch, and of one header.
const recordOverhead, headerOverhead = 100, 6

// A publication is one batch on its way.
type publication struct {
	*producer
	batch   []outbox.Message
	results []error
	records []kgo.Record
	sizes   []int
	// stoppedAt is the index of each stream's first failure.
	stoppedAt map[outbox.Stream]int
	// broken is a failure after which the client is replaced.
	broken error
}

// encode makes the records, and returns the size of the largest.
func (p *publication) encode() (largest int) {
	p.records, p.sizes = make([]kgo.Record, len(p.batch)), make([]int, len(p.batch))
	for i := range p.batch {
		p.sizes[i] = encode(&p.batch[i], &p.records[i])
		largest = max(largest, p.sizes[i])
	}
	return largest
}

func (p *publication) run(ctx context.Context, producer *producer, results []error) error {
	p.producer, p.results = producer, results
	if err := p.prepare(ctx); err != nil {
		return err
	}
	for _, wave := range waves(p.batch) {
		if err := p.send(ctx, wave); err != nil {
			return err
		}
	}
	return p.broken
}

func (p *publication) fail(i int, err error) {
	p.results[i] = err
	if m := &p.batch[i]; m.HasStream() && !p.stopped(i) {
		p.stoppedAt[m.Stream] = i
	}
}

// stopped reports whether an earlier message of i's stream has failed.
func (p *publication) stopped(i int) bool {
	at, ok := p.stoppedAt[p.batch[i].Stream]
	return ok && at < i
}

// prepare fails the records that the client would fail alone while it sent the later ones.
func (p *publication) prepare(ctx context.Context) error {
	refused := map[string]error{}
	for i := range p.batch {
		topic := p.batch[i].Topic
		if !p.topics[topic] && refused[topic] == nil {
			err := outbox.Permanent(checkTopic(topic))
			if err == nil {
				err = p.cluster.ensureTopic(ctx, p.Client, topic)
				if _, ok := errors.AsType[*topicError](err); err != nil && !ok {
					return err
				}
			}
			p.topics[topic], refused[topic] = err == nil, err
		}
		err := refused[topic]
		if p.sizes[i] > maxRecordBytes {
			err = outbox.Permanent(&outbox.LimitError{Field: "the record", Size: p.sizes[i], Limit: maxRecordBytes})
		}
		if err != nil {
			p.fail(i, err)
			p.records[i].Topic = ""
		}
	}
	return nil
}

// encode fills in record, and returns a bound on its size.
func encode(m *outbox.Message, record *kgo.Record) int {
	record.Topic, record.Value = m.Topic, m.Payload
	if m.Payload == nil {
		record.Value = []byte{} // a null value would delete the key from a compacted topic
	}
	if key := m.PartitionKey(); key != "" {
		record.Key = []byte(key)
	}
	size := recordOverhead + len(record.Key) + len(record.Value)
	record.Headers = make([]kgo.RecordHeader, 0, 12+len(m.Headers))
	values := make([]byte, 0, 256) // one allocation for most messages
	wire.Kafka.Encode(m, func(name, value string) {
		values = append(values[len(values):], value...)
		record.Headers = append(record.Headers, kgo.RecordHeader{Key: name, Value: values})
		size += headerOverhead + len(name) + len(value)
	})
	return size
}

// waves splits the indexes of batch so that, within each, a stream's messages
// share a partition. Nearly always there is one wave.
func waves(batch []outbox.Message) [][]int {
	type place struct{ index, wave int }
	last := make(map[outbox.Stream]place, len(batch))
	waves := [][]int{make([]int, 0, len(batch))}
	for i := range batch {
		m := &batch[i]
		at, seen := last[m.Stream]
		if seen && (batch[at.index].Topic != m.Topic || batch[at.index].Key != m.Key) {
			at.wave++
		}
		if m.HasStream() {
			last[m.Stream] = place{i, at.wave}
		}
		if at.wave == len(waves) {
			waves = append(waves, nil)
		}
		waves[at.wave] = append(waves[at.wave], i)
	}
	return waves
}

// send produces some of the records. A broker rejects a whole record batch for
// the sake of one record, or of their sum, so rejected records go again in halves.
func (p *publication) send(ctx context.Context, indexes []int) error {
	indexes = slices.DeleteFunc(indexes, func(i int) bool { return p.records[i].Topic == "" || p.stopped(i) })
	if len(indexes) == 0 || ctx.Err() != nil {
		return ctx.Err()
	}
	records := make([]*kgo.Record, len(indexes))
	for n, i := range indexes {
		records[n] = &p.records[i]
	}
	outcomes, err := p.produce(ctx, records)
	if err != nil {
		return err
	}
	var rejected []int
	for n, i := range indexes {
		switch err := outcomes[n]; {
		case err == nil:
			p.results[i] = nil
		case !isRejection(err):
			p.broken = err
			p.fail(i, &topicError{p.batch[i].Topic, err})
		case len(indexes) == 1:
			if !errors.Is(err, kerr.InvalidRecord) {
				err = fmt.Errorf("raise its max.message.bytes to %d or more, and retry the message: %w", p.sizes[i], err)
			}
			p.fail(i, outbox.Permanent(&topicError{p.batch[i].Topic, err}))
		default:
			rejected = append(rejected, i)
		}
	}
	half := len(rejected) / 2
	if err := p.send(ctx, rejected[:half]); err != nil {
		return err
	}
	return p.send(ctx, rejected[half:])
}

func isRejection(err error) bool {
	return errors.Is(err, kerr.MessageTooLarge) || errors.Is(err, kerr.RecordListTooLarge) || errors.Is(err, kerr.InvalidRecord)
}
