package kafka

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kgo"
)

// A producer is a client that sends only when flushed.
type producer struct {
	*kgo.Client
	cluster *cluster
	topics  map[string]bool // known to exist

	// unbuffered counts the records that are not yet in their partition's buffer,
	// and buffered gets a token when none is left.
	unbuffered atomic.Int64
	buffered   chan struct{}
}

// OnProduceRecordPartitioned is a franz-go hook.
func (p *producer) OnProduceRecordPartitioned(*kgo.Record, int32) {
	if p.unbuffered.Add(-1) == 0 {
		p.buffered <- struct{}{}
	}
}

// produce buffers all the records and only then sends them. When one fails, the
// client fails all that are buffered for its partition, so none can overtake it.
// After an error nothing has been sent, and the producer must be closed.
func (p *producer) produce(ctx context.Context, records []*kgo.Record) (outcomes []error, err error) {
	results := make([]error, len(records))
	failed, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var answered sync.WaitGroup
	answered.Add(len(records))
	p.unbuffered.Store(int64(len(records)))
	for i, record := range records {
		p.Produce(ctx, record, func(_ *kgo.Record, err error) {
			if results[i] = err; err != nil {
				fail(err)
			}
			answered.Done()
		})
	}
	select {
	case <-p.buffered:
	case <-failed.Done():
	}
	// A record that has failed already may have had others buffered after it.
	// Callbacks run in order, and a record with no topic gets its own at once.
	p.ProduceSync(ctx, &kgo.Record{})
	if failed.Err() != nil {
		return nil, context.Cause(failed)
	}
	if p.Flush(ctx) != nil {
		p.Close() // fails the rest, and keeps what was confirmed
	}
	answered.Wait()
	return results, nil
}
