package consumer

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/rows"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// A replay is one stream on its way into the shadow.
type replay struct {
	target
	stream outbox.Stream
	// folded is the last version dealt with. It is saved once the stream has opened.
	folded int64
	opened bool
	// waited is set if an event came that could not open it.
	waited bool
	pruned bool
	// discarded has ids, and skips the gaps that are still ahead, in version order.
	discarded map[string]bool
	skips     []held.Discard
}

// passSkippedGaps moves over the versions that an operator told the consumer to go without.
func (r *replay) passSkippedGaps() {
	for ; len(r.skips) > 0 && r.skips[0].Version <= r.folded+1; r.skips = r.skips[1:] {
		r.folded = max(r.folded, min(r.skips[0].LastVersion, r.version))
	}
}

// foldUpTo brings the shadow of some streams up to their targets.
func (b *rebuilder) foldUpTo(ctx context.Context, targets []target) error {
	replays, err := b.loadReplays(ctx, targets)
	if err != nil {
		return err
	}
	byStream := make(map[outbox.Stream]*replay, len(replays))
	var spans []outbox.Span
	for _, r := range replays {
		byStream[r.stream] = r
		b.noteChanged(r.stream)
		if r.folded < r.version {
			spans = append(spans, outbox.Span{Stream: r.stream, From: r.folded + 1, To: r.version})
		}
	}
	for len(spans) > 0 {
		err := b.fetchAhead(ctx, spans, func(batch []*item) error {
			return isolate(ctx, batch, func(batch []*item) error { return b.foldBatch(ctx, byStream, batch) })
		})
		pruned, ok := errors.AsType[*outbox.PrunedError](err)
		if spans = nil; !ok && err != nil {
			return err
		} else if !ok {
			break
		}
		for _, head := range pruned.Heads {
			if r := byStream[head.Stream]; r != nil && !r.pruned {
				if r.pruned = true; head.Baseline > r.folded && head.Baseline <= r.version {
					spans = append(spans, outbox.Span{Stream: r.stream, From: head.Baseline, To: r.version})
				}
			}
		}
	}
	if b.job.Fill {
		return b.noteUnopened(ctx, replays)
	}
	for _, r := range replays {
		switch {
		case r.waited && !r.opened:
			return outbox.Permanent(fmt.Errorf("stream %q has no event that opens it; it needs a baseline", r.lane))
		case r.folded >= r.version:
		case r.pruned:
			return outbox.Permanent(fmt.Errorf("stream %q: %w, and no baseline that the projection handles covers it", r.lane, outbox.ErrPruned))
		default:
			return outbox.Permanent(fmt.Errorf("stream %q: the archive has no version %d", r.lane, r.folded+1))
		}
	}
	return nil
}

// noteUnopened gives version 0 to the streams that a fill could not start. The
// live gate deals with whatever a fill leaves, and comparing heads then finds these too.
func (b *rebuilder) noteUnopened(ctx context.Context, replays []*replay) error {
	lanes := sqldb.NewSet("lane text")
	for _, r := range replays {
		if !r.opened && b.hasTableFor(r.stream.Type) {
			lanes.Add(r.lane)
		}
	}
	return b.exec(ctx, `INSERT INTO postrider.shadow_versions SELECT $1, lane, 0 FROM {set} WHERE true ON CONFLICT DO NOTHING`, lanes)
}

// fetchAhead fetches the next batch while each works on the last.
func (b *rebuilder) fetchAhead(ctx context.Context, spans []outbox.Span, each func([]*item) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	batches := make(chan []*item)
	var fetchErr, err error
	go func() {
		defer close(batches)
		fetchErr = b.archive.Fetch(ctx, spans, func(messages []outbox.Message) error {
			batch := make([]*item, len(messages))
			for i, m := range messages {
				batch[i] = &item{Message: &m}
			}
			batches <- batch
			return ctx.Err()
		})
	}()
	for batch := range batches {
		if err == nil {
			if err = each(batch); err != nil {
				cancel()
			}
		}
	}
	return cmp.Or(err, fetchErr)
}

func (b *rebuilder) loadReplays(ctx context.Context, targets []target) ([]*replay, error) {
	replays := make([]*replay, len(targets))
	lanes := sqldb.NewSet("n bigint", "lane text")
	for n, t := range targets {
		stream, err := outbox.ParseStream(t.lane)
		if err != nil {
			return nil, outbox.Permanent(err)
		}
		replays[n] = &replay{target: t, stream: stream}
		lanes.Add(n, t.lane)
	}
	err := b.db.View(ctx, func(tx *sqldb.Tx) error {
		return tx.Query(func(rows *sql.Rows) error {
			var n int
			var d held.Discard
			if err := rows.Scan(&n, &d.Version, &d.LastVersion, &d.ID); err != nil {
				return err
			}
			switch r := replays[n]; {
			case d.Version == 0: // not a discard, but the shadow's version
				r.folded, r.opened = d.LastVersion, d.LastVersion > 0
			case d.ID == "":
				r.skips = append(r.skips, d)
			case r.discarded == nil:
				r.discarded = map[string]bool{d.ID: true}
			default:
				r.discarded[d.ID] = true
			}
			return nil
		}, `SELECT s.n, 0, t.version, '' FROM `+tx.Probe("postrider.shadow_versions", "t.consumer = $1 AND t.lane = s.lane")+`
			UNION ALL SELECT s.n, t.version, t.last_version, t.id FROM `+tx.Probe("postrider.discards", "t.owner = $2 AND t.lane = s.lane")+`
			ORDER BY 2`,
			b.config.Name, string(b.owner), lanes)
	})
	for _, r := range replays {
		r.passSkippedGaps()
	}
	return replays, err
}

// isNext reports whether m follows what has been folded, or may stand in for what is gone.
func (b *rebuilder) isNext(r *replay, m *outbox.Message) bool {
	return r.folded < m.Version && m.Version <= r.version &&
		(m.Version == r.folded+1 || m.Erased || r.pruned && !r.opened && m.Baseline && b.tablesStartFrom(m))
}

// foldBatch folds one batch of history into the shadow, in one transaction.
// If that fails, the replays are as they were.
func (b *rebuilder) foldBatch(ctx context.Context, byStream map[outbox.Stream]*replay, batch []*item) error {
	before := map[*replay]replay{}
	for _, it := range batch {
		if r := byStream[it.Stream]; r != nil {
			before[r] = *r
		}
	}
	items, err := b.admit(byStream, batch)
	if err == nil {
		err = b.fenced(ctx, func(tx *sqldb.Tx) error { return b.saveShadow(tx, items, before) })
	}
	if err != nil {
		for r, was := range before {
			*r = was
		}
	}
	return err
}

var errUnknownType = errors.New("this build neither handles nor ignores the type")

// admit is the gate for history: it moves the replays on, and returns the items to fold.
func (b *rebuilder) admit(byStream map[outbox.Stream]*replay, batch []*item) (items []*item, err error) {
	for _, it := range batch {
		if _, known := b.byType[it.Type]; !known && !it.Erased {
			it.failure = errUnknownType
		}
		it.bind(b.routing) // afresh, since a fold that was rolled back may have changed the event
		r := byStream[it.Stream]
		switch {
		case r == nil || !b.isNext(r, it.Message):
			continue
		case r.discarded[it.ID] && !it.Erased:
		case !r.opened && !b.canOpen(it.Message):
			r.waited = true
		case b.oneStream() && b.feedsShared(it):
			return nil, outbox.Permanent(fmt.Errorf("stream %q feeds shared rows, so it cannot be rebuilt alone", r.lane))
		case it.failure != nil && !b.job.Fill:
			return nil, outbox.Permanent(fmt.Errorf("stream %q, version %d (%s): %w", r.lane, it.Version, it.Type, it.failure))
		case it.failure != nil:
			r.version = r.folded // a fill leaves the stream here, for the live gate to hold
			continue
		default:
			items, r.opened = append(items, it), true
		}
		r.folded = it.Version
		r.passSkippedGaps()
	}
	return items, nil
}

// feedsShared reports whether folding the item may change a shared row.
func (r *routing) feedsShared(it *item) bool {
	return slices.ContainsFunc(it.calls, func(c call) bool { return c.keyOf != nil }) ||
		it.Erased && slices.ContainsFunc(r.retractions, func(h *Handler) bool { return h.retracts.StreamType == it.Stream.Type })
}

func (b *rebuilder) saveShadow(tx *sqldb.Tx, items []*item, before map[*replay]replay) error {
	err := b.project(tx, items, func(tx *sqldb.Tx, t *rows.Table) (*rows.Layout, error) { return b.shadowLayouts.Of(tx, b.shadows[t]) })
	if err != nil {
		return err
	}
	versions := sqldb.NewSet("lane text", "version bigint")
	var events int64
	for r, was := range before {
		if r.opened && r.folded > was.folded {
			versions.Add(r.lane, r.folded)
			events += r.folded - was.folded
		}
	}
	if _, err := tx.Exec(`INSERT INTO postrider.shadow_versions SELECT $1, lane, version FROM {set} WHERE true
		ON CONFLICT (consumer, lane) DO UPDATE SET version = excluded.version`, b.config.Name, versions); err != nil {
		return err
	}
	skipped := map[string]bool{}
	for _, it := range items {
		if len(it.calls) == 0 && !it.Erased {
			skipped[it.Type] = true
		}
	}
	if err := b.noteSkipped(tx, skipped); err != nil {
		return err
	}
	b.folded += events
	return b.set(tx, `done = done + $2, total = greatest(total, done + $2), rate = $3, error = ''`, events, float64(b.folded)/time.Since(b.startedAt).Seconds())
}
