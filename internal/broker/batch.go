package broker

import (
	"context"
	"errors"
	"time"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
)

// A source's batch ends once it has this many messages, or bytes.
const (
	BatchSize  = 2000
	BatchBytes = 8 << 20
)

// FirstBatch returns as many of messages as make a batch.
func FirstBatch(messages []outbox.Message) []outbox.Message {
	n := 0
	for bytes := 0; n < min(len(messages), BatchSize) && bytes < BatchBytes; n++ {
		bytes += len(messages[n].Payload)
	}
	return messages[:n]
}

// Offer is [retry.Deliver] for a batch that goes to another member unless keep is
// called at the given interval. It gives up if keep fails.
func Offer(ctx context.Context, sink outbox.Sink, batch []outbox.Message, every time.Duration, keep func() error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	done := make(chan error)
	go func() { done <- retry.Deliver(ctx, sink, batch) }()
	for {
		select {
		case err := <-done:
			return err
		case <-time.After(every):
			if err := keep(); err != nil {
				cancel()
				return errors.Join(err, <-done)
			}
		}
	}
}
