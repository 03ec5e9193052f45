package admin

import (
	"cmp"
	"context"
	"crypto/sha256"
	"database/sql"
	"fmt"
	"regexp"
	"slices"
	"strings"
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

	errors []string
}

// Causes groups the chosen messages: dead letters first, and then by size.
func (a *Admin) Causes(ctx context.Context, filter Filter) ([]Cause, error) {
	if err := a.checkFilter(ctx, filter); err != nil {
		return nil, err
	}
	all := []Cause{}
	err := a.viewEach(ctx, func(d Database, tx *sqldb.Tx) error {
		where, err := filter.where(tx)
		if err != nil {
			return err
		}
		causes, err := where.causes(tx)
		for _, cause := range causes {
			cause.Database = d.Name
			all = append(all, *cause)
		}
		return err
	})
	rank := func(c Cause) int { return slices.Index(Reasons(), c.Reason) }
	slices.SortFunc(all, func(x, y Cause) int {
		return cmp.Or(cmp.Compare(rank(x), rank(y)), cmp.Compare(y.Count, x.Count), cmp.Compare(x.ID, y.ID), cmp.Compare(x.Database, y.Database))
	})
	return all, err
}

// particulars are the parts of an error that differ from message to message:
// UUIDs, words with a digit, and quoted text with a digit. Other quoted text
// usually names a field or a constraint, and so tells causes apart.
var particulars = regexp.MustCompile(`(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|"[^"\s]*\d[^"\s]*"|\w*\d\w*`)

func (c condition) causes(tx *sqldb.Tx) (map[string]*Cause, error) {
	causes := map[string]*Cause{}
	err := tx.Query(func(rows *sql.Rows) error {
		var row Cause
		if err := rows.Scan(&row.Owner, &row.Reason, &row.Type, &row.Error, &row.Count, stored{&row.Oldest}); err != nil {
			return err
		}
		firstLine, _, _ := strings.Cut(row.Error, "\n") // a panic's stack follows
		row.ID = fmt.Sprintf("%.5x", sha256.Sum256(fmt.Appendf(nil, "%s %s %q %s", row.Owner, row.Reason, row.Type, particulars.ReplaceAllString(firstLine, "#"))))
		if cause := causes[row.ID]; cause == nil {
			causes[row.ID] = &row
		} else {
			cause.Count += row.Count
		}
		causes[row.ID].errors = append(causes[row.ID].errors, row.Error)
		return nil
	}, `SELECT owner, reason, type, error, count(*), min(held_at) FROM postrider.held WHERE `+c.text+`
		GROUP BY owner, reason, type, error ORDER BY min(held_at), error`, c.args...)
	return causes, err
}

// andCause narrows the condition to the messages of one cause.
func (c *condition) andCause(tx *sqldb.Tx, id string) error {
	causes, err := c.causes(tx)
	cause := cmp.Or(causes[id], &Cause{})
	c.and("owner = ?", string(cause.Owner))
	c.and("reason = ?", string(cause.Reason))
	c.and("type = ?", cause.Type)
	c.and("error = ANY(?)", cause.errors)
	return err
}
