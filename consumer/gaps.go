package consumer

import (
	"context"
	"database/sql"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// writeGaps keeps the ledger: it closes the gaps that this round has filled, and
// records those that it has found.
func (r *round) writeGaps() error {
	found := sqldb.NewSet("lane text", "last_version bigint")
	var moved, complete []string
	for _, l := range r.sorted {
		switch {
		case l.blocked && l.waitsAt != 0 && l.waitsAt <= max(l.version, l.erasing)+1:
			complete = append(complete, l.key) // it waits, but not for a missing version
		case l.moved:
			moved = append(moved, l.key)
		}
		if l.waitsOn == held.Gap && l.waitsAt > l.version+1 {
			found.Add(l.key, l.waitsAt-1)
		}
	}
	if r.hasGaps && len(moved)+len(complete) > 0 {
		_, err := r.tx.Exec(`DELETE FROM postrider.gaps AS g WHERE consumer = $1 AND lane = ANY($2) AND (lane = ANY($3)
			OR last_version <= (SELECT version FROM postrider.applied a WHERE a.consumer = $1 AND a.lane = g.lane))`,
			r.config.Name, append(moved, complete...), complete)
		if err != nil {
			return err
		}
	}
	if found.Len() == 0 {
		return nil
	}
	// An operator's skip stands only for the versions that they saw.
	_, err := r.tx.Exec(`INSERT INTO postrider.gaps AS g (consumer, lane, last_version, noticed_at, next_try)
		SELECT $1, lane, last_version, {now}, {now} + $2 FROM {set} WHERE true
		ON CONFLICT (consumer, lane) DO UPDATE SET last_version = excluded.last_version,
			skip = CASE WHEN excluded.last_version <= g.last_version THEN g.skip ELSE '' END`,
		r.config.Name, r.config.GapGrace.Microseconds(), found)
	return err
}

// skipGaps moves lanes past the gaps that an operator has given up on.
func (c *Consumer) skipGaps(ctx context.Context, lanes []string) error {
	_, err := c.inRound(ctx, nil, lanes, func(r *round) error {
		return r.tx.Query(func(rows *sql.Rows) error {
			var d held.Discard
			if err := rows.Scan(&d.Lane, &d.LastVersion, &d.Reason); err != nil {
				return err
			}
			l := r.lanes[d.Lane]
			if d.Version = l.version + 1; d.Version <= d.LastVersion && d.Reason != "" {
				r.discards = append(r.discards, d)
				r.counts.Discarded += d.LastVersion - l.version
				l.jumpTo(d.LastVersion)
			}
			l.moved = true // which also closes a gap that had been filled meanwhile
			return nil
		}, `SELECT lane, last_version, skip FROM postrider.gaps WHERE consumer = $1 AND lane = ANY($2)`, c.config.Name, lanes)
	})
	return err
}

// compareHeads records a gap for each stream whose last messages never came,
// which no later version would reveal. It leaves out the streams that have
// changed lately, whose messages may be on their way.
func (c *Consumer) compareHeads(ctx context.Context) error {
	everyStream := len(c.config.Streams.Tenants)+len(c.config.Streams.StreamTypes) > 0
	settledBy := time.Now().Add(-max(c.config.GapGrace, c.config.CompareInterval/2))
	for after := (outbox.Stream{}); ; {
		heads, err := c.config.Archive.Heads(ctx, c.config.Streams, after)
		if err != nil || len(heads) == 0 {
			return err
		}
		after = heads[len(heads)-1].Stream
		set := sqldb.NewSet("lane text", "head bigint")
		for _, head := range heads {
			if head.UpdatedAt.Before(settledBy) {
				set.Add(head.String(), head.Version)
			}
		}
		found, err := c.db.Exec(ctx, `INSERT INTO postrider.gaps (consumer, lane, last_version, noticed_at, next_try)
			SELECT $1, lane, head, {now}, {now} FROM {set}
			WHERE head > coalesce((SELECT version FROM postrider.applied a WHERE a.consumer = $1 AND a.lane = s.lane), CASE WHEN $3 THEN 0 END)
				AND (SELECT 1 FROM postrider.held h WHERE h.owner = $2 AND h.lane = s.lane LIMIT 1) IS NULL
			ON CONFLICT DO NOTHING`, c.config.Name, string(c.owner), everyStream, set)
		if err != nil {
			return err
		}
		if found > 0 {
			c.gapsDue.send()
		}
	}
}
