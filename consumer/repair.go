package consumer

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

var errNotInArchive = errors.New("the archive does not have the missing versions")

// workOffGaps repairs or skips the gaps that are due.
func (c *Consumer) workOffGaps(ctx context.Context) error {
	for {
		missing, skipped, err := c.claimGaps(ctx)
		if err == nil && len(skipped) > 0 {
			err = c.skipGaps(ctx, skipped)
		}
		if err == nil && len(missing) > 0 {
			err = c.repair(ctx, missing)
		}
		if err != nil || len(missing)+len(skipped) < maxRound {
			return err
		}
	}
}

// claimGaps counts an attempt on each due gap and sets its next try, which keeps
// other processes off it. It returns the spans to fetch and the lanes to skip.
func (c *Consumer) claimGaps(ctx context.Context) (missing []outbox.Span, skipped []string, err error) {
	err = c.db.Update(ctx, func(tx *sqldb.Tx) error {
		lanes, err := tx.Column[string](`SELECT lane FROM postrider.gaps
			WHERE consumer = $1 AND next_try <= {now} AND ($2 OR skip <> '') AND NOT (SELECT paused FROM postrider.consumers WHERE name = $1)
			ORDER BY next_try LIMIT $3 FOR UPDATE SKIP LOCKED`, c.config.Name, c.config.Archive != nil, maxRound)
		if err != nil || len(lanes) == 0 {
			return err
		}
		return tx.Query(func(rows *sql.Rows) error {
			var lane string
			var span outbox.Span
			var skip bool
			err := rows.Scan(&lane, &span.From, &span.To, &skip)
			if skip || span.From > span.To {
				skipped = append(skipped, lane)
			} else if err == nil {
				span.Stream, err = outbox.ParseStream(lane)
				missing = append(missing, span)
			}
			return err
		}, `UPDATE postrider.gaps SET attempts = attempts + 1, next_try = {now} + least($3::bigint << least(attempts, 16), $4)
			WHERE consumer = $1 AND lane = ANY($2) RETURNING lane,
				1 + coalesce((SELECT version FROM postrider.applied a WHERE a.consumer = $1 AND a.lane = `+tx.Pick("gaps", "postrider.gaps")+`.lane), 0),
				last_version, skip <> ''`,
			c.config.Name, lanes, max(c.config.GapGrace, c.config.MinBackoff).Microseconds(), c.config.MaxBackoff.Microseconds())
	})
	return missing, skipped, err
}

// repair fetches spans and applies them by the normal path. It notes on the gaps
// that remain why they do.
func (c *Consumer) repair(ctx context.Context, spans []outbox.Span) error {
	failed := c.config.Archive.Fetch(ctx, spans, func(messages []outbox.Message) error { return c.accept(ctx, newItems(messages)) })
	gone := map[outbox.Stream]outbox.Head{}
	if pruned, ok := errors.AsType[*outbox.PrunedError](failed); ok {
		for _, head := range pruned.Heads {
			gone[head.Stream] = head
		}
		if failed.Error() == pruned.Error() {
			failed = nil // it is no outage, and no other error came with it
		}
		failed = cmp.Or(c.repairFromBaselines(ctx, spans, gone), failed)
	}

	lanes, causes := make([]string, len(spans)), sqldb.NewSet("gap text", "cause text")
	for i, span := range spans {
		cause := held.ErrorText(cmp.Or(failed, errNotInArchive))
		if head, ok := gone[span.Stream]; ok {
			cause = fmt.Sprintf("the missing versions have been pruned: the archive has nothing before version %d, and no baseline can stand in for them", head.Oldest)
		}
		lanes[i] = span.String()
		causes.Add(lanes[i], cause)
	}
	// The gaps' rows are taken in no order, so those that a round has are left out.
	left, err := c.db.Exec(ctx, `UPDATE postrider.gaps SET error = cause FROM {set} WHERE consumer = $1 AND lane = gap AND attempts > 0
		AND gap IN (SELECT lane FROM postrider.gaps WHERE consumer = $1 AND lane = ANY($2) FOR UPDATE SKIP LOCKED)`, c.config.Name, lanes, causes)
	if failed == nil && left > 0 {
		c.log.Warn("gaps cannot be repaired", "streams", left)
	}
	return cmp.Or(failed, err)
}

// repairFromBaselines gets past pruned history where nothing is lost by that: to
// a tombstone or, if nothing of the stream has been applied, to a baseline.
func (c *Consumer) repairFromBaselines(ctx context.Context, spans []outbox.Span, gone map[outbox.Stream]outbox.Head) error {
	var rest []outbox.Span
	for _, span := range spans {
		head := gone[span.Stream]
		from := head.Baseline
		if span.From > 1 {
			from = head.Erased
		}
		if from > 0 && from >= head.Oldest {
			rest = append(rest, outbox.Span{Stream: span.Stream, From: from, To: max(from, span.To)})
		}
	}
	if len(rest) == 0 {
		return nil
	}
	started := map[outbox.Stream]bool{}
	return c.config.Archive.Fetch(ctx, rest, func(messages []outbox.Message) error {
		var items []*item
		for _, it := range newItems(messages) {
			if _, met := started[it.Stream]; !met {
				it.opens = it.Baseline && c.canStartFrom(it.Message)
				started[it.Stream] = it.opens || it.Erased
			}
			if started[it.Stream] {
				items = append(items, it)
			}
		}
		return c.accept(ctx, items)
	})
}
