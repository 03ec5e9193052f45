package archive

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/setting"
	"github.com/postrider/postrider/internal/snapshot"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// Retention says which messages may be deleted. With only OlderThan set, those
// are the ones that a later baseline, tombstone or complete snapshot covers.
type Retention struct {
	// OlderThan is the least time since a message was stored. It is required.
	OlderThan time.Duration
	// DeliveryOnly lists the stream types that nothing is loaded or rebuilt from.
	// Their messages need no cover, but are kept while the store has no route.
	DeliveryOnly []string
	// Unordered declares the same of messages with no stream.
	Unordered bool
	// BatchSize is the most messages deleted in a transaction, 1,000 by default.
	BatchSize int
	// DryRun counts, and deletes nothing.
	DryRun bool
}

func (r *Retention) check() error {
	if r.OlderThan <= 0 {
		return errors.New("the setting OlderThan must be above zero")
	}
	return setting.Default("BatchSize", &r.BatchSize, 1000)
}

// Pruned counts what was deleted, or in a dry run would be.
type Pruned struct {
	Messages int64 `json:"messages"`
	// Bytes is the size of their payloads and headers.
	Bytes int64 `json:"bytes"`
	// HeldBackBy names the slowest route, if something was kept for routes alone.
	HeldBackBy string `json:"held_back_by,omitempty"`
}

// Prune deletes old messages from the front of their streams, in small batches.
// It never deletes what a route has yet to send, nor the log's last message, and
// a stream's versions go on as before.
func Prune(ctx context.Context, store *outbox.Store, retention Retention) (Pruned, error) {
	err := retention.check()
	p := pruner{Retention: retention, store: store}
	if err == nil {
		err = eachPage(ctx, store, outbox.Selection{}, outbox.Stream{}, func(heads []outbox.Head) error { return p.pruneStreams(ctx, heads) })
	}
	if err == nil && retention.Unordered {
		err = p.pruneUnordered(ctx)
	}
	if err != nil {
		return p.Pruned, fmt.Errorf("archive: prune: %w", err)
	}
	return p.Pruned, nil
}

// KeepPruning prunes now, and again after each tenth of OlderThan (at least a
// second, at most an hour) until ctx ends. It logs failures, and returns an
// error only for a bad setting. Many processes may run it at once.
//
// A route that has never run holds nothing back, so beside a relay, start it once
// that is ready.
func KeepPruning(ctx context.Context, store *outbox.Store, retention Retention, logger *slog.Logger) error {
	if err := retention.check(); err != nil {
		return fmt.Errorf("archive: prune: %w", err)
	}
	logger = cmp.Or(logger, slog.Default())
	for {
		pruned, err := Prune(ctx, store, retention)
		if err != nil && ctx.Err() == nil {
			logger.Warn("pruning failed", "error", err)
		} else if pruned.Messages > 0 || pruned.HeldBackBy != "" {
			logger.Info("pruned", "messages", pruned.Messages, "bytes", pruned.Bytes, "held_back_by", pruned.HeldBackBy, "dry_run", retention.DryRun)
		}
		if !retry.Sleep(ctx, min(max(retention.OlderThan/10, time.Second), time.Hour)) {
			return nil
		}
	}
}

type pruner struct {
	Retention
	Pruned
	store *outbox.Store
}

// A candidate is a message that could go, if it is old enough and has been sent.
type candidate struct {
	span            int
	position, bytes int64
	old             bool
}

// candidateColumns takes the least age, in microseconds, as $1.
const candidateColumns = `t.position, octet_length(t.payload) + octet_length(t.headers), t.stored_at < {now} - $1`

// covered returns the versions of each stream that nothing needs.
func (p *pruner) covered(tx *sqldb.Tx, heads []outbox.Head) ([]outbox.Span, error) {
	bar, err := readBarrier(tx)
	if err != nil {
		return nil, err
	}
	cover, oldest := map[outbox.Stream]int64{}, newStreamSet("low bigint")
	for _, h := range heads {
		if cover[h.Stream] = h.Baseline - 1; bar.route != "" && slices.Contains(p.DeliveryOnly, h.Type) {
			cover[h.Stream] = h.Version
		}
		oldest.Add(h.Tenant, h.Type, h.ID, h.Oldest)
	}
	// A damaged snapshot covers nothing, so each is read and checked.
	if err := tx.Query(func(rows *sql.Rows) error {
		var s snapshot.Snapshot
		err := rows.Scan(&s.Stream.Tenant, &s.Stream.Type, &s.Stream.ID, &s.Metadata, &s.Payload)
		if metadata, _ := snapshot.Parse(s.Metadata); metadata.Complete() && metadata.Intact(s.Payload) {
			cover[s.Stream] = max(cover[s.Stream], metadata.Version)
		}
		return err
	}, `SELECT t.tenant, t.stream_type, t.stream_id, t.metadata, t.payload FROM `+
		tx.Probe("postrider.snapshots", sameStream+` AND t.version >= s.low`), oldest); err != nil {
		return nil, err
	}
	var spans []outbox.Span
	for _, h := range heads {
		if cover[h.Stream] >= h.Oldest {
			spans = append(spans, outbox.Span{Stream: h.Stream, From: h.Oldest, To: cover[h.Stream]})
		}
	}
	return spans, nil
}

func (p *pruner) pruneStreams(ctx context.Context, heads []outbox.Head) error {
	var spans []outbox.Span
	err := sqldb.Of(p.store).View(ctx, func(tx *sqldb.Tx) (err error) {
		spans, err = p.covered(tx, heads)
		return err
	})
	for err == nil && len(spans) > 0 {
		set, rest := newStreamSet("n bigint", "low bigint", "high bigint"), outbox.Span{}
		for room := int64(p.BatchSize); room > 0 && len(spans) > 0; spans = spans[1:] {
			rest = spans[0]
			high := min(rest.To, rest.From+room-1)
			set.Add(rest.Tenant, rest.Type, rest.ID, set.Len(), rest.From, high)
			room, rest.From = room-(high-rest.From+1), high+1
		}
		var stopped map[int]bool
		_, stopped, err = p.batch(ctx, `SELECT s.n, `+candidateColumns+` FROM `+
			sqldb.Of(p.store).Probe("postrider.messages", sameStream+` AND t.version >= s.low AND t.version <= s.high AND t.version > 0`)+`
			ORDER BY s.n, t.version`, set)
		if rest.From <= rest.To && !stopped[set.Len()-1] {
			spans = slices.Insert(spans, 0, rest)
		}
	}
	return err
}

// pruneUnordered reads the log from its start, and stops at the first message that must stay.
func (p *pruner) pruneUnordered(ctx context.Context) error {
	for after := int64(0); ; {
		last, stopped, err := p.batch(ctx, `SELECT CASE WHEN t.version = 0 THEN 0 ELSE -1 END, `+candidateColumns+` FROM postrider.messages t
			WHERE t.position > $2 AND EXISTS (SELECT 1 FROM postrider.routes) ORDER BY t.position LIMIT $3`, after, p.BatchSize)
		if after = last; err != nil || last == 0 || stopped[0] {
			return err
		}
	}
}

// batch deletes the candidates that a query finds, each span's up to the first
// that must stay, and none of span -1. It returns the last position found, and
// the spans that stopped.
func (p *pruner) batch(ctx context.Context, query string, args ...any) (last int64, stopped map[int]bool, err error) {
	var done Pruned
	started := time.Now()
	err = yielding(ctx, sqldb.Of(p.store), "", func(tx *sqldb.Tx, _ int) error {
		bar, err := readBarrier(tx)
		if err != nil {
			return err
		}
		var doomed []int64
		done, stopped = p.Pruned, map[int]bool{-1: true}
		if err := tx.Query(func(rows *sql.Rows) error {
			var c candidate
			err := rows.Scan(&c.span, &c.position, &c.bytes, &c.old)
			switch last = c.position; {
			case stopped[c.span]:
			case c.old && c.position <= bar.position:
				doomed, done.Messages, done.Bytes = append(doomed, c.position), done.Messages+1, done.Bytes+c.bytes
			default:
				if stopped[c.span] = true; c.old && bar.behind {
					done.HeldBackBy = bar.route
				}
			}
			return err
		}, query, append([]any{p.OlderThan.Microseconds()}, args...)...); err != nil || p.DryRun || len(doomed) == 0 {
			return err
		}
		// This row comes first, so that two prunes take turns and cannot deadlock.
		if _, err := tx.Exec(`UPDATE postrider.pruned SET position = greatest(position, $1)`, slices.Max(doomed)); err != nil {
			return err
		}
		_, err = tx.Exec(`DELETE FROM postrider.messages WHERE position = ANY($1)`, doomed)
		return err
	})
	if err == nil {
		p.Pruned = done
		retry.Sleep(ctx, breather(p.store, started))
	}
	return last, stopped, err
}

// A barrier is the highest position that retention may delete.
type barrier struct {
	position int64
	route    string // the slowest, if there is any
	behind   bool   // it has messages to read
}

// readBarrier stays below every cursor's lowest hole and the row that it checks,
// and below the last row, by which an append notices a stale sequence.
func readBarrier(tx *sqldb.Tx) (b barrier, err error) {
	var last, sent int64
	if err := tx.Row(`SELECT coalesce(max(position), 0) FROM postrider.messages`).Scan(&last); err != nil {
		return b, err
	}
	err = tx.Row(`SELECT name, least(settled, position - 1) FROM postrider.routes ORDER BY 2, 1 LIMIT 1`).Scan(&b.route, &sent)
	if errors.Is(err, sql.ErrNoRows) {
		return barrier{position: max(last-1, 0)}, nil
	}
	b.position, b.behind = max(min(sent, last-1), 0), sent < last-1
	return b, err
}
