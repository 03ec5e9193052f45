package contracttest

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
)

// thenRebuild delivers the messages, and then rebuilds the projections from them.
func (d *delivery) thenRebuild(order []outbox.Message) error {
	if err := publish(d.ctx, d.consumer, order); err != nil {
		return err
	}
	_, err := d.consumer.Rebuild(d.ctx, consumer.RebuildOptions{Accept: true, Archive: history(order)})
	if errors.Is(err, consumer.ErrCannotRebuild) {
		return nil
	}
	return err
}

// history is an archive of captured messages.
type history []outbox.Message

func (h history) Fetch(_ context.Context, spans []outbox.Span, each func([]outbox.Message) error) error {
	for _, span := range spans {
		messages := slices.DeleteFunc(slices.Clone(h), func(m outbox.Message) bool {
			return m.Stream != span.Stream || m.Version < span.From || span.To > 0 && m.Version > span.To
		})
		slices.SortFunc(messages, func(a, b outbox.Message) int { return cmp.Compare(a.Version, b.Version) })
		if err := each(messages); err != nil {
			return err
		}
	}
	return nil
}

// Heads is asked only by a consumer that has applied nothing, and so has nothing to compare.
func (history) Heads(context.Context, outbox.Selection, outbox.Stream) ([]outbox.Head, error) {
	return nil, nil
}
