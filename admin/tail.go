package admin

import (
	"context"
	"math"
	"slices"

	"github.com/postrider/postrider/outbox"
)

// A TailFilter chooses messages to watch. An empty field allows every value.
type TailFilter struct {
	Streams outbox.Selection
	// Stream is one "tenant/type/id".
	Stream string
	Types  []string
	Topics []string
	// From is the first position to show. At 0, only what commits from now on is shown.
	From int64
}

func (f TailFilter) allows(m outbox.Message) bool {
	return f.Streams.Contains(m.Stream) && (f.Stream == "" || f.Stream == m.Stream.String()) &&
		(len(f.Types) == 0 || slices.Contains(f.Types, m.Type)) && (len(f.Topics) == 0 || slices.Contains(f.Topics, m.Topic))
}

// Tail passes the first database's messages to each as they commit, until ctx
// ends or each fails. It stores no cursor, and so holds back no retention.
func (a *Admin) Tail(ctx context.Context, filter TailFilter, each func([]outbox.Message) error) error {
	if filter.From < 0 {
		return invalid("the position to start from is negative")
	}
	if err := checkStream(filter.Stream); err != nil {
		return err
	}
	d, after := a.databases[0], filter.From-1
	if filter.From == 0 {
		after = math.MaxInt64
	}
	cursor, err := d.Store.CursorAt(ctx, after)
	reader := d.Store.NewReader(cursor, outbox.ReaderConfig{CrossPruned: true})
	defer reader.Close()
	for err == nil {
		var batch outbox.Batch
		if batch, err = reader.Next(ctx); err != nil {
			break
		}
		chosen := slices.DeleteFunc(batch.Messages, func(m outbox.Message) bool { return m.Position < filter.From || !filter.allows(m) })
		if len(chosen) > 0 {
			if err := each(chosen); err != nil {
				return err
			}
		}
		err = reader.Wait(ctx)
	}
	if ctx.Err() != nil {
		return nil
	}
	return d.explain(err)
}
