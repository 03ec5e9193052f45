package consumer

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// A replay is one stream on its way into the shadow.
type replay struct {
	target
	stream outbox.Stream
	// folded is the shadow's version, which stays 0 until the stream has opened.
	folded int64
	// pruned is set if the stream can open only with a baseline.
	pruned bool
	// waited is set if its first event could not open it.
	waited bool
	// discards are in version order.
	discards []held.Discard
}

func (r *replay) discarded(m *outbox.Message) bool {
	return slices.ContainsFunc(r.discards, func(d held.Discard) bool { return d.ID == m.ID })
}

// passSkippedGaps moves over the versions that an operator told the consumer to go without.
func (r *replay) passSkippedGaps() {
	for _, d := range r.discards {
		if d.ID == "" && d.Version <= r.folded+1 {
			r.folded = max(r.folded, min(d.LastVersion, r.version))
		}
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
		err := b.fetchAhead(ctx, spans, func(messages []outbox.Message) error { return b.foldBatch(ctx, byStream, messages) })
		pruned, ok := errors.AsType[*outbox.PrunedError](err)
		if spans = nil; !ok && err != nil {
			return err
		} else if !ok {
			break
		}
		for _, head := range pruned.Heads {
			if r := byStream[head.Stream]; r != nil && !r.pruned {
				if r.pruned = true; r.folded == 0 && head.Baseline > 0 && head.Baseline <= r.version {
					spans = append(spans, outbox.Span{Stream: r.stream, From: head.Baseline, To: r.version})
				}
			}
		}
	}
	for _, r := range replays {
		switch {
		case r.folded >= r.version || b.job.Fill: // after a fill, the live gate deals with the rest
		case r.pruned:
			return outbox.Permanent(fmt.Errorf("stream %q: %w, and no baseline that the projection handles covers it", r.lane, outbox.ErrPruned))
		default:
			return outbox.Permanent(fmt.Errorf("stream %q: the archive has no version %d, or no event that opens the stream", r.lane, r.folded+1))
		}
	}
	return nil
}

// fetchAhead fetches the next batch while each works on the last.
func (b *rebuilder) fetchAhead(ctx context.Context, spans []outbox.Span, each func([]outbox.Message) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	batches := make(chan []outbox.Message)
	var fetchErr, err error
	go func() {
		defer close(batches)
		fetchErr = b.archive.Fetch(ctx, spans, func(messages []outbox.Message) error {
			batches <- slices.Clone(messages)
			return ctx.Err()
		})
	}()
	for messages := range batches {
		if err == nil {
			if err = each(messages); err != nil {
				cancel()
			}
		}
	}
	if err != nil {
		return err
	}
	return fetchErr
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
			if d.Version == 0 { // not a discard, but the shadow's version
				replays[n].folded = d.LastVersion
			} else {
				replays[n].discards = append(replays[n].discards, d)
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

// admits is the gate's rule for history: it reports whether m is the stream's next event to fold.
func (b *rebuilder) admits(r *replay, m *outbox.Message) bool {
	switch {
	case m.Version > r.version || m.Version <= r.folded:
		return false
	case r.folded > 0:
		return m.Version == r.folded+1
	case m.Version == 1 && r.discarded(m):
		return true
	case r.pruned:
		return m.Erased || m.Baseline && b.byType[m.Type] != nil
	case b.opening[m.Stream.Type] != nil:
		return b.canOpen(m) && (m.Version == 1 || r.waited)
	}
	return m.Version == 1
}

// foldBatch folds one batch of history into the shadow, in one transaction.
func (b *rebuilder) foldBatch(ctx context.Context, byStream map[outbox.Stream]*replay, messages []outbox.Message) error {
	bound := make([]item, len(messages))
	before := map[*replay]replay{}
	for i := range messages {
		it := &bound[i]
		it.Message = &messages[i]
		if _, known := b.byType[it.Type]; known || it.Erased {
			it.bind(b.routing)
		} else {
			it.failure = errors.New("this build neither handles nor ignores the type")
		}
		if r := byStream[it.Stream]; r != nil {
			before[r] = *r
		}
	}
	for {
		items, err := b.admit(byStream, bound)
		if err != nil {
			return err
		}
		err = b.fenced(ctx, func(tx *sqldb.Tx) error { return b.saveShadow(tx, items, before) })
		if !errors.Is(err, errBlamed) {
			return err
		}
		for r, was := range before {
			*r = was
		}
	}
}

func (b *rebuilder) admit(byStream map[outbox.Stream]*replay, bound []item) (items []*item, err error) {
	for i := range bound {
		it := &bound[i]
		r := byStream[it.Stream]
		if r == nil {
			continue
		}
		if !b.admits(r, it.Message) {
			r.waited = r.waited || it.Version == 1
			continue
		}
		if r.discarded(it.Message) && !it.Erased {
			r.folded = it.Version
			r.passSkippedGaps()
			continue
		}
		if b.oneStream() && slices.ContainsFunc(it.calls, func(c call) bool { return c.keyOf != nil }) {
			return nil, outbox.Permanent(fmt.Errorf("stream %q feeds shared rows, so it cannot be rebuilt alone", r.lane))
		}
		if it.failure != nil && !b.job.Fill {
			return nil, outbox.Permanent(fmt.Errorf("stream %q, version %d (%s): %w", r.lane, it.Version, it.Type, it.failure))
		} else if it.failure != nil {
			r.version = r.folded // the fill leaves the stream here, for the live gate to hold
			continue
		}
		items, r.folded = append(items, it), it.Version
		r.passSkippedGaps()
	}
	return items, nil
}

func (b *rebuilder) saveShadow(tx *sqldb.Tx, items []*item, before map[*replay]replay) error {
	for _, w := range plan(b.tables, items) {
		layout, err := b.shadowLayout(tx, w.table)
		if err != nil {
			return err
		}
		if err := w.apply(tx, layout); err != nil {
			return err
		}
	}
	versions := sqldb.NewSet("lane text", "version bigint")
	var events int64
	for r, was := range before {
		if r.folded > was.folded {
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

func (b *rebuilder) shadowLayout(tx *sqldb.Tx, live *table) (_ *layout, err error) {
	if b.shadowLayouts[live] == nil {
		b.shadowLayouts[live], err = newLayout(tx, b.shadowOf(slices.Index(b.tables, live)))
	}
	return b.shadowLayouts[live], err
}
