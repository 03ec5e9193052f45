package admin

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
)

// A Cause is the held messages of one owner and event type that failed alike.
type Cause struct {
	// ID chooses them in a [Filter].
	ID       string `json:"id"`
	Database string `json:"database"`
	Owner    Owner  `json:"owner"`
	Reason   Reason `json:"reason"`
	Type     string `json:"type"`
	// Error is that of one of them. The others' may differ in ids and numbers.
	Error  string    `json:"error,omitempty"`
	Count  int64     `json:"count"`
	Oldest time.Time `json:"oldest"`
}

// IsDead reports whether they are dead letters.
func (c Cause) IsDead() bool { return c.Reason == ReasonDead || c.Reason == ReasonRejected }

// Causes groups the chosen messages, and returns the first causes: those of dead
// letters, and then by size. A limit of 0 means 100.
func (a *Admin) Causes(ctx context.Context, filter Filter, limit int) ([]Cause, error) {
	limit, err := checkLimit(limit)
	if err = cmp.Or(err, a.checkFilter(ctx, filter)); err != nil {
		return nil, err
	}
	causes := []Cause{}
	err = a.viewEach(ctx, func(d Database, tx *sqldb.Tx) error {
		where := filter.where(tx)
		return tx.Query(func(rows *sql.Rows) error {
			c := Cause{Database: d.Name}
			err := rows.Scan(&c.ID, &c.Owner, &c.Reason, &c.Type, &c.Error, &c.Count, stored{&c.Oldest})
			causes = append(causes, c)
			return err
		}, fmt.Sprintf(`SELECT cause || '-' || reason, owner, reason, type, error, size, oldest FROM (
				SELECT count(*) AS size, min(held_at) AS oldest, min(seq) AS example FROM postrider.held WHERE %s
				GROUP BY owner, cause, reason ORDER BY reason IN ('dead', 'rejected') DESC, size DESC, cause, reason LIMIT $%d
			) causes JOIN postrider.held ON seq = example`, where.text, len(where.args)+1), append(where.args, limit)...)
	})
	rank := map[bool]int{true: -1}
	slices.SortStableFunc(causes, func(x, y Cause) int {
		return cmp.Or(cmp.Compare(rank[x.IsDead()], rank[y.IsDead()]), cmp.Compare(y.Count, x.Count), cmp.Compare(x.ID, y.ID))
	})
	return causes[:min(limit, len(causes))], err
}
