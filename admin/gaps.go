package admin

import (
	"cmp"
	"context"
	"database/sql"
	"strings"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
)

// A Gap is versions of a stream that a consumer is waiting for.
type Gap struct {
	Database string `json:"database"`
	Consumer string `json:"consumer"`
	// Stream is "tenant/type/id".
	Stream string `json:"stream"`
	// From and To are the first and last missing version.
	From      int64     `json:"from"`
	To        int64     `json:"to"`
	NoticedAt time.Time `json:"noticed_at"`
	// Attempts counts the repairs tried, and Error says why the last one failed.
	Attempts int       `json:"attempts"`
	Error    string    `json:"error,omitempty"`
	NextTry  time.Time `json:"next_try"`
	// Skip is an operator's reason to go on, which the consumer has yet to act on.
	Skip string `json:"skip,omitempty"`
}

// A GapFilter chooses gaps. An empty field allows every value.
type GapFilter struct{ Consumer, Stream string }

const gapCondition = `($1 = '' OR consumer = $1) AND ($2 = '' OR lane = $2)`

func (f GapFilter) String() string { return cmp.Or(strings.TrimSpace(f.Consumer+" "+f.Stream), "all") }

func (a *Admin) checkGapFilter(ctx context.Context, f GapFilter) error {
	if err := checkStream(f.Stream); err != nil || f.Consumer == "" {
		return err
	}
	return a.requireOwner(ctx, ConsumerOwner(f.Consumer))
}

// Gaps returns a page of gaps, oldest first in each database, and their total.
func (a *Admin) Gaps(ctx context.Context, filter GapFilter, page Page) (gaps []Gap, total int, err error) {
	if err := a.checkGapFilter(ctx, filter); err != nil {
		return nil, 0, err
	}
	gaps = []Gap{}
	total, err = a.paged(ctx, page, func(tx *sqldb.Tx) (n int, err error) {
		err = tx.Row(`SELECT count(*) FROM postrider.gaps WHERE `+gapCondition, filter.Consumer, filter.Stream).Scan(&n)
		return n, err
	}, func(d Database, tx *sqldb.Tx, page Page) error {
		return tx.Query(func(rows *sql.Rows) error {
			g := Gap{Database: d.Name}
			err := rows.Scan(&g.Consumer, &g.Stream, &g.From, &g.To, stored{&g.NoticedAt}, &g.Attempts, &g.Error, stored{&g.NextTry}, &g.Skip)
			gaps = append(gaps, g)
			return err
		}, `SELECT consumer, lane,
				1 + coalesce((SELECT version FROM postrider.applied a WHERE a.consumer = g.consumer AND a.lane = g.lane), 0),
				last_version, noticed_at, attempts, error, next_try, skip
			FROM postrider.gaps g WHERE `+gapCondition+` ORDER BY noticed_at, consumer, lane LIMIT $3 OFFSET $4`,
			filter.Consumer, filter.Stream, page.Limit, page.Offset)
	})
	return gaps, total, err
}

// RetryGaps asks for the chosen gaps to be repaired now, and counts them.
func (a *Admin) RetryGaps(ctx context.Context, filter GapFilter) (int64, error) {
	if err := a.checkGapFilter(ctx, filter); err != nil {
		return 0, err
	}
	return a.actOnEach(ctx, Action{Verb: "retry-gaps", Target: filter.String()}, func(tx *sqldb.Tx) (int64, error) {
		return tx.Exec(`UPDATE postrider.gaps SET next_try = {now} WHERE `+gapCondition, filter.Consumer, filter.Stream)
	})
}

// SkipGap tells a consumer to go on without a stream's missing versions. It will
// never apply them, even if they arrive later.
func (a *Admin) SkipGap(ctx context.Context, consumer, stream, reason string) error {
	if consumer == "" || stream == "" {
		return invalid("name the consumer and the stream whose gap to skip")
	}
	if err := cmp.Or(checkStream(stream), checkReason(reason)); err != nil {
		return err
	}
	in, _, err := a.locate(ctx, ConsumerOwner(consumer))
	if err != nil {
		return err
	}
	action := Action{Verb: "skip-gap", Target: GapFilter{consumer, stream}.String(), Reason: reason}
	skipped, err := in.actOnEach(ctx, action, func(tx *sqldb.Tx) (int64, error) {
		return tx.Exec(`UPDATE postrider.gaps SET skip = $3, next_try = {now} WHERE consumer = $1 AND lane = $2`, consumer, stream, reason)
	})
	if err == nil && skipped == 0 {
		return notFound("consumer %q has no gap in stream %q", consumer, stream)
	}
	return err
}
