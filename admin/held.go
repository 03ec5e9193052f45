package admin

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// A Reason says why a message is held.
type Reason = held.Reason

// The reasons. Dead and Rejected are the dead letters, which wait for an operator.
const (
	ReasonDead       = held.Dead       // a consumer gave up on it
	ReasonRejected   = held.Rejected   // a route's sink will never take it
	ReasonRetry      = held.Retry      // it failed, and will be tried again
	ReasonBehind     = held.Behind     // an earlier message of its stream is held
	ReasonGap        = held.Gap        // an earlier version has not arrived
	ReasonUnhandled  = held.Unhandled  // no running build knows its type
	ReasonNoBaseline = held.NoBaseline // its stream began with no opening event
	ReasonQueued     = held.Queued     // its effect has yet to start
	ReasonRunning    = held.Running    // its effect has started
)

// Reasons returns every reason.
func Reasons() []Reason {
	return []Reason{ReasonDead, ReasonRejected, ReasonRetry, ReasonBehind, ReasonGap, ReasonUnhandled, ReasonNoBaseline, ReasonQueued, ReasonRunning}
}

// isDead counts no message that an operator has already given up on.
const isDead = `(reason IN ('dead', 'rejected') AND discard = '')`

// Held is a message that a route or a consumer has set aside.
type Held struct {
	Database string `json:"database"`
	Owner    Owner  `json:"owner"`
	ID       string `json:"id"`
	// Stream is "tenant/type/id", or empty for a message with none.
	Stream   string    `json:"stream"`
	Version  int64     `json:"version"`
	Type     string    `json:"type"`
	Reason   Reason    `json:"reason"`
	Error    string    `json:"error,omitempty"`
	Attempts int       `json:"attempts"`
	HeldAt   time.Time `json:"held_at"`
	NextTry  time.Time `json:"next_try,omitzero"`
	// Discard is an operator's reason to drop it, which its owner has yet to act on.
	Discard string `json:"discard,omitempty"`
	// Message is the envelope and exact bytes. Only [Admin.Show] sets it.
	Message *outbox.Message `json:"message,omitempty"`
}

const heldColumns = `owner, id, CASE WHEN version > 0 THEN lane ELSE '' END, version, type, reason, error, attempts, held_at, next_try, discard`

func (h *Held) dest() []any {
	return []any{&h.Owner, &h.ID, &h.Stream, &h.Version, &h.Type, &h.Reason, &h.Error, &h.Attempts, stored{&h.HeldAt}, stored{&h.NextTry}, &h.Discard}
}

// A Filter chooses held messages. An empty field allows every value.
type Filter struct {
	Owner Owner
	IDs   []string
	// Stream is "tenant/type/id".
	Stream string
	Type   string
	Reason Reason
	// Dead allows only dead letters.
	Dead bool
	// Error is text that the error must contain.
	Error string
	// Cause is the ID of a [Cause].
	Cause string
}

// String describes the filter, for the record.
func (f Filter) String() string {
	var parts []string
	for _, part := range [][2]string{{"owner", string(f.Owner)}, {"id", strings.Join(f.IDs, ",")}, {"stream", f.Stream},
		{"type", f.Type}, {"reason", string(f.Reason)}, {"error", f.Error}, {"cause", f.Cause}} {
		if part[1] != "" {
			parts = append(parts, part[0]+"="+part[1])
		}
	}
	if f.Dead {
		parts = append(parts, "dead")
	}
	return cmp.Or(strings.Join(parts, " "), "all")
}

func (a *Admin) checkFilter(ctx context.Context, f Filter) error {
	if f.Reason != "" && !slices.Contains(Reasons(), f.Reason) {
		return invalid("the reason %q is not one of %v", f.Reason, Reasons())
	}
	if err := cmp.Or(checkText(f.String()), checkStream(f.Stream)); err != nil || f.Owner == "" {
		return err
	}
	return a.requireOwner(ctx, f.Owner)
}

// A condition is a WHERE clause on the table of held messages, and its arguments.
type condition struct {
	text string
	args []any
}

// and adds a test, in which "?" stands for arg.
func (c *condition) and(test string, arg any) {
	c.args = append(c.args, arg)
	c.text += " AND " + strings.ReplaceAll(test, "?", fmt.Sprint("$", len(c.args)))
}

func (f Filter) where(tx *sqldb.Tx) condition {
	c := condition{text: "true"}
	for _, test := range [][2]string{{"owner = ?", string(f.Owner)}, {"lane = ?", f.Stream}, {"type = ?", f.Type},
		{"reason = ?", string(f.Reason)}, {tx.Pick("strpos", "instr") + "(error, ?) > 0", f.Error}} {
		if test[1] != "" {
			c.and(test[0], test[1])
		}
	}
	if len(f.IDs) > 0 {
		c.and("id = ANY(?)", f.IDs)
	}
	if f.Dead {
		c.text += " AND " + isDead
	}
	if f.Cause != "" {
		cause, reason, _ := strings.Cut(f.Cause, "-")
		c.and("cause = ?", cause)
		c.and("reason = ?", reason)
	}
	return c
}

// Held returns a page of held messages, oldest first in each database, and their total.
func (a *Admin) Held(ctx context.Context, filter Filter, page Page) (list []Held, total int, err error) {
	return a.readHeld(ctx, filter, page, false)
}

// Show returns each owner's held copy of a message, with its exact bytes. An
// empty owner means any.
func (a *Admin) Show(ctx context.Context, owner Owner, id string) ([]Held, error) {
	list, _, err := a.readHeld(ctx, Filter{Owner: owner, IDs: []string{id}}, Page{}, true)
	if err == nil && len(list) == 0 {
		return nil, notFound("no message with the id %q is held", id)
	}
	return list, err
}

func (a *Admin) readHeld(ctx context.Context, filter Filter, page Page, withBytes bool) (list []Held, total int, err error) {
	if err := a.checkFilter(ctx, filter); err != nil {
		return nil, 0, err
	}
	var where condition
	list, bytes := []Held{}, "NULL, NULL"
	if withBytes {
		bytes = "envelope, payload"
	}
	total, err = a.paged(ctx, page, func(tx *sqldb.Tx) (n int, err error) {
		where = filter.where(tx)
		err = tx.Row(`SELECT count(*) FROM postrider.held WHERE `+where.text, where.args...).Scan(&n)
		return n, err
	}, func(d Database, tx *sqldb.Tx, page Page) error {
		return tx.Query(func(rows *sql.Rows) error {
			h := Held{Database: d.Name}
			var envelope, payload []byte
			err := rows.Scan(append(h.dest(), &envelope, &payload)...)
			if err == nil && withBytes {
				h.Message = &outbox.Message{}
				err = json.Unmarshal(envelope, h.Message)
				// The tombstones of an erased stream share one envelope.
				h.Message.ID, h.Message.Version, h.Message.Type, h.Message.Payload = h.ID, h.Version, h.Type, payload
			}
			list = append(list, h)
			return err
		}, fmt.Sprintf(`SELECT %s, %s FROM postrider.held WHERE %s ORDER BY seq LIMIT $%d OFFSET $%d`,
			heldColumns, bytes, where.text, len(where.args)+1, len(where.args)+2), append(where.args, page.Limit, page.Offset)...)
	})
	return list, total, err
}

// Retry asks the owners to try the chosen messages that have failed again, with
// fresh attempts, and counts them. It schedules at most perSecond of them a second
// in each database, or all at once if that is 0, and does not wait for the outcome.
func (a *Admin) Retry(ctx context.Context, filter Filter, perSecond float64) (int64, error) {
	var interval time.Duration
	action := Action{Verb: "retry", Target: filter.String()}
	if perSecond != 0 {
		if perSecond < 0.001 || math.IsNaN(perSecond) {
			return 0, invalid("the rate must be at least 0.001 messages a second")
		}
		interval = time.Duration(float64(time.Second) / perSecond)
		action.Target += fmt.Sprintf(" at %g/s", perSecond)
	}
	return a.mark(ctx, filter, action, `reason IN ('dead', 'rejected', 'retry')`, func(tx *sqldb.Tx, seqs []int64, earlier int64) (int64, error) {
		return held.RequestRetry(tx, seqs, time.Duration(earlier)*interval, interval)
	})
}

// Discard asks the owners to drop the chosen messages for good, so that their
// streams move on, and counts them. Unless the filter gives IDs, a Reason or a
// Cause, it takes only dead letters, and leaves the healthy messages behind them.
func (a *Admin) Discard(ctx context.Context, filter Filter, reason string) (int64, error) {
	if err := checkReason(reason); err != nil {
		return 0, err
	}
	filter.Dead = filter.Dead || len(filter.IDs) == 0 && filter.Reason == "" && filter.Cause == ""
	action := Action{Verb: "discard", Target: filter.String(), Reason: reason}
	return a.mark(ctx, filter, action, "true", func(tx *sqldb.Tx, seqs []int64, _ int64) (int64, error) {
		return held.RequestDiscard(tx, seqs, reason)
	})
}

// markBatch bounds the rows of one statement.
const markBatch = 10_000

func (a *Admin) mark(ctx context.Context, filter Filter, action Action, eligible string,
	request func(tx *sqldb.Tx, seqs []int64, earlier int64) (int64, error)) (int64, error) {
	if err := a.checkFilter(ctx, filter); err != nil {
		return 0, err
	}
	return a.actOnEach(ctx, action, func(tx *sqldb.Tx) (total int64, err error) {
		where := filter.where(tx)
		seqs, err := tx.Column[int64](`SELECT seq FROM postrider.held WHERE discard = '' AND `+eligible+` AND `+where.text+` ORDER BY seq`, where.args...)
		if err != nil {
			return 0, err
		}
		for batch := range slices.Chunk(seqs, markBatch) {
			n, err := request(tx, batch, total)
			if err != nil {
				return 0, err
			}
			total += n
		}
		return total, nil
	})
}
