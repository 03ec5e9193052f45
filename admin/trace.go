package admin

import (
	"cmp"
	"context"
	"database/sql"
	"math"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// A Trace tells where messages are.
type Trace struct {
	// Messages are in version order.
	Messages []Traced `json:"messages"`
	// Gaps are what consumers are missing of the stream.
	Gaps []Gap `json:"gaps"`
	// Earlier is set if there are versions before the first of Messages.
	Earlier bool `json:"earlier"`
}

// Traced is a message, and what each route and consumer has done with it.
type Traced struct {
	Entry
	Deliveries []Delivery `json:"deliveries"`
}

// An Outcome is what a route or a consumer has done with a message.
type Outcome string

// The outcomes.
const (
	Pending   Outcome = "pending" // it has not got there yet
	Sent      Outcome = "sent"    // the route's cursor is past it
	Applied   Outcome = "applied" // a consumer has handled it, or declares its type ignored
	Waiting   Outcome = "held"
	Dead      Outcome = "dead"
	Discarded Outcome = "discarded"
	// Excluded is for a route that does not select it, or a consumer that
	// does not know its type and has not received it.
	Excluded Outcome = "excluded"
)

// A Delivery is one owner's outcome for a message.
type Delivery struct {
	Database string  `json:"database"`
	Owner    Owner   `json:"owner"`
	Outcome  Outcome `json:"outcome"`
	// At is when it was applied, held or discarded, where that is known.
	At time.Time `json:"at,omitzero"`
	// Reason is why it is held.
	Reason Reason `json:"reason,omitempty"`
	// Detail is the error, the operator's reason, or the state of an owner that is not running.
	Detail string `json:"detail,omitempty"`
}

// TraceMessage follows one message. It need be in no log, if a consumer has it.
func (a *Admin) TraceMessage(ctx context.Context, id string) (Trace, error) {
	if err := checkText(id); err != nil {
		return Trace{}, err
	}
	var entries []Entry
	err := a.viewEach(ctx, func(d Database, tx *sqldb.Tx) error {
		found, err := readEntries(d, tx, `WHERE id = $1`, id)
		entries = append(entries, found...)
		return err
	})
	if err == nil && len(entries) == 0 {
		err = a.viewEach(ctx, func(_ Database, tx *sqldb.Tx) (err error) {
			entries, err = addHeldEntries(entries, tx, `postrider.held t WHERE id = $1`, id)
			return err
		})
	}
	if err != nil {
		return Trace{}, err
	}
	known := len(entries) > 0
	if !known {
		entries = []Entry{{ID: id}}
	}
	trace, err := a.follow(ctx, entries)
	if err == nil && !known && len(trace.Messages[0].Deliveries) == 0 {
		return Trace{}, notFound("no message has the id %q; it was never committed, has been pruned, or is in another database", id)
	}
	return trace, err
}

// TraceStream follows a stream's last messages below a version. A version of 0
// means the end, and a limit of 0 means 100.
func (a *Admin) TraceStream(ctx context.Context, stream outbox.Stream, before int64, limit int) (Trace, error) {
	limit, err := checkLimit(limit)
	if err = cmp.Or(err, checkText(stream.String())); err != nil {
		return Trace{}, err
	}
	entries, err := a.streamEntries(ctx, stream, cmp.Or(before, math.MaxInt64), limit+1)
	if err != nil {
		return Trace{}, err
	}
	if len(entries) == 0 {
		return Trace{}, notFound("stream %q has no messages here", stream)
	}
	slices.SortStableFunc(entries, func(x, y Entry) int { return cmp.Compare(x.Version, y.Version) })
	trace, err := a.follow(ctx, entries[max(len(entries)-limit, 0):])
	trace.Earlier = len(entries) > limit
	return trace, err
}

// streamEntries returns the last few versions that each log has, or else that each owner holds.
func (a *Admin) streamEntries(ctx context.Context, stream outbox.Stream, before int64, limit int) (entries []Entry, err error) {
	err = a.viewEach(ctx, func(d Database, tx *sqldb.Tx) error {
		found, err := readEntries(d, tx, `WHERE tenant = $1 AND stream_type = $2 AND stream_id = $3 AND version > 0 AND version < $4
			ORDER BY version DESC LIMIT $5`, stream.Tenant, stream.Type, stream.ID, before, limit)
		entries = append(entries, found...)
		return err
	})
	if err != nil {
		return nil, err
	}
	err = a.viewEach(ctx, func(_ Database, tx *sqldb.Tx) error {
		owners, err := listOwners(tx)
		if err != nil {
			return err
		}
		set := sqldb.NewSet("name text")
		for _, owner := range owners {
			set.Add(string(owner))
		}
		entries, err = addHeldEntries(entries, tx, tx.ProbeFirst("postrider.held", "t.owner = s.name AND t.lane = $1 AND t.version < $2", "t.version DESC", "$3"),
			stream.String(), before, limit, set)
		return err
	})
	return entries, err
}

// addHeldEntries adds the held messages t of a FROM clause, unless entries has them.
func addHeldEntries(entries []Entry, tx *sqldb.Tx, from string, args ...any) ([]Entry, error) {
	known := map[string]bool{}
	for _, e := range entries {
		known[e.ID] = true
	}
	err := tx.Query(func(rows *sql.Rows) error {
		var e Entry
		var lane string
		err := rows.Scan(&e.ID, &lane, &e.Version, &e.Type)
		if e.Stream, _ = outbox.ParseStream(lane); !known[e.ID] {
			known[e.ID], entries = true, append(entries, e)
		}
		return err
	}, `SELECT t.id, t.lane, t.version, t.type FROM `+from, args...)
	return entries, err
}

func (a *Admin) follow(ctx context.Context, entries []Entry) (trace Trace, err error) {
	trace.Gaps = []Gap{}
	for _, e := range entries {
		trace.Messages = append(trace.Messages, Traced{e, []Delivery{}})
	}
	err = a.viewEach(ctx, func(d Database, tx *sqldb.Tx) error {
		_, routes, consumers, err := readOwners(d, tx)
		if err != nil {
			return err
		}
		for _, r := range routes {
			if err := trace.add(tx, r.Progress, entries, r.outcome); err != nil {
				return err
			}
		}
		for _, c := range consumers {
			if err := trace.add(tx, c.Progress, entries, c.outcome); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil && entries[0].Version > 0 {
		stream := entries[0].Stream
		trace.Gaps, _, err = a.Gaps(ctx, GapFilter{Stream: stream.String()}, Page{})
	}
	return trace, err
}

// add notes one owner's deliveries. unrecorded decides for a message of which its tables say nothing.
func (t *Trace) add(tx *sqldb.Tx, p Progress, entries []Entry, unrecorded func(Entry) (Outcome, string)) error {
	deliveries, err := readDeliveries(tx, p.Owner, entries)
	for i, d := range deliveries {
		if d.Outcome == Pending {
			d.Outcome, d.Detail = unrecorded(entries[i])
		}
		if d.Outcome == Pending && d.Detail == "" && p.State != Running {
			d.Detail = "it is " + string(p.State)
		}
		if d.Database = p.Database; d.Outcome != "" {
			t.Messages[i].Deliveries = append(t.Messages[i].Deliveries, d)
		}
	}
	return err
}

func (r Route) outcome(e Entry) (Outcome, string) {
	switch {
	case e.Database != r.Database:
		return "", ""
	case e.Imported:
		return Excluded, "imported history is not relayed"
	case !r.Streams.Contains(e.Stream):
		return Excluded, "it does not select this stream"
	case r.skippedFrom < e.Position && e.Position <= r.skippedTo && !r.awaits(e.Position):
		return Excluded, "it started later, or was moved past it"
	case r.awaits(e.Position):
		return Pending, r.Error
	}
	return Sent, ""
}

func (r Route) awaits(position int64) bool {
	for low, high := range r.cursor.Holes() {
		if low <= position && position <= high {
			return true
		}
	}
	return position > r.Position
}

func (c Consumer) outcome(e Entry) (Outcome, string) {
	switch {
	case e.Type == "":
		return "", ""
	case !slices.Contains(c.types, e.Type):
		return Excluded, "it does not know this type"
	}
	return Pending, ""
}

// readDeliveries returns what an owner's tables say of each message, or Pending where they say nothing.
func readDeliveries(tx *sqldb.Tx, owner Owner, entries []Entry) ([]Delivery, error) {
	deliveries := slices.Repeat([]Delivery{{Owner: owner, Outcome: Pending}}, len(entries))
	set := sqldb.NewSet("n integer", "lane text", "version bigint", "id text")
	for i, e := range entries {
		set.Add(i, held.Lane(&outbox.Message{ID: e.ID, Stream: e.Stream, Version: e.Version}), e.Version, e.ID)
	}
	consumer := owner.Name()
	if owner.IsRoute() {
		consumer = ""
	}
	// One snapshot covers all four tables, and later ranks override earlier ones.
	// The gate speaks for messages whose inbox entries have expired.
	err := tx.Query(func(rows *sql.Rows) error {
		var rank, n int
		d := Delivery{Owner: owner}
		if err := rows.Scan(&rank, &n, &d.Outcome, stored{&d.At}, &d.Reason, &d.Detail); err != nil {
			return err
		}
		deliveries[n] = d
		return nil
	}, `SELECT 1, s.n, 'applied', CAST(NULL AS bigint), '', '' FROM `+tx.Probe("postrider.applied", "t.consumer = $2 AND t.lane = s.lane")+`
			WHERE s.version BETWEEN 1 AND t.version
		UNION ALL SELECT 2, s.n, 'applied', t.applied_at, '', '' FROM `+tx.Probe("postrider.inbox", "t.id = s.id AND t.consumer = $2")+`
		UNION ALL SELECT 3, s.n, 'discarded', t.discarded_at, '', t.reason FROM `+tx.Probe("postrider.discards", "t.owner = $1 AND t.lane = s.lane")+`
			WHERE t.id = s.id OR t.id = '' AND s.version BETWEEN t.version AND t.last_version
		UNION ALL SELECT 4, s.n, CASE WHEN `+isDead+` THEN 'dead' ELSE 'held' END, t.held_at, t.reason,
				CASE t.discard WHEN '' THEN t.error ELSE 'to be discarded: ' || t.discard END
			FROM `+tx.Probe("postrider.held", "t.owner = $1 AND t.lane = s.lane AND t.version = s.version AND t.id = s.id")+`
		ORDER BY 1`, string(owner), consumer, set)
	return deliveries, err
}
