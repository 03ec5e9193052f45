package archive

import (
	"context"
	"errors"
	"slices"

	"github.com/postrider/postrider/outbox"
)

// Extend returns live with its pruned history filled in from older, usually an
// export. live alone says which streams there are, and what it has erased stays
// erased, whatever older still has.
func Extend(live, older outbox.Archive) outbox.Archive { return extended{live, older} }

type extended struct{ live, older outbox.Archive }

func (x extended) Fetch(ctx context.Context, spans []outbox.Span, each func([]outbox.Message) error) error {
	served := map[outbox.Stream]int64{}
	track := func(batch []outbox.Message) error {
		for _, m := range batch {
			served[m.Stream] = m.Version
		}
		return each(batch)
	}
	failed := x.live.Fetch(ctx, spans, track)
	pruned, ok := errors.AsType[*outbox.PrunedError](failed)
	if !ok || errors.Is(failed, ErrForbidden) {
		return failed
	}
	heads := map[outbox.Stream]outbox.Head{}
	for _, head := range pruned.Heads {
		heads[head.Stream] = head
	}
	var fronts, rests []outbox.Span
	for _, span := range spans {
		if head, ok := heads[span.Stream]; ok {
			if span.To <= 0 {
				span.To = head.Version
			}
			fronts = append(fronts, outbox.Span{Stream: span.Stream, From: max(span.From, served[span.Stream]+1), To: min(span.To, head.Oldest-1)})
			rests = append(rests, outbox.Span{Stream: span.Stream, From: head.Oldest, To: span.To})
		}
	}
	err := x.older.Fetch(ctx, fronts, func(batch []outbox.Message) error {
		for i := range batch {
			if m := &batch[i]; m.Version <= heads[m.Stream].Erased {
				m.Erased, m.Payload, m.Headers = true, []byte{}, nil
			}
		}
		return track(batch)
	})
	if err != nil && !errors.Is(err, outbox.ErrPruned) {
		return err
	}
	var lacking outbox.PrunedError
	rests = slices.DeleteFunc(rests, func(rest outbox.Span) bool {
		short := served[rest.Stream] < min(rest.To, rest.From-1)
		if short {
			lacking.Heads = append(lacking.Heads, heads[rest.Stream])
		}
		return short
	})
	if err := x.live.Fetch(ctx, rests, each); err != nil || len(lacking.Heads) == 0 {
		return err
	}
	return &lacking
}

func (x extended) Heads(ctx context.Context, selection outbox.Selection, after outbox.Stream) ([]outbox.Head, error) {
	heads, err := x.live.Heads(ctx, selection, after)
	for err == nil && len(heads) > 0 && after.Compare(heads[len(heads)-1].Stream) < 0 {
		var page []outbox.Head
		if page, err = x.older.Heads(ctx, selection, after); len(page) == 0 {
			break
		}
		for _, old := range page {
			after = old.Stream
			i, found := slices.BinarySearchFunc(heads, old.Stream, func(h outbox.Head, s outbox.Stream) int { return h.Compare(s) })
			if found && old.Oldest < heads[i].Oldest && old.Version+1 >= heads[i].Oldest {
				heads[i].Oldest, heads[i].Baseline = old.Oldest, max(heads[i].Baseline, old.Baseline)
			}
		}
	}
	if err != nil {
		return nil, err
	}
	return heads, nil
}
