package admin

import (
	"context"
	"database/sql"
	"slices"
	"strings"
	"time"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/sqldb"
)

// An Action is something that an operator did. It is kept in the database that it changed.
type Action struct {
	Database string    `json:"database"`
	At       time.Time `json:"at"`
	Actor    string    `json:"actor"`
	// Verb is such as "retry", "discard", "skip-gap", "pause" or "rewind".
	Verb   string `json:"verb"`
	Target string `json:"target"`
	Reason string `json:"reason,omitempty"`
	// Count is the number of messages or gaps that it affected.
	Count int64 `json:"count"`
}

// Record notes, in the first database, an action carried out by other means.
// It sets Database, At and Actor itself.
func (a *Admin) Record(ctx context.Context, action Action) error {
	return a.act(ctx, a.databases[0], func(tx *sqldb.Tx) error { return a.record(tx, action) })
}

func (a *Admin) act(ctx context.Context, d Database, fn func(*sqldb.Tx) error) error {
	db := sqldb.Of(d.Store)
	for tries := 1; ; tries++ {
		err := db.Update(ctx, func(tx *sqldb.Tx) error {
			if err := tx.Guard(db.Timeout); err != nil {
				return err
			}
			return fn(tx)
		})
		// A change to many rows can lose a deadlock to their running owner.
		if !sqldb.IsContention(err) || tries == 5 || !retry.Sleep(ctx, retry.Outage.Delay(tries, nil)) {
			return d.explain(err)
		}
	}
}

func (a *Admin) record(tx *sqldb.Tx, action Action) error {
	if err := checkText(a.actor, action.Verb, action.Target, action.Reason); err != nil {
		return err
	}
	_, err := tx.Exec(`INSERT INTO postrider.actions (done_at, actor, verb, target, reason, count) VALUES ({now}, $1, $2, $3, $4, $5)`,
		a.actor, action.Verb, action.Target, action.Reason, action.Count)
	return err
}

// actOnEach makes a change in each database, and records it in the same
// transaction wherever it affected something.
func (a *Admin) actOnEach(ctx context.Context, action Action, change func(*sqldb.Tx) (int64, error)) (total int64, err error) {
	for _, d := range a.databases {
		err := a.act(ctx, d, func(tx *sqldb.Tx) (err error) {
			if action.Count, err = change(tx); err != nil || action.Count == 0 {
				return err
			}
			return a.record(tx, action)
		})
		if err != nil {
			return total, err
		}
		total += action.Count
	}
	return total, nil
}

const maxReasonBytes = 1000

func checkReason(reason string) error {
	if strings.TrimSpace(reason) == "" || len(reason) > maxReasonBytes {
		return invalid("give a reason of at most %d bytes, for the record", maxReasonBytes)
	}
	return checkText(reason)
}

// Actions returns the latest actions, newest first: 100 if limit is 0.
func (a *Admin) Actions(ctx context.Context, limit int) ([]Action, error) {
	limit, err := checkLimit(limit)
	if err != nil {
		return nil, err
	}
	actions := []Action{}
	err = a.viewEach(ctx, func(d Database, tx *sqldb.Tx) error {
		return tx.Query(func(rows *sql.Rows) error {
			action := Action{Database: d.Name}
			err := rows.Scan(stored{&action.At}, &action.Actor, &action.Verb, &action.Target, &action.Reason, &action.Count)
			actions = append(actions, action)
			return err
		}, `SELECT done_at, actor, verb, target, reason, count FROM postrider.actions ORDER BY seq DESC LIMIT $1`, limit)
	})
	slices.SortStableFunc(actions, func(x, y Action) int { return y.At.Compare(x.At) })
	return actions[:min(limit, len(actions))], err
}
