package consumer

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"slices"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

var errNotInArchive = errors.New("the archive does not have the missing versions")

// workOffGaps repairs or skips the gaps that are due.
func (c *Consumer) workOffGaps(ctx context.Context) error {
	var outage error
	for {
		missing, skipped, err := c.claimGaps(ctx)
		if err == nil && len(skipped) > 0 {
			err = c.skipGaps(ctx, skipped)
		}
		if err != nil || len(missing)+len(skipped) == 0 {
			return cmp.Or(err, outage)
		}
		if len(missing) > 0 {
			outage = cmp.Or(c.repair(ctx, missing), outage)
		}
	}
}

// claimGaps counts an attempt on each due gap and sets its next try, which keeps
// other processes off it. It returns the spans to fetch and the lanes to skip.
func (c *Consumer) claimGaps(ctx context.Context) (missing []outbox.Span, skipped []string, err error) {
	err = c.db.Update(ctx, func(tx *sqldb.Tx) error {
		lanes, err := sqldb.Column[string](tx, `SELECT lane FROM postrider.gaps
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

// repair fetches spans and applies them by the normal path. It notes the outcome
// on the gaps that remain.
func (c *Consumer) repair(ctx context.Context, spans []outbox.Span) error {
	lanes := make([]string, len(spans))
	for i, span := range spans {
		lanes[i] = span.String()
	}
	failed := c.config.Archive.Fetch(ctx, spans, func(messages []outbox.Message) error {
		return cmp.Or(c.Publish(ctx, messages)...)
	})
	if outbox.IsPermanent(failed) && len(spans) > 1 {
		// One stream that the archive refuses must not keep the others from repair.
		return cmp.Or(c.repair(ctx, spans[:len(spans)/2]), c.repair(ctx, spans[len(spans)/2:]))
	}
	slices.Sort(lanes)
	_, err := c.db.Exec(ctx, `UPDATE postrider.gaps SET error = $3 WHERE consumer = $1 AND attempts > 0 AND lane IN (
		SELECT lane FROM postrider.gaps WHERE consumer = $1 AND lane = ANY($2) FOR UPDATE SKIP LOCKED)`,
		c.config.Name, lanes, held.ErrorText(cmp.Or(failed, errNotInArchive)))
	if outbox.IsPermanent(failed) {
		return err
	}
	return cmp.Or(failed, err)
}
